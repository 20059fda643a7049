"""Each recipe's settings and defaults. They stand apart so that `--help` need not import torch."""

import math
from pathlib import Path
from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from truestep.pipelines.loop_settings import (
    GymnasiumSettings,
    OffPolicySettings,
    OnPolicySettings,
    VmasSettings,
)
from truestep.pipelines.setting_types import Scheduled, ScheduledCount

_PRESETS = Path(__file__).parent / "presets"


class _PPOSettings(OnPolicySettings):
    epochs: PositiveInt = 10
    """Passes over each collected batch."""
    clip_epsilon: Scheduled = 0.2
    """How far the probability ratio may move from 1: a number or a schedule."""
    target_kl: PositiveFloat | None = None
    """End an iteration's updates after one whose KL divergence exceeds this."""

    def _updates_in(self, iterations: int) -> int | None:
        per_epoch = self._updates_per_epoch()
        return None if per_epoch is None else iterations * self.epochs * per_epoch


class _SingleAgentSettings(GymnasiumSettings, OnPolicySettings):
    fixed_settings = frozenset({"share_encoder"})

    share_encoder: bool | None = None
    """The critic uses the actor's encoder. By default it does where both read the same images."""


class PPOConfig(_PPOSettings, _SingleAgentSettings):
    """Proximal policy optimisation."""

    presets_file = _PRESETS / "ppo.yaml"


class PPOInverseDynamicsConfig(PPOConfig, defaults={"inverse_dynamics_weight": 0.1}):
    """PPO whose encoder also learns to predict actions from their effects."""


class A2CConfig(
    _SingleAgentSettings,
    defaults={
        "total_frames": 500_000,
        "frames_per_batch": 128,
        "gae_lambda": 1.0,
        "optimizer": "rmsprop",
        "lr": 7e-4,
        "standardize_advantages": "none",
    },
):
    """Advantage actor-critic: one update from each rollout, on n-step returns."""

    presets_file = _PRESETS / "a2c.yaml"

    accumulate: ScheduledCount | None = None  # type: ignore[assignment]
    """Minibatches per update. By default all those of a rollout."""

    @property
    def minibatches_per_rollout(self) -> int:
        return math.ceil(self.iteration_frames / self.minibatch_size)

    def _updates_in(self, iterations: int) -> int | None:
        per_rollout = 1 if self.accumulate is None else self._updates_per_epoch()
        return None if per_rollout is None else iterations * per_rollout


class MAPPOConfig(
    VmasSettings,
    _PPOSettings,
    defaults={
        "env": "navigation",
        "max_episode_steps": 100,
        "num_envs": 60,
        "total_frames": 300_000,
        "frames_per_batch": 6000,
        "minibatch_size": 500,
        "gae_lambda": 0.9,
        "max_grad_norm": 1.0,
        # VMAS observations are of order 1 already, and standardising blows up rare lidar hits.
        "normalize_observations": False,
        "initial_std": 1.0,
        "squash_actions": True,
        "eval_episodes": 32,
    },
):
    """Multi-agent PPO on VMAS, with a critic that sees every agent."""

    presets_file = _PRESETS / "mappo.yaml"


class IPPOConfig(MAPPOConfig, defaults={"centralized_critic": False}):
    """Independent PPO on VMAS: each agent's critic sees only what the agent sees."""


_OFF_POLICY_DEFAULTS: dict[str, Any] = {
    "env": "Pendulum-v1",
    "num_envs": 1,
    "hidden_sizes": (256, 256),
    "activation": "relu",
    "normalize_observations": False,
    "max_grad_norm": None,
}


class SACConfig(OffPolicySettings, defaults=_OFF_POLICY_DEFAULTS | {"lr": 3e-4}):
    """Soft actor-critic."""

    presets_file = _PRESETS / "sac.yaml"
    fixed_settings = frozenset({"initial_alpha", "target_entropy"})

    initial_alpha: PositiveFloat = 1.0
    """The temperature at the start. It is then learnt."""
    target_entropy: float | None = None
    """What the temperature steers towards. By default minus the number of action dimensions."""


class TD3Config(OffPolicySettings, defaults=_OFF_POLICY_DEFAULTS):
    """Twin delayed deep deterministic policy gradient."""

    presets_file = _PRESETS / "td3.yaml"
    fixed_settings = frozenset({"num_critics"})

    exploration_noise: NonNegativeFloat = 0.1
    """Standard deviation of the noise on collected actions, where the bounds lie at -1 and 1."""
    target_noise: NonNegativeFloat = 0.2
    """Standard deviation of the noise on the target actor's actions, on the same scale."""
    target_noise_clip: NonNegativeFloat = 0.5
    """The largest such noise."""
    policy_delay: PositiveInt = 2
    """The actor and the targets move at every n-th update."""
    num_critics: PositiveInt = 2
    """Q networks, of which targets take the minimum."""


class DDPGConfig(TD3Config, defaults={"target_noise": 0.0, "policy_delay": 1, "num_critics": 1}):
    """Deep deterministic policy gradient: TD3 without its three additions."""
