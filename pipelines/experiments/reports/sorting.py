"""Sorting stored runs into tasks and methods, so that only seeds are ever taken together."""

import functools
import json
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from truestep.components.errors import SetupError
from truestep.pipelines.runs.origin import bundled_module
from truestep.pipelines.runs.stored_run import INCIDENTAL, StoredRun
from truestep.pipelines.runs.wording import shortest

_logger = logging.getLogger("truestep")

T = TypeVar("T")
Settings = dict[str, Any]

OF_THE_TASK = ("env", "env_kwargs", "max_episode_steps")
# Runs that differ only in these are seeds of one method, unless they have the same seed.
MINOR = INCIDENTAL | {"total_frames", "total_episodes", "stop_at_return", "release"}
MINOR |= {"eval_every", "eval_episodes", "micro_batch_size", "allow_unused"}
USUAL = "default"
"""Stands for a setting's value where that is the preset's, and so differs from task to task."""


@dataclass
class SortedRun:
    """All mappings hold settings by their dotted names.

    Attributes:
        task: The settings that define the environment.
        settings: All others but the seed, with the recipe and the parts that were swapped in.
        usual: The recipe's defaults and presets for this environment, where they are known.
        method: What tells its method from the others.
    """

    stored: StoredRun
    task: Settings
    settings: Settings
    usual: Settings
    method: Settings = field(default_factory=dict)

    @property
    def seed(self) -> int:
        return int(self.stored.settings["seed"])

    @property
    def family(self) -> Settings:
        """Runs of different families are different methods, also on different tasks."""
        if self.settings.get("label"):
            return {"label": self.settings["label"]}
        return {k: v for k, v in self.settings.items() if k == "recipe" or k.startswith("swapped.")}


def identity(data: Any) -> str:
    return json.dumps(data, sort_keys=True, default=str)


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def differing(mappings: Sequence[Mapping[str, Any]]) -> list[str]:
    """The names whose values are not the same in all."""
    names = dict.fromkeys(name for mapping in mappings for name in mapping)
    return [n for n in names if any(m.get(n) != mappings[0].get(n) for m in mappings)]


def sort_runs(stored: Sequence[StoredRun]) -> list[SortedRun]:
    """Give each run its task and its method.

    A setting tells methods apart if it differs between two runs of one recipe on one task. One
    that differs only from task to task was tuned for the task, as presets are.
    """
    defaults: dict[str | None, Settings] = defaultdict(dict)
    for one in stored:
        defaults[one.origin.recipe] |= {name: one.settings[name] for name in one.defaulted}
    runs = [_split(one, defaults[one.origin.recipe]) for one in stored]
    for same_env in grouped(runs, lambda run: run.task["env"]):
        if len({run.stored.env_code for run in same_env} - {None}) > 1:  # Its file was edited.
            for run in same_env:
                run.task["env_code"] = run.stored.env_code
    for family in grouped(runs, lambda run: identity(run.family)):
        tasks = grouped(family, lambda run: identity(run.task))
        for run in family:
            run.method = dict(run.family)
        for name in dict.fromkeys(name for task in tasks for name in _varied(task)):
            by_preset = not _has_common_values(name, tasks)
            for run in family:
                value = run.settings.get(name)
                run.method[name] = USUAL if by_preset and value == run.usual.get(name) else value
    return runs


def without_repeats(runs: Sequence[SortedRun]) -> list[SortedRun]:
    """A copy of a run is no further seed."""
    kept = []
    for first, *repeats in grouped(runs, lambda r: identity([r.task, r.method, r.seed])):
        kept.append(first)
        for run in repeats:
            _logger.warning(
                f"{shortest(run.stored.path)} is left out: {shortest(first.stored.path)} has its "
                "settings and its seed."
            )
    return kept


def _split(run: StoredRun, defaults: Settings) -> SortedRun:
    """A run that is older than a setting belongs with the seeds that have it at its default."""
    own = {name: value for name, value in run.settings.items() if name not in run.predated}
    is_older = bool(defaults.keys() - own.keys())
    settings = {**defaults, **own, "release": "earlier" if is_older else None}
    seed = settings.pop("seed")
    parts = {name: run.origin.fingerprints.get(name, "own") for name in run.origin.swapped}
    task = {name: settings.pop(name, None) for name in OF_THE_TASK}
    task["swapped.env"] = parts.pop("env", None)
    flat = _flat({"recipe": run.origin.recipe or "custom", "swapped": parts} | settings)
    for name, value in flat.items():
        if name.endswith("init_from") and value:  # Each seed may go on from an earlier one's run.
            flat[name] = re.sub(rf"(seed-?){seed}\b", r"\1N", value)
    usual = _usual_settings(run.origin.recipe, task["env"], settings.get("preset", True))
    return SortedRun(run, _flat(task), flat, usual)


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Settings:
    flat: Settings = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            entries = dict(value)
            if "kind" in entries:  # So that a schedule reads `lr=linear`, beside `lr=0.1`.
                flat[f"{prefix}{name}"] = entries.pop("kind")
            flat |= _flat(entries, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


@functools.cache
def _usual_settings(recipe: str | None, env: str, preset: bool) -> Settings:
    """Known only for bundled recipes, since comparing never runs a user's code."""
    catalog = bundled_module("catalog")
    if recipe is None or recipe.replace("_", "-") not in catalog.RECIPES:
        return {}
    try:
        config = catalog.settings_of(recipe)(env=env, preset=preset).resolved()
    except SetupError:  # The recipe needs more than an environment.
        return {}
    return _flat(config.to_data() | {"preset": True})


def _varied(runs: Sequence[SortedRun]) -> list[str]:
    """The settings that tell apart the methods of one family on one task."""
    major = [name for name in differing([run.settings for run in runs]) if name not in MINOR]
    same_seeds = grouped(runs, lambda run: identity([run.seed, *map(run.settings.get, major)]))
    minor = [name for same in same_seeds for name in differing([run.settings for run in same])]

    def is_only_the_run_s_length(name: str) -> bool:
        values = {identity(run.settings[name]) for run in runs if name in run.settings}
        return name.endswith(".duration") and len(values) == 1

    return [name for name in [*major, *minor] if not is_only_the_run_s_length(name)]


def _has_common_values(name: str, tasks: Sequence[Sequence[SortedRun]]) -> bool:
    """Whether one task has tried every value that any has, as in a grid."""
    tried = [{identity(run.settings.get(name)) for run in task} for task in tasks]
    return set[str]().union(*tried) in tried
