"""The settings of each kind of environment."""

from typing import Any, ClassVar, Self

from pydantic import Field, PositiveInt, model_validator

from truestep.components.errors import SetupError
from truestep.pipelines.settings.base import RunSettings


class GymnasiumEnvSettings(RunSettings):
    """What `gymnasium_source` reads."""

    fixed_settings = frozenset({"frame_stack", "action_masks", "atari"})
    earlier_values: ClassVar = {"atari": None}

    frame_stack: PositiveInt | None = Field(default=None, le=1000)
    """Observe this many of the latest frames. By default 1, or 4 for Atari."""
    atari: dict[str, Any] | None = None
    """Options of Gymnasium's AtariPreprocessing, as in {terminal_on_life_loss: true}."""
    action_masks: bool = True
    """Obey an action_mask in the environment's info or observation."""
    env_workers: bool = False
    """Run each environment in a process of its own, for slow simulators."""
    replay_episodes: bool | None = None
    """On resume, repeat the open episodes' actions. By default only in Gymnasium's simulators."""


class TeamEnvSettings(RunSettings):
    """What `team_source` reads."""

    fixed_settings = frozenset(
        {"continuous_actions", "multidiscrete_actions", "frame_stack", "action_masks", "env_state"}
    )
    earlier_values: ClassVar = {
        "frame_stack": None,
        "action_masks": True,
        "env_state": True,
        "env_workers": False,
        "replay_episodes": None,
    }

    frame_stack: PositiveInt | None = Field(default=None, le=1000)
    """Each agent observes this many of its latest frames. By default 1."""
    action_masks: bool = True
    """PettingZoo: obey an action_mask in an agent's info or observation."""
    env_state: bool = True
    """PettingZoo: a centralised critic or a mixer reads state(), if the environment has one."""
    env_workers: bool = False
    """PettingZoo: run each environment in a process of its own, for slow simulators."""
    replay_episodes: bool | None = None
    """PettingZoo: on resume, repeat the open episodes' actions. By default only in its own envs."""
    continuous_actions: bool = True
    """VMAS: otherwise actions are discrete."""
    multidiscrete_actions: bool = False
    """VMAS, with discrete actions: one choice per dimension, and not one of all combinations."""

    @model_validator(mode="after")
    def _check_kind_of_action(self) -> Self:
        if self.multidiscrete_actions and self.continuous_actions:
            raise SetupError("multidiscrete_actions needs continuous_actions: false")
        return self


VmasEnvSettings = TeamEnvSettings
