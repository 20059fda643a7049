"""The settings that several recipes share. Each recipe's own are in its file."""

import importlib
import itertools
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt

from truestep.components.errors import SetupError
from truestep.components.optim.schedules import Schedule
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.settings.envs import GymnasiumEnvSettings, VmasEnvSettings
from truestep.pipelines.settings.fields import Fraction, Scheduled
from truestep.pipelines.settings.groups import GroupSettings
from truestep.pipelines.settings.loops import (
    EpochSettings,
    LearningSettings,
    OffPolicyLoopSettings,
    OnPolicyLoopSettings,
)

PRESETS = Path(__file__).parent / "presets"


class NetworkSettings(RunSettings):
    """What the networks of `truestep.recipes.parts` are made from."""

    fixed_settings = group_settings = frozenset(
        {"hidden_sizes", "activation", "normalize_observations"}
    )
    weight_settings = frozenset({"activation"})

    hidden_sizes: tuple[PositiveInt, ...] = (64, 64)
    """Widths of the fully connected layers."""
    activation: Literal["tanh", "relu"] = "tanh"
    """Between those layers."""
    normalize_observations: bool = True
    """Standardise observations by running statistics, inside the networks."""

    @property
    def one_network_per_group(self) -> bool:
        return True

    def observations_of(self, role: str) -> tuple[str, ...] | None:
        """The entries of a Dict observation that the "actor" or the "critic" reads, or None."""
        return None

    def memory_needs(self) -> dict[str, int]:
        weights = sum(a * b for a, b in itertools.pairwise((1, *self.hidden_sizes, 1)))
        # An actor and a critic, each with its gradient and Adam's two moments, in float32.
        return super().memory_needs() | {"hidden_sizes": 2 * 4 * 4 * weights}


class Settings(LearningSettings, NetworkSettings):
    """The settings of every bundled recipe."""

    group_settings = frozenset({"inverse_dynamics_weight"})

    inverse_dynamics_weight: Scheduled = 0.0
    """Weight of the inverse-dynamics loss, which 0 leaves out: a number or a schedule."""

    def account_for(self, reads: set[str]) -> None:
        name = "inverse_dynamics_weight"
        if name in self.chosen() and name not in reads:
            raise SetupError(f"{name} is set, but this recipe has no such loss to give it to")
        super().account_for(reads)

    def require_same_parts_as(self, saved: Self) -> None:
        super().require_same_parts_as(saved)
        if (saved.inverse_dynamics_weight == 0) != (self.inverse_dynamics_weight == 0):
            raise SetupError(
                "inverse_dynamics_weight: 0 leaves the loss out, and a resumed run cannot gain or "
                "lose one. Use a schedule that is 0, or start a new run with init_from."
            )


class GymnasiumSettings(GymnasiumEnvSettings, Settings):
    """For a single agent in a Gymnasium environment."""

    fixed_settings = frozenset({"actor_observations", "critic_observations"})
    weight_settings = frozenset({"actor_observations"})

    actor_observations: tuple[str, ...] | None = None
    """The entries of a Dict observation that the actor reads. By default all."""
    critic_observations: tuple[str, ...] | None = None
    """The entries of a Dict observation that the critic reads. By default all."""

    def observations_of(self, role: str) -> tuple[str, ...] | None:
        return self.actor_observations if role == "actor" else self.critic_observations


class TeamSettings(GroupSettings, Settings):
    """For groups of agents, in any environment and with either loop."""

    fixed_settings = group_settings = frozenset({"share_parameters", "centralized_critic"})

    share_parameters: bool = True
    """The agents of a group use one network, instead of one each."""
    centralized_critic: bool = True
    """The critic reads the observations of all agents, instead of each agent's own."""

    @property
    def one_network_per_group(self) -> bool:
        return self.share_parameters


class OnPolicySettings(OnPolicyLoopSettings, Settings):
    """For a policy gradient with a critic."""

    fixed_settings = frozenset({"squash_actions", "initial_std"})
    group_settings = frozenset(
        {"gae_lambda", "entropy_coeff", "critic_coeff", "standardize_advantages"}
        | {"normalize_rewards", "initial_std", "squash_actions"}
    )
    weight_settings = frozenset({"squash_actions"})

    gae_lambda: Fraction = 0.95
    """GAE's lambda."""
    entropy_coeff: Scheduled = 0.0
    """Weight of the entropy bonus: a number or a schedule."""
    critic_coeff: PositiveFloat = 0.5
    """Weight of the critic's squared error."""
    standardize_advantages: Literal["batch", "agent", "none"] = "batch"
    """Over each group's collected batch, over each agent's part of it, or not at all."""
    normalize_rewards: bool = True
    """Remove a large offset, and divide by the running spread of the discounted return."""
    initial_std: PositiveFloat = 0.5
    """Of continuous actions, in units where the bounds lie at -1 and 1."""
    squash_actions: bool = False
    """Bring continuous actions within their bounds by tanh, instead of clipping them."""


class PPOSettings(EpochSettings, OnPolicySettings):
    """For the clipped objective, with one agent or several."""

    clip_epsilon: Scheduled = 0.2
    """How far the probability ratio may move from 1, at most 1: a number or a schedule."""
    target_kl: PositiveFloat | None = None
    """End an iteration's updates after one whose KL divergence exceeds this."""

    def require_trainable(self) -> None:
        super().require_trainable()
        # Past 1, TorchRL's loss gives the actor no gradient.
        for own in [self, *map(self.for_group, self.group_changes)]:
            value = own.clip_epsilon
            if max(value.extremes() if isinstance(value, Schedule) else [value]) > 1:
                raise SetupError(f"clip_epsilon: must be at most 1, but got {value}")


class SingleAgentSettings(OnPolicySettings, GymnasiumSettings):
    """For a single agent's policy gradient in a Gymnasium environment."""

    fixed_settings = frozenset({"share_encoder"})

    share_encoder: bool | None = None
    """The critic uses the actor's encoder. By default it does where both read the same images."""


class VmasSettings(TeamSettings, VmasEnvSettings, OnPolicySettings):
    """For a policy gradient in a VMAS scenario."""

    # Copies of the first release's mappo rely on finding PPO's settings here.
    group_settings = frozenset({"epochs", "clip_epsilon", "target_kl"})


class OffPolicySettings(OffPolicyLoopSettings, GymnasiumSettings):
    """For a single agent that learns with target networks, in a Gymnasium environment."""

    tau: float = Field(default=0.005, gt=0, le=1)
    """How far the target networks move at each of their updates."""


_RELEASED_NAMES = {
    "PPOConfig": "ppo",
    "PPOInverseDynamicsConfig": "ppo_inverse_dynamics",
    "A2CConfig": "a2c",
    "MAPPOConfig": "mappo",
    "IPPOConfig": "ippo",
    "SACConfig": "sac",
    "TD3Config": "td3",
    "DDPGConfig": "ddpg",
}


def __getattr__(name: str) -> Any:
    """Copies of the first release's recipes import their `Config` from here."""
    if name not in _RELEASED_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"truestep.recipes.{_RELEASED_NAMES[name]}").Config
