"""Telling a scenario's code from the libraries under it, and naming a line of it."""

import sys
import traceback
from collections.abc import Iterable
from types import FrameType

# These hold no state of a scenario's, and are too large to search for some.
_LIBRARIES = {
    *sys.stdlib_module_names,
    *("gym", "gymnasium", "matplotlib", "numpy", "pandas", "pyglet", "scipy"),
    *("tensordict", "torch", "torchrl"),
}


class Untraceable(BaseException):
    """A program would not do what the Python code does.

    It is no `Exception`, so that a scenario's own `except` clause does not swallow it.

    Attributes:
        reason: Continues the sentence "The scenario ...".
        advice: How to rewrite the scenario.
        place: The scenario's file and line, where that is not the one that was running.
    """

    def __init__(self, reason: str, advice: str, place: str = "") -> None:
        super().__init__(reason)
        self.reason, self.advice, self.place = reason, advice, place


def is_library(module: str | None) -> bool:
    name = module or ""
    ours = ("truestep.components", "truestep.pipelines", "vmas.simulator")
    return name.partition(".")[0] in _LIBRARIES or name.startswith(ours)


def innermost_place(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The first line of the scenario's in `frames`, which start at the innermost."""
    inside_vmas = ""
    for frame, line in frames:
        module = frame.f_globals.get("__name__") or ""
        place = f"{frame.f_code.co_filename}, line {line}"
        if not is_library(module):
            return place
        if module.startswith("vmas."):
            inside_vmas = inside_vmas or place
        elif module.endswith("compile.vmas.step"):
            break  # What lies further out is the program that steps the worlds.
    return inside_vmas


def current_place() -> str:
    return innermost_place(traceback.walk_stack(sys._getframe()))


def place_of(error: BaseException) -> str:
    return innermost_place(reversed(list(traceback.walk_tb(error.__traceback__))))


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
