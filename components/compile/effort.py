"""How much compiling a run is worth."""

from contextvars import ContextVar
from enum import IntEnum
from typing import Literal

from truestep.components.compile.native import CannotCompile
from truestep.components.compile.tiles.program import load_kernel

Choice = bool | Literal["auto"]


class Effort(IntEnum):
    NONE = 0
    QUICK = 1
    """What takes seconds: the tile kernel, and VMAS's step."""
    PATIENT = 2
    """Also Inductor, which takes a minute."""


effort_of_run: ContextVar[Effort | None] = ContextVar("effort_of_run", default=None)
"""Set while a recipe builds its parts."""


def effort_for(choice: Choice) -> Effort:
    if not choice:
        return Effort.NONE
    if (effort := effort_of_run.get()) is not None and (choice == "auto" or obstacle()):
        return effort
    return Effort.QUICK if choice == "auto" else Effort.PATIENT


def obstacle() -> str | None:
    """Why nothing can be compiled on this machine."""
    try:
        load_kernel()
    except CannotCompile as reason:
        return str(reason)
    return None
