"""The settings of each kind of environment."""

import dataclasses
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from truestep.components.errors import SetupError
from truestep.components.optim.schedules import Exponential
from truestep.pipelines.settings import usage
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.settings.fields import SignedScheduled

VMAS_LIMIT = 100
"""The steps in an episode of a VMAS scenario by default. Few of them ever end by themselves."""

Limit = int | Literal["auto"] | None


class EnvSettings(RunSettings):
    """What every kind of environment has."""

    earlier_values: ClassVar = {"curriculum": {}, "unread_entries": "ignore"}
    fixed_settings = frozenset({"unread_entries"})

    curriculum: dict[str, SignedScheduled] = Field(default_factory=dict)
    """Schedules for attributes of the environment, by name. Evaluation uses their last values."""
    unread_entries: Literal["refuse", "ignore"] = "refuse"
    """TorchRL: what to do about entries beside the observation that no network would read."""

    def _derived(self) -> dict[str, Any]:
        ended = {path: self._with_an_end(path, value) for path, value in self.curriculum.items()}
        derived = super()._derived() | {"curriculum": ended}
        # Where `env` is a file or a function, only its source finds out which kind it is.
        if self.max_episode_steps == "auto" and self.env.isidentifier():
            derived["max_episode_steps"] = VMAS_LIMIT if isinstance(self, TeamEnvSettings) else None
        return derived

    def _with_an_end(self, path: str, value: Any) -> Any:
        if not isinstance(value, Exponential) or value.duration is not None:
            return self.with_duration(f"curriculum.{path}", value)
        duration = self.length_in(value.clock)
        if duration is None:
            raise SetupError(
                f"curriculum.{path}: evaluation uses a schedule's last value, so this one needs a "
                "duration"
            )
        return dataclasses.replace(value, duration=duration)


class GymnasiumEnvSettings(EnvSettings):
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


class TeamEnvSettings(EnvSettings):
    """What `team_source` reads."""

    fixed_settings = frozenset(
        {"continuous_actions", "multidiscrete_actions", "frame_stack", "action_masks", "env_state"}
        | {"scenario_state"}
    )
    earlier_values: ClassVar = {
        "frame_stack": None,
        "action_masks": True,
        "env_state": True,
        "env_workers": False,
        "replay_episodes": None,
        "check_scenario": True,
        "scenario_state": False,
    }

    check_scenario: bool = True
    """VMAS: refuse a scenario of your own in which resetting one world disturbs the others."""
    scenario_state: bool = True
    """VMAS: a centralised critic or a mixer reads the scenario's state(), if it has one."""
    frame_stack: PositiveInt | None = Field(default=None, le=1000)
    """Each agent observes this many of its latest frames. By default 1."""
    action_masks: bool = True
    """PettingZoo: obey an action_mask in an agent's info or observation."""
    env_state: bool = True
    """A centralised critic or a mixer reads the environment's state(), if it has one."""
    env_workers: bool = False
    """PettingZoo: run each environment in a process of its own, for slow simulators."""
    replay_episodes: bool | None = None
    """PettingZoo: on resume, repeat the open episodes' actions. By default only in its own envs."""
    continuous_actions: bool = True
    """VMAS: use continuous actions instead of discrete ones."""
    multidiscrete_actions: bool = False
    """VMAS, with discrete actions: one choice per dimension, and not one of all combinations."""

    @model_validator(mode="after")
    def _check_kind_of_action(self) -> Self:
        if self.multidiscrete_actions and self.continuous_actions:
            raise SetupError("multidiscrete_actions needs continuous_actions: false")
        return self

    def account_for(self, reads: set[str]) -> None:
        kinds_of_action = {"continuous_actions", "multidiscrete_actions"}
        super().account_for(reads | kinds_of_action | {"unread_entries", "scenario_state"})
        # Even VMAS's default asks another environment for something. A run's config.yaml gives
        # every setting, however, so there only the unusual ones were asked for.
        gives_all = TeamEnvSettings.model_fields.keys() - {"run_dir"} <= self._given.keys()
        asked = kinds_of_action & set(self.chosen() if gives_all else self._given)
        advice = " Only VMAS takes it. To pass it to another environment, put it in env_kwargs."
        usage.report_unread(type(self), asked - reads, advice=advice)
