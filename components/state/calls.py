"""Finding out what a step does besides computing on tensors."""

import builtins
import datetime
import dis
import functools
import gc
import itertools
import random
import sys
import traceback
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType
from typing import Any

from truestep.components.state.places import Untraceable, current_place, is_library
from truestep.components.state.slots import VALUES, Slots, names_in
from truestep.components.state.watch import first_opaque

# All that compiled code may use, beside the user's own modules. These compute, and keep no state.
_ALLOWED = {
    *("torch", "tensordict", "torchrl", "vmas", "truestep", "numpy", "builtins", "math", "cmath"),
    *("abc", "bisect", "collections", "contextlib", "copy", "copyreg", "dataclasses", "enum"),
    *("functools", "importlib", "itertools", "numbers", "operator", "re", "typing", "warnings"),
    *("statistics", "fractions", "heapq", "string", "types", "weakref", "thread", "sre"),
}
_ALLOWED_BUILTINS = {
    *("abs", "all", "any", "callable", "chr", "divmod", "format", "getattr", "globals", "hasattr"),
    *("isinstance", "issubclass", "iter", "len", "locals", "max", "min", "next", "ord", "pow"),
    *("repr", "round", "setattr", "sorted", "sum", "vars", "__build_class__", "dir", "id", "hash"),
}
# What even an allowed library must not do on the step's behalf.
_OUTSIDE_WORLD = {"time", "posix", "nt", "io", "_io", "_socket"}
_ANY_ATTRIBUTE = {"getattr", "hasattr", "vars", "__dict__", "attrgetter", "globals", "eval"}
_ANY_ATTRIBUTE_IN_LIBRARIES = _ANY_ATTRIBUTE | {"__reduce_ex__"}  # As `copy` does.
_DO_IT_OUTSIDE = "Do that outside the step"
DRAW_WITH_TORCH = "Draw with torch.rand, torch.randn or torch.randint, without a generator"


class Calls:
    """The scenario's and VMAS's code that runs inside `watching()`.

    Attributes:
        draw: The first draw from a generator of Python's `random`.
    """

    def __init__(self) -> None:
        self._modules: dict[CodeType, str] = {}
        self._callers: set[FrameType] = set()
        self._signal_handler: FrameType | None = None
        self._library_looked_inside = False
        self._called: Untraceable | None = None
        self._named: Untraceable | None = None
        self.draw: Untraceable | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        other, collecting = sys.getprofile(), gc.isenabled()
        gc.disable()  # Finalizers of unrelated objects would seem to be part of the step.
        self._callers = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
        sys.setprofile(self._note)
        try:
            yield
        finally:
            # A profiler written in C, such as cProfile, has to put itself back.
            if other is not None and hasattr(other, "enable"):
                other.enable()
            else:
                sys.setprofile(other)
            self._callers, self._signal_handler = set(), None
            if collecting:
                gc.enable()

    def _note(self, frame: FrameType, event: str, function: Any) -> None:
        if self._signal_handler is not None:
            if event == "return" and frame is self._signal_handler:
                self._signal_handler = None
        elif event == "call":
            code = frame.f_code
            if code not in self._modules:
                if _handles_a_signal(frame):  # Or a run would depend on when it was asked to stop.
                    self._signal_handler = frame
                    return
                self._modules[code] = frame.f_globals.get("__name__") or ""
                self._named = self._named or _forbidden_module(frame)
            if not (_is_allowed(self._modules[code]) or self._called or _is_for_a_library(frame)):
                self._refuse_call(f"{self._modules[code]}.{code.co_qualname}", frame)
            if _looks_inside(code, self._modules[code]) and not self._library_looked_inside:
                given = any(map(_is_of_the_scenario, frame.f_locals.values()))
                self._library_looked_inside = given and not self._happens_once(frame)
        elif event == "c_call":
            if _draws(function):
                if self.draw is None and not self._happens_once(frame):
                    reason = "draws Python's random numbers"
                    self.draw = Untraceable(reason, DRAW_WITH_TORCH, current_place())
            elif not self._called and (_reaches_outside(function) or _is_unknown(function, frame)):
                self._refuse_call(function.__name__, frame)

    def _refuse_call(self, name: str, frame: FrameType) -> None:
        if not self._happens_once(frame):
            self._called = Untraceable(f"calls {name}", _DO_IT_OUTSIDE, current_place())

    @property
    def outside(self) -> Untraceable | None:
        """The first use of something that may read or write beyond the scenario."""
        return self._called or self._named

    def _happens_once(self, innermost: FrameType) -> bool:
        """An import or a warning reads files, but only the first time that a process meets it."""
        for frame, _ in traceback.walk_stack(innermost):
            if frame in self._callers:
                break
            if frame.f_globals.get("__name__") in ("importlib._bootstrap", "warnings"):
                return True
        return False

    @property
    def _scenario(self) -> list[CodeType]:
        return [code for code, module in self._modules.items() if not is_library(module)]

    def names(self) -> frozenset[str] | None:
        """The attributes and globals that the code may have used. None if it could be any."""
        own = frozenset().union(*map(names_in, self._scenario))
        if own & _ANY_ATTRIBUTE or self._library_looked_inside:
            return None
        vmas = [code for code, module in self._modules.items() if module.startswith("vmas.")]
        return own.union(*map(names_in, vmas))

    def place_of(self, names: Collection[str]) -> str:
        """The scenario's line that sets one of `names`, or else the first one that uses one."""
        uses = [
            (
                not step.opname.startswith("STORE"),
                f"{code.co_filename}, line {step.positions.lineno}",
            )
            for code in self._scenario
            for step in dis.get_instructions(code)
            if step.positions and isinstance(step.argval, str) and step.argval in names
        ]
        return min(uses, key=lambda use: use[0], default=(False, ""))[1]


