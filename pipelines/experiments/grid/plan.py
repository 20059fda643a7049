"""A grid file: settings, and a key `grid` whose every combination is a run."""

import hashlib
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truestep.components.errors import SetupError, suggest
from truestep.pipelines.runs.wording import short_env_name
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.settings.files import overlay

MOST_RUNS = 10_000

ConfigClassOf = Callable[[str], type[RunSettings]]
"""By a recipe's name or file."""

# How many levels of these mappings are merged with what other axes and the shared settings give.
_MERGED_LEVELS = {"env_kwargs": 1, "groups": 2}


@dataclass(frozen=True)
class PlannedRun:
    """
    Attributes:
        name: Its folder, relative to the grid's.
        recipe: A bundled recipe's name, the path of a recipe file, or None if it has neither.
        settings: As they were given.
    """

    name: str
    recipe: str | None
    settings: dict[str, Any]


def expand(
    entries: Mapping[str, Any],
    config_class_of: ConfigClassOf,
    flags_for: Callable[[str], Mapping[str, Any]],
) -> list[PlannedRun]:
    """The runs that a grid file asks for, with the settings from flags on top, by recipe.

    The first seed of every combination comes first, so that a grid which is cut short has
    something to compare, and runs that need the same compiled code do not start together.
    """
    shared = dict(entries)
    axes = _checked_axes(shared.pop("grid", None))
    recipes = _recipes_in(shared, axes)
    known = {"recipe"}.union(*(config_class_of(recipe).model_fields for recipe in recipes))
    names = sorted(axes, key=lambda axis: axis != "seed")
    choices = [[_settings_of(axis, entry, known) for entry in axes[axis]] for axis in names]
    runs = []
    for combination in itertools.product(*choices):
        varied = _joined(dict(zip(names, combination, strict=True)))
        settings = overlay(shared, varied)
        if "recipe" not in settings:
            raise SetupError(f"grid: no recipe is named for the combination {list(combination)}")
        recipe = settings.pop("recipe")
        flags = flags_for(recipe)
        if overruled := [name for name in varied if {name, name.partition(".")[0]} & flags.keys()]:
            raise SetupError(f"the grid varies {overruled[0]}, so no flag can set it for every run")
        settings = overlay(settings, flags)
        if "run_dir" in settings:
            raise SetupError("run_dir: a grid chooses its runs' folders; give it --run-dir instead")
        runs.append(PlannedRun(folder_name(combination, settings.get("seed", 0)), recipe, settings))
    return runs


def require_few_runs(count: int) -> None:
    if count > MOST_RUNS:
        raise SetupError(f"a grid may have at most {MOST_RUNS:,} runs, but this one has {count:,}")


def _checked_axes(axes: Any) -> dict[str, list[Any]]:
    if not isinstance(axes, dict) or not axes:
        raise SetupError(
            "a grid file needs the key `grid`, with the values to combine indented under it, as "
            "in `seed: [0, 1, 2]`"
        )
    for axis, entries in axes.items():
        if not isinstance(entries, list) or not entries:
            raise SetupError(
                f"grid.{axis} must be a list of values, such as [a, b], but is {entries!r:.60}"
            )
    require_few_runs(math.prod(map(len, axes.values())))
    return {str(axis): entries for axis, entries in axes.items()}


def _recipes_in(shared: Mapping[str, Any], axes: Mapping[str, list[Any]]) -> list[str]:
    mappings = [shared, *(e for entries in axes.values() for e in entries if isinstance(e, dict))]
    recipes = [mapping["recipe"] for mapping in mappings if "recipe" in mapping]
    recipes += [entry for entry in axes.get("recipe", ()) if not isinstance(entry, dict)]
    if not recipes:
        raise SetupError(
            "the grid file names no recipe: add `recipe: mappo`, or under `grid`, "
            "`recipe: [mappo, ippo]`"
        )
    for recipe in recipes:
        if not isinstance(recipe, str):
            hint = "; to try several, put them under `grid`" if isinstance(recipe, list) else ""
            raise SetupError(f"recipe must be a name or a file, but is {recipe!r:.60}{hint}")
    return list(dict.fromkeys(recipes))


def _settings_of(axis: str, entry: Any, known: set[str]) -> dict[str, Any]:
    """On an axis that is a setting, a mapping is that setting's value, unless it names the axis."""
    is_setting = axis.partition(".")[0] in known
    if isinstance(entry, dict) and (axis in entry or not is_setting):
        settings = {str(name): value for name, value in entry.items()}
    elif is_setting:
        settings = {axis: entry}
    else:
        hint = suggest(axis, known) or f", so its entries must be mappings, as in {{env: {entry}}}"
        raise SetupError(f"grid: {axis} is no setting{hint}")
    dotted: dict[str, Any] = {}
    for name, value in settings.items():
        dotted |= _dotted(name, value, _MERGED_LEVELS.get(name, 0))
    return dotted


def _dotted(name: str, value: Any, levels: int) -> dict[str, Any]:
    if not (levels and isinstance(value, dict)):
        return {name: value}
    inner = [_dotted(f"{name}.{key}", item, levels - 1) for key, item in value.items()]
    return {path: leaf for entries in inner for path, leaf in entries.items()}


def _joined(chosen: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The settings of one entry from each axis."""
    joined, set_by = {}, dict[str, str]()
    for axis, settings in chosen.items():
        for name, value in settings.items():
            if name in set_by:
                raise SetupError(f"grid: both {set_by[name]} and {axis} set {name}")
            joined[name], set_by[name] = value, axis
    return joined


_MOST_CHARACTERS = 60  # At up to 4 bytes each, they fit a file system's 255.


def folder_name(entries: Sequence[Mapping[str, Any]], seed: object) -> str:
    """A level for each axis. The seed comes last, so that no run ever lies inside another."""
    levels = [_level(entry) for entry in entries if entry.keys() != {"seed"}]
    return "/".join([*levels, _safe(f"seed-{seed}")])


def made_distinct(name: str, identity: object) -> str:
    """For a run whose plain name is that of another."""
    parent, _, seed = name.rpartition("/")
    return f"{parent or 'default'}-{_digest(identity)}/{seed}"


def _level(entry: Mapping[str, Any]) -> str:
    # A label may be changed later, so it names a folder only if nothing else does.
    words = [_word(name, value) for name, value in entry.items() if name not in ("seed", "label")]
    return _safe(",".join(words) or str(entry.get("label") or ""))


def _word(name: str, value: Any) -> str:
    if name == "recipe":
        return Path(str(value)).stem
    if name == "env":
        return short_env_name(str(value))
    return f"{name.removeprefix('env_kwargs.')}={_text(value)}"


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return "-".join(map(_text, value.values()))
    if isinstance(value, list | tuple):
        return "-".join(map(_text, value))
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return str(value)


def _safe(text: str) -> str:
    safe = re.sub(r"[^\w.=,+-]+", "-", text).strip(".-") or "default"
    if len(safe) > _MOST_CHARACTERS:
        return f"{safe[: _MOST_CHARACTERS - 7]}-{_digest(text)}"
    return safe


def _digest(identity: object) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:6]
