"""Schedules: frozen, picklable functions of a named clock. This module imports no torch."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass

from truestep.components.errors import SetupError, suggest

Clock = Literal["frames", "iterations", "episodes", "updates"]

_STRICT = ConfigDict(extra="forbid", allow_inf_nan=False)


@dataclass(frozen=True, kw_only=True, config=_STRICT)
class Schedule:
    """What the kinds share.

    With `warmup`, the value first climbs linearly from 0 over that many ticks of the clock, and
    the curve begins there. `duration` includes the warm-up. Past it, the last value holds.
    """

    clock: Clock = "frames"
    warmup: NonNegativeInt = 0
    duration: PositiveInt | None = None

    def __post_init__(self) -> None:
        if self.duration is not None and self.warmup >= self.duration:
            raise SetupError(f"warmup ({self.warmup}) must be below duration ({self.duration})")

    def __call__(self, ticks: float) -> float:
        if ticks < self.warmup:
            return self._curve(0) * ticks / self.warmup
        return self._curve(min(ticks, self.duration or ticks) - self.warmup)

    @property
    def lacks_duration(self) -> bool:
        """Whether the curve cannot be drawn until `duration` is known."""
        return False

    def _curve(self, ticks: float) -> float:
        raise NotImplementedError

    def extremes(self) -> tuple[float, ...]:
        """Values between which the whole curve lies, warm-up aside."""
        raise NotImplementedError


@dataclass(frozen=True, config=_STRICT)
class _Interpolation(Schedule):
    start: float
    end: float

    @property
    def lacks_duration(self) -> bool:
        return self.duration is None

    def _progress(self, ticks: float) -> float:
        if self.duration is None:
            raise SetupError(f"{self} needs a duration: only a recipe knows the length of its run")
        return ticks / (self.duration - self.warmup)

    def extremes(self) -> tuple[float, ...]:
        return self.start, self.end


@dataclass(frozen=True, config=_STRICT)
class Linear(_Interpolation):
    """`start + (end - start) * N / duration`.

    >>> Linear(start=0.02, end=0.0, duration=1000)(500)
    0.01
    """

    def _curve(self, ticks: float) -> float:
        progress = self._progress(ticks)
        return self.start * (1 - progress) + self.end * progress


@dataclass(frozen=True, config=_STRICT)
class Cosine(_Interpolation):
    """`end + (start - end) * (1 + cos(pi * N / duration)) / 2`.

    >>> Cosine(start=1.0, end=0.0, duration=100)(50)
    0.5
    """

    def _curve(self, ticks: float) -> float:
        remaining = (1 + math.cos(math.pi * self._progress(ticks))) / 2
        return self.start * remaining + self.end * (1 - remaining)


@dataclass(frozen=True, config=_STRICT)
class Exponential(Schedule):
    """`start * exp(-rate * N)`, without end unless it is given a duration.

    The clock has no default: a rate meant per iteration would, per frame, end learning at once.

    >>> round(Exponential(start=3e-3, rate=0.01, clock="iterations")(10), 7)
    0.0027145
    """

    start: float
    rate: NonNegativeFloat
    clock: Clock = Field(kw_only=True)

    def _curve(self, ticks: float) -> float:
        return self.start * math.exp(-self.rate * ticks)

    def extremes(self) -> tuple[float, ...]:
        return (self.start,)


@dataclass(frozen=True, config=_STRICT)
class Piecewise(Schedule):
    """Straight lines, or with `interpolation="step"` flat steps, through `(N, value)` points.

    N counts from the end of the warm-up.

    >>> Piecewise(points=[(0, 1.0), (100, 3.0)])(50)
    2.0
    """

    points: Annotated[tuple[tuple[NonNegativeInt, float], ...], Field(min_length=1)]
    interpolation: Literal["linear", "step"] = "linear"

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(a[0] >= b[0] for a, b in itertools.pairwise(self.points)):
            raise SetupError("the points must be (N, value) pairs in increasing order of N")

    def _curve(self, ticks: float) -> float:
        passed = bisect.bisect_right(self.points, ticks, key=lambda point: point[0])
        since, value = self.points[max(passed - 1, 0)]
        if self.interpolation == "step" or passed in (0, len(self.points)):
            return value
        until, following = self.points[passed]
        return value + (following - value) * (ticks - since) / (until - since)

    def extremes(self) -> tuple[float, ...]:
        return tuple(value for _, value in self.points)


_KINDS: dict[str, type[Schedule]] = {
    "linear": Linear,
    "exponential": Exponential,
    "cosine": Cosine,
    "piecewise": Piecewise,
}


def schedule_from_dict(data: Mapping[str, Any]) -> Schedule:
    """The schedule that a settings file spells as `{kind: linear, start: 1, end: 0}`."""
    fields = dict(data)
    kind = fields.pop("kind", None)
    if not isinstance(kind, str) or kind not in _KINDS:
        found = "is missing" if kind is None else f"is {kind!r}"
        hint = "" if kind is None else suggest(str(kind), _KINDS)
        if any(":" in str(name) for name in fields):
            hint = "; YAML needs a space after each colon"
        raise SetupError(f"a schedule's kind is one of {', '.join(_KINDS)}, but {found}{hint}")
    known = _KINDS[kind].__dataclass_fields__
    for name in fields:
        if name not in known:
            raise SetupError(f"the kind {kind} has no field {name!r}{suggest(str(name), known)}")
    if kind == "exponential" and "clock" not in fields:
        raise SetupError(
            "an exponential schedule must name the clock that its rate is per: "
            "frames, iterations, episodes or updates"
        )
    return _KINDS[kind](**fields)


def schedule_to_dict(schedule: Schedule) -> dict[str, Any]:
    kind = next((name for name, cls in _KINDS.items() if type(schedule) is cls), None)
    if kind is None:
        raise SetupError(
            f"a {type(schedule).__name__} cannot be written to config.yaml. Use a piecewise "
            "schedule, or call stepper.schedule(target, attribute, schedule) in your build."
        )
    fields = {name: getattr(schedule, name) for name in schedule.__dataclass_fields__}
    shared = {name: fields.pop(name) for name in Schedule.__dataclass_fields__}
    return {"kind": kind, **fields, **shared}


@dataclasses.dataclass
class Clocks:
    """How much of a run is complete, over all ranks.

    A stepper counts its own updates. The other clocks belong to the training loop and are None
    until it sets them, so that a schedule cannot stand still on a clock that nobody advances.
    """

    updates: int = 0
    frames: int | None = None
    iterations: int | None = None
    episodes: int | None = None

    def evaluate(self, value: float | Callable[[int], float], clock: Clock | None = None) -> float:
        """The present value of a number, a schedule, or a function of `clock`."""
        if not callable(value):
            return value
        if clock is None:
            if not isinstance(value, Schedule):
                raise SetupError(f"{value} is a plain function, so name its clock with clock=")
            clock = value.clock
        ticks: int | None = getattr(self, clock)
        if ticks is None:
            raise SetupError(
                f"{value} runs on the {clock!r} clock, which nothing has set. Assign "
                f"stepper.clocks.{clock} in your loop, or use clock='updates'."
            )
        return value(ticks)
