"""The settings of a stored run, which outlive changes to defaults and presets."""

import dataclasses
import logging
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from truestep.components.errors import SetupError
from truestep.components.optim.schedules import Schedule
from truestep.pipelines.settings.base import RunSettings

Config = TypeVar("Config", bound=RunSettings)

_logger = logging.getLogger("truestep")

# How many levels of these mappings are merged with the saved ones, instead of replacing them.
_MERGED_LEVELS = {"env_kwargs": 1, "groups": 2}

_STOP_LEARNING_AT_ZERO = frozenset({"lr", "critic_lr", "curiosity_lr", "clip_epsilon"})


def as_stored(config_class: type[Config], stored: Mapping[str, Any]) -> Config:
    """The settings that a run had. One that was added since gets the value from before then."""
    values = config_class.earlier_values | dict(stored)
    for name, field in config_class.model_fields.items():
        if name not in values and name != "run_dir" and not field.is_required():
            values[name] = field.get_default(call_default_factory=True)
            _logger.warning(
                f"The run is older than the setting {name}, which takes its default. If the run "
                "behaved otherwise, give that value in the Config's earlier_values."
            )
    return config_class(**values)


def implied_settings(config: RunSettings, predated: Container[str]) -> dict[str, str]:
    """The added settings that nobody chose, each with where its value is from.

    That is "earlier" if the run is older than the setting, and otherwise "default".

    Args:
        config: The run's settings.
        predated: Those that did not exist when the run began.
    """
    implied = {}
    for name, earlier in config.earlier_values.items():
        value, field = getattr(config, name), type(config).model_fields[name]
        if name in predated and value == earlier:
            implied[name] = "earlier"
        elif value == field.get_default(call_default_factory=True):
            implied[name] = "default"
    return implied


def changed_on_resume(saved: Config, changes: Mapping[str, Any]) -> Config:
    """The saved settings with `changes`, which must leave the saved state valid."""
    changes = dict(changes)
    if changes.get("total_episodes") is not None:
        changes.setdefault("total_frames", None)
    for name, levels in _MERGED_LEVELS.items():
        if name in changes:
            changes[name] = _merged(dict(saved).get(name), changes[name], levels)
    config = saved.replace(**changes).resolved()
    config = _with_decays_stretched(saved, config)
    _refuse_fixed_changes(saved, config)
    for group in {*saved.group_changes, *config.group_changes}:
        try:
            _refuse_fixed_changes(saved.for_group(group), config.for_group(group))
        except SetupError as error:
            raise SetupError(f"groups.{group}.{error}") from None
    return config


def _with_decays_stretched(saved: RunSettings, config: Config) -> Config:
    """A rate that was to reach 0 at the old end of the run does so at the new one."""

    def stretched(before: RunSettings, own: RunSettings, names: Iterable[str]) -> dict[str, Any]:
        changes = {}
        for name in _STOP_LEARNING_AT_ZERO.intersection(names):
            schedule = getattr(own, name)
            if not isinstance(schedule, Schedule) or schedule != getattr(before, name):
                continue
            old, new = before.length_in(schedule.clock), own.length_in(schedule.clock)
            if old and new and schedule.duration == old < new and schedule(old) == 0:
                changes[name] = dataclasses.replace(schedule, duration=new)
                _logger.warning(
                    f"{name} was to reach 0 at {old:,} {schedule.clock}, and now does at {new:,}."
                )
        return changes

    changes = stretched(saved, config, type(config).model_fields)
    if config.group_changes:
        changes["groups"] = {
            group: own | stretched(saved.for_group(group), config.for_group(group), own)
            for group, own in config.group_changes.items()
        }
    return config.replace(**changes).resolved()


def _merged(saved: Any, changes: Any, levels: int) -> Any:
    if not (levels and isinstance(saved, dict) and isinstance(changes, dict)):
        return changes
    return saved | {key: _merged(saved.get(key), new, levels - 1) for key, new in changes.items()}


def _refuse_fixed_changes(saved: RunSettings, changed: RunSettings) -> None:
    changed.require_same_parts_as(saved)
    for name in sorted(saved.fixed_settings):
        before, after = getattr(saved, name), getattr(changed, name)
        if name == "env":  # Its file may have moved.
            before, after = (Path(env).name if ".py:" in env else env for env in (before, after))
        if before != after:
            raise SetupError(f"{name} cannot change on resume (the run has {before}, not {after})")