def _handles_a_signal(frame: FrameType) -> bool:
    """Python gives a handler the frame that it interrupts."""
    given = (x if type(x) is tuple else (x,) for x in frame.f_locals.values())
    return any(argument is frame.f_back for argument in itertools.chain.from_iterable(given))


@functools.cache
def _looks_inside(code: CodeType, module: str) -> bool:
    """Whether it is a library's, and reads attributes that it does not name, like `asdict`."""
    if not is_library(module) or module.startswith(("vmas.", "truestep.")):
        return False
    return not _ANY_ATTRIBUTE_IN_LIBRARIES.isdisjoint(names_in(code))


def _is_of_the_scenario(value: Any) -> bool:
    cls = type(value)
    is_ours = cls.__module__.startswith("vmas.") or not is_library(cls.__module__)
    return is_ours and not issubclass(cls, VALUES)


@functools.cache
def _is_allowed(module: str) -> bool:
    package = module.partition(".")[0]
    return not is_library(module) or package.lstrip("_").removesuffix("_abc") in _ALLOWED


def _is_for_a_library(innermost: FrameType) -> bool:
    """Whether it is torch or the like that uses the standard library here, and not a user."""
    for frame, _ in traceback.walk_stack(innermost.f_back):
        module = frame.f_globals.get("__name__") or ""
        if module.partition(".")[0] not in sys.stdlib_module_names:
            return is_library(module)
    return True


def _is_unknown(function: Any, caller: FrameType) -> bool:
    """For a function written in C."""
    if is_library(caller.f_globals.get("__name__")):
        return False
    owner = getattr(function, "__self__", None)
    if owner is builtins:
        return function.__name__ not in _ALLOWED_BUILTINS
    if isinstance(owner, ModuleType) or owner is None:
        module = getattr(owner, "__name__", None) or function.__module__ or "torch"
        return not (is_library(module) and _is_allowed(module))
    return False  # A method, whose object is watched.


def _forbidden_module(frame: FrameType) -> Untraceable | None:
    """A module can be read without any call, as `sys.argv` is."""
    code = frame.f_code
    if is_library(frame.f_globals.get("__name__")) or code.co_name == "<module>":
        return None
    for step, following in itertools.pairwise(dis.get_instructions(code)):
        module = frame.f_globals.get(step.argval) if step.opname == "LOAD_GLOBAL" else None
        name = step.argval if step.opname == "IMPORT_NAME" and step.argval in sys.modules else ""
        if isinstance(module, ModuleType) and not _is_allowed(module.__name__):
            member = vars(module).get(following.argval) if following.arg is not None else None
            # A call is judged when it is made.
            name = "" if callable(member) or isinstance(member, ModuleType) else module.__name__
        if name and not _is_allowed(name):
            place = f"{code.co_filename}, line {step.positions and step.positions.lineno}"
            return Untraceable(f"reads from the module {name}", _DO_IT_OUTSIDE, place)
    return None


def _draws(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    return issubclass(type(owner), random.Random) and function.__name__ in ("random", "getrandbits")


def _reaches_outside(function: Any) -> bool:
    """For a function written in C."""
    owner = getattr(function, "__self__", None)
    return (
        getattr(function, "__module__", None) in _OUTSIDE_WORLD
        or type(owner).__module__ in _OUTSIDE_WORLD
        or function is print
        or (owner is datetime.datetime and function.__name__ in ("now", "utcnow", "today"))
    )


def unwatchable(slots: Slots, calls: Calls) -> Untraceable | None:
    """What can neither be compared with what it was, nor be put back by `Backup.undo`."""
    if (found := first_opaque(slots)) is None:
        return None
    label, value = found
    if isinstance(value, Iterator) and not isinstance(value, weakref.ProxyTypes):
        reason = f"uses the iterator {label!r}"
        advice = "Count in a tensor, and index a tensor with it"
    else:
        reason = f"uses {label!r}, whose content ({type(value).__name__}) cannot be watched"
        advice = "Keep it in tensors, numbers, lists, dictionaries or plain objects"
    return Untraceable(reason, advice, calls.place_of([label]))
