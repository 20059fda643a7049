"""The counters that schedules are functions of."""

from collections.abc import Callable
from dataclasses import dataclass

from truestep.components.errors import SetupError
from truestep.components.optim.schedules import Clock, Schedule


@dataclass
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
