"""The types that settings are declared with, and one-line messages for what they refuse."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_origin

from pydantic import Field, PlainSerializer, PlainValidator, TypeAdapter, ValidationError

from truestep.components.errors import SetupError, suggest
from truestep.components.optim.schedules import Schedule, schedule_from_dict, schedule_to_dict

Fraction = Annotated[float, Field(ge=0, le=1)]


def _number_or_schedule(number: Any, least: float, most: float = math.inf) -> PlainValidator:
    adapter = TypeAdapter(number)

    def validate(value: Any) -> Any:
        try:
            if isinstance(value, Mapping) and not value.keys() & {"grid_search"}:
                value = schedule_from_dict(value)
            if not isinstance(value, Schedule):
                value = adapter.validate_python(value)
        except ValidationError as error:
            raise SetupError(explain(error, ())) from None
        if isinstance(value, Schedule):
            schedule_to_dict(value)  # It must be one that config.yaml can record.
        extremes = value.extremes() if isinstance(value, Schedule) else (value,)
        if not all(least <= extreme < math.inf for extreme in extremes):
            raise SetupError(f"must be finite and at least {least}, but got {value}")
        if max(extremes) > most:
            raise SetupError(f"must be at most {most:,.7g}, but got {value}")
        return value

    return PlainValidator(validate)


_AS_DATA = PlainSerializer(lambda v: schedule_to_dict(v) if isinstance(v, Schedule) else v)

Scheduled = Annotated[float | Schedule, _number_or_schedule(float, 0, 1e30), _AS_DATA]
ScheduledFraction = Annotated[float | Schedule, _number_or_schedule(float, 0, 1), _AS_DATA]
SignedScheduled = Annotated[float | Schedule, _number_or_schedule(float, -1e30, 1e30), _AS_DATA]
ScheduledCount = Annotated[int | Schedule, _number_or_schedule(int, 1, 1_000_000), _AS_DATA]


def mentioned_types(annotation: Any) -> list[Any]:
    """The types and literal values anywhere in an annotation."""
    inner = [kind for part in get_args(annotation) for kind in mentioned_types(part)]
    return [get_origin(annotation) or annotation, *inner]


def explain(error: ValidationError, known: Iterable[str]) -> str:
    """What is wrong, in one line that names each setting."""
    problems = []
    for problem in error.errors():
        name, value = ".".join(map(str, problem["loc"])), problem["input"]
        # A value that fits no member of a union has a problem for each. The first says enough.
        if name.endswith("literal['auto']"):
            continue
        name = name.removesuffix(".constrained-int").removesuffix(".bool")
        if problem["type"] == "extra_forbidden":
            problems.append(f"this recipe has no setting {name!r}{suggest(name, known)}")
            continue
        if problem["type"] == "missing":
            cause = "is required"
        elif _is_search_space(value):
            cause = f"got an unsampled search space ({type(value).__name__}); sample it first"
        elif problem["type"] == "value_error":
            cause = str(problem["ctx"]["error"])
        else:
            cause = f"{problem['msg'][0].lower()}{problem['msg'][1:]}, but got {value!r}"
            if isinstance(value, tuple) and len(value) == 1:
                cause += ", a tuple: is there a stray comma?"
        problems.append(f"{name}: {cause}" if name else cause)
    return "; ".join(problems)


def _is_search_space(value: object) -> bool:
    if isinstance(value, Mapping):
        return "grid_search" in value
    return type(value).__module__.partition(".")[0] in ("ray", "hyperopt", "optuna", "scipy")


def recordable(name: str, value: Any) -> Any:
    """`value` as config.yaml will give it back, so that a resumed run gets the same environment."""
    if isinstance(value, dict):
        return {recordable(name, k): recordable(name, item) for k, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(recordable(name, item) for item in value)
    if getattr(value, "shape", None) == ():
        return value.item()
    if isinstance(value, Path):
        return str(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise SetupError(
        f"{name} is a {type(value).__name__}, which config.yaml cannot record. To give the "
        "environment Python objects, pass build(config, env=factory)."
    )


def require_at_most(name: str, count: int) -> None:
    """For numbers of environments and episodes, more of which would only seem to hang."""
    if count > 1_000_000:
        raise SetupError(f"{name}: must be at most 1,000,000, but got {count:,}")


def is_as_usual(value: Any, usual: Any) -> bool:
    """Whether a setting has a default's or a preset's value, but for a derived duration."""
    if isinstance(value, Schedule) and isinstance(usual, Mapping):
        usual = schedule_from_dict(usual)
    if isinstance(value, Schedule) and isinstance(usual, Schedule) and usual.duration is None:
        value = dataclasses.replace(value, duration=None)
    return bool(value == usual)


if TYPE_CHECKING:  # A checker takes a field's type for that of its argument, which may be text.
    PathOrText = Any
else:
    PathOrText = Path
