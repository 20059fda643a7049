"""The settings and the defaults of each bundled recipe.

They are apart from the recipes so that `--help`, and a mistake in a flag, need no torch.
"""

from typing import Literal

from pydantic import Field, PositiveInt

from truestep.components.errors import SetupError
from truestep.components.optim.schedules import Linear
from truestep.pipelines.settings.fields import ScheduledCount
from truestep.recipes.settings import PRESETS
from truestep.recipes.settings.off_policy import (
    OffPolicySettings,
    OffPolicyTeamSettings,
    QLearningSettings,
    SACSettings,
    TD3Settings,
)
from truestep.recipes.settings.on_policy import PPOSettings, SingleAgentSettings, VmasSettings
from truestep.recipes.settings.shared import TeamSettings


class PPO(PPOSettings, SingleAgentSettings):
    """Proximal policy optimisation."""

    presets_file = PRESETS / "ppo.yaml"


class PPOInverseDynamics(PPO, defaults={"inverse_dynamics_weight": 0.1}):
    """PPO whose encoder also learns to predict actions from their effects."""


class A2C(
    SingleAgentSettings,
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

    presets_file = PRESETS / "a2c.yaml"

    accumulate: ScheduledCount | None = None  # type: ignore[assignment]
    """Minibatches per update. By default all those of a rollout."""

    @property
    def minibatches_per_rollout(self) -> int:
        return self.row_sizes(self.memory is not None).minibatches

    def _updates_in(self, iterations: int) -> int | None:
        per_rollout = 1 if self.accumulate is None else self._updates_per_epoch()
        return None if per_rollout is None else iterations * per_rollout


class MAPPO(
    PPOSettings,
    VmasSettings,
    defaults={
        "env": "navigation",
        "max_episode_steps": "auto",
        "num_envs": 60,
        "total_frames": 300_000,
        "frames_per_batch": 3000,
        "minibatch_size": 500,
        "epochs": 5,
        "activation": "relu",
        "gamma": 0.95,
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

    presets_file = PRESETS / "mappo.yaml"


class IPPO(
    MAPPO,
    defaults={
        "centralized_critic": False,
        # A critic that sees one agent misjudges a team's reward. At 1 it is only a baseline, except
        # where a batch cuts an episode short.
        "gae_lambda": 1.0,
    },
):
    """Independent PPO on VMAS: each agent's critic sees only what the agent sees."""


class HAPPO(MAPPO, defaults={"share_parameters": False}):
    """Heterogeneous-agent PPO: each agent has its own networks, and they learn in turn."""

    def require_trainable(self) -> None:
        super().require_trainable()
        groups = self._own_groups().values()
        if self.share_parameters or any(own.get("share_parameters") for own in groups):
            raise SetupError("share_parameters: happo moves one agent at a time, so use mappo")

    def _updates_in(self, iterations: int) -> int | None:
        return None  # That depends on the number of agents.


class SAC(
    OffPolicySettings,
    SACSettings,
    defaults={
        "env": "Pendulum-v1",
        "num_envs": 1,
        "hidden_sizes": (256, 256),
        "activation": "relu",
        "normalize_observations": False,
        "max_grad_norm": None,
        "lr": 3e-4,
    },
):
    """Soft actor-critic, for continuous or discrete actions."""

    presets_file = PRESETS / "sac.yaml"


class TD3(
    OffPolicySettings,
    TD3Settings,
    defaults={
        "env": "Pendulum-v1",
        "num_envs": 1,
        "hidden_sizes": (256, 256),
        "activation": "relu",
        "normalize_observations": False,
        "max_grad_norm": None,
    },
):
    """Twin delayed deep deterministic policy gradient."""

    presets_file = PRESETS / "td3.yaml"


class DDPG(TD3, defaults={"target_noise": 0.0, "policy_delay": 1, "num_critics": 1}):
    """Deep deterministic policy gradient: TD3 without its three additions."""


class DQN(
    OffPolicySettings,
    QLearningSettings,
    defaults={
        "num_envs": 1,
        "hidden_sizes": (256, 256),
        "activation": "relu",
        "normalize_observations": False,
        "max_grad_norm": 10.0,
        "lr": 5e-4,
        "minibatch_size": 128,
        "buffer_size": 100_000,
    },
):
    """Deep Q-learning, for discrete actions."""

    presets_file = PRESETS / "dqn.yaml"


class MADDPG(
    OffPolicyTeamSettings,
    TD3Settings,
    TeamSettings,
    defaults={"exploration_noise": 0.3, "target_noise": 0.0, "policy_delay": 1, "num_critics": 1},
):
    """Multi-agent DDPG, with a critic that sees what every agent sees and does."""

    presets_file = PRESETS / "maddpg.yaml"


class IDDPG(MADDPG, defaults={"centralized_critic": False}):
    """Independent DDPG: each agent's critic sees only its own observation and action."""


class MASAC(OffPolicyTeamSettings, SACSettings, TeamSettings, defaults={"initial_alpha": 0.01}):
    """Multi-agent soft actor-critic, with critics that see what every agent sees and does."""

    presets_file = PRESETS / "masac.yaml"


class ISAC(MASAC, defaults={"centralized_critic": False}):
    """Independent soft actor-critic: critics see only an agent's own observation and action."""


class QMIX(
    OffPolicyTeamSettings,
    QLearningSettings,
    defaults={
        "continuous_actions": False,
        "epsilon": Linear(start=1.0, end=0.05, duration=30_000),
    },
):
    """QMIX: the team's value is a monotonic mix of its agents' action values."""

    presets_file = PRESETS / "qmix.yaml"
    fixed_settings = group_settings = frozenset({"mixing", "mixer_size"})

    memory: Literal["gru", "lstm"] | None = None  # type: ignore[assignment]
    """A recurrent cell after the layers of the Q network."""
    mixing: Literal["monotonic", "sum", "independent"] = "monotonic"
    """How the agents' values make the team's: as in QMIX, as in VDN, or not at all, as in IQL."""
    mixer_size: PositiveInt = Field(default=32, le=100_000)
    """Width of the monotonic mixer."""


class VDN(QMIX, defaults={"mixing": "sum"}):
    """Value-decomposition networks: the team's value is the sum of its agents'."""


class IQL(QMIX, defaults={"mixing": "independent"}):
    """Independent Q-learning: each agent learns from its own reward."""
