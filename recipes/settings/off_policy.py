"""The settings that the off-policy recipes share."""

from typing import Any

from pydantic import Field, field_validator

from truestep.components.errors import SetupError
from truestep.pipelines.settings.envs import TeamEnvSettings
from truestep.pipelines.settings.loops import OffPolicyLoopSettings
from truestep.recipes.settings.shared import GymnasiumSettings, TeamSettings


class TargetSettings(OffPolicyLoopSettings):
    """For learning with target networks."""

    group_settings = frozenset({"tau"})

    tau: float = Field(default=0.005, gt=0, le=1)
    """How far the target networks move at each of their updates."""


class OffPolicySettings(TargetSettings, GymnasiumSettings):
    """For a single agent that learns with target networks, in a Gymnasium environment."""


class OffPolicyTeamSettings(
    TeamSettings,
    TeamEnvSettings,
    TargetSettings,
    defaults={
        "env": "navigation",
        "max_episode_steps": 100,
        "num_envs": 60,
        "total_frames": 120_000,
        "frames_per_iteration": 3000,
        "warmup_frames": 3000,
        "updates_per_frame": 0.1,
        "minibatch_size": 128,
        "activation": "relu",
        # VMAS observations are of order 1 already, and standardising blows up rare lidar hits.
        "normalize_observations": False,
        "max_grad_norm": 5.0,
        "eval_episodes": 32,
    },
):
    """For groups of agents that learn with target networks, from one replay buffer."""

    memory: None = None
    """Not available here: only the on-policy recipes have memory."""

    @field_validator("memory", mode="before")
    @classmethod
    def _refuse_memory(cls, memory: Any) -> None:
        if memory is not None:
            raise SetupError(
                "an off-policy recipe learns from single transitions, so its policies cannot have "
                "memory. Use mappo or ippo."
            )
