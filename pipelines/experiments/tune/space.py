"""A sweep's space file: settings, some of which are distributions. No torch or Ray here."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from truestep.components.errors import SetupError, suggest
from truestep.components.optim.schedules import Schedule
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.settings.fields import mentioned_types
from truestep.pipelines.settings.files import overlay

_KINDS = ("uniform", "loguniform", "randint", "choice")


@dataclass(frozen=True)
class Dimension:
    """`values` are the two ends of a range, or the options of a choice."""

    kind: str
    values: list[Any]


@dataclass(frozen=True)
class SearchSpace:
    config_class: type[RunSettings]
    fixed: dict[str, Any]
    dimensions: dict[str, Dimension]

    @classmethod
    def parse(
        cls, config_class: type[RunSettings], entries: Mapping[str, Any], given: Mapping[str, Any]
    ) -> "SearchSpace":
        """A file's entries with the settings `given` beside them, checked at each range's ends."""
        # A setting that is given outright is not searched.
        found = overlay(dict(_find_dimensions(entries)), given)
        dimensions = {name: d for name, d in found.items() if isinstance(d, Dimension)}
        if not dimensions:
            raise SetupError(
                "the space has nothing to search, such as lr: {loguniform: [1e-4, 1e-2]}"
            )
        if "run_dir" in {*entries, *given}:
            raise SetupError("run_dir: a sweep chooses its trials' folders; use --sweep-dir")
        space = cls(config_class, overlay(_without_dimensions(entries), given), dimensions)
        for name, dimension in dimensions.items():
            for value in dimension.values:
                space.config(space.first | {name: value}).resolved()
        return space

    @property
    def first(self) -> dict[str, Any]:
        """One valid sample."""
        return {name: dimension.values[0] for name, dimension in self.dimensions.items()}

    def config(self, sample: Mapping[str, Any], **more: Any) -> RunSettings:
        sample = round_counts(self.config_class, sample)
        return self.config_class(**overlay(self.fixed, sample), **more)


def _is_distribution(value: Any) -> bool:
    if not isinstance(value, Mapping) or len(value) != 1:
        return False
    ((key, values),) = value.items()
    # Another spelling counts too, as in `log_uniform: [...]`, so that it gets a clear error.
    spelling = re.sub(r"[-_ ]|s$", "", str(key).lower())
    return key in _KINDS or (spelling in _KINDS and isinstance(values, list))


def _find_dimensions(
    entries: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, Dimension]]:
    for name, value in entries.items():
        if _is_distribution(value):
            yield f"{prefix}{name}", _dimension(f"{prefix}{name}", *next(iter(value.items())))
        elif isinstance(value, Mapping):
            yield from _find_dimensions(value, f"{prefix}{name}.")


def _without_dimensions(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _without_dimensions(value) if isinstance(value, Mapping) else value
        for name, value in entries.items()
        if not _is_distribution(value)
    }


def _dimension(name: str, kind: str, values: Any) -> Dimension:
    if kind not in _KINDS:
        raise SetupError(f"{name}: a distribution is one of {_KINDS}{suggest(kind, _KINDS)}")
    if not isinstance(values, list) or not values:
        raise SetupError(f"{name}: {kind} takes a list, but got {values!r}")
    if kind != "choice":
        numbers = all(type(value) in (int, float) and math.isfinite(value) for value in values)
        if not (numbers and len(values) == 2 and values[0] < values[1]):
            raise SetupError(f"{name}: {kind} takes [low, high], but got {values}")
        if kind == "randint" and not all(isinstance(value, int) for value in values):
            raise SetupError(f"{name}: randint takes whole numbers, but got {values}")
        if kind == "loguniform" and values[0] <= 0:
            raise SetupError(f"{name}: loguniform needs positive ends, but got {values}")
    return Dimension(kind, values)


def round_counts(config_class: type[RunSettings], sample: Mapping[str, Any]) -> dict[str, Any]:
    """Round the values that a tuner drew from a continuous range for a whole-number setting."""

    def rounded(path: list[str], value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: rounded([*path, str(key)], item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [rounded(path, item) for item in value]
        value = value.item() if hasattr(value, "item") else value
        path = path[2:] if path[0] == "groups" else path
        field = config_class.model_fields.get(path[0]) if path else None
        if field is None or path[0] == "env_kwargs" or not isinstance(value, float):
            return value
        types = mentioned_types(field.annotation)
        if Schedule in types and len(path) > 1:
            is_count = path[-1] in ("warmup", "duration") or (int in types and path[-1] != "rate")
        else:
            is_count = int in types and float not in types
        return round(value) if is_count else value

    return {name: rounded(name.split("."), value) for name, value in sample.items()}
