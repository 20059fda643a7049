"""Saving and restoring parts by name, so that one can be added without breaking old states."""

import re
from collections.abc import Container, Mapping
from typing import Any, Protocol

import numpy as np

from truestep.components.errors import SetupError
from truestep.components.notices import notice


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def with_state(things: Mapping[str, Any]) -> dict[str, Stateful]:
    """Those of the things that have a `state_dict`."""
    found = {name: thing for name, thing in things.items() if hasattr(thing, "state_dict")}
    for name, thing in found.items():
        if not hasattr(thing, "load_state_dict"):
            raise SetupError(f"{name!r} has a state_dict, but no load_state_dict to restore it")
    return found


def save_parts(parts: Mapping[str, Stateful]) -> dict[str, Any]:
    return {name: part.state_dict() for name, part in parts.items()}


def load_parts(parts: Mapping[str, Stateful], saved: Mapping[str, Any], kind: str = "part") -> None:
    """Give each part the state that was saved under its name.

    A part without one starts fresh, with a notice. State that no part claims is an error, since
    going on would drop it.
    """
    unclaimed = [name for name in saved if name not in parts]
    if unclaimed:
        raise SetupError(
            f"state was saved for the {kind} {_listed(unclaimed)}, but nothing here claims it. "
            "Build the run with the parts that it had."
        )
    fresh = [name for name in parts if name not in saved]
    if fresh:
        notice(f"No state was saved for the {kind} {_listed(fresh)}, which starts fresh.")
    for name, part in parts.items():
        if name in saved:
            try:
                part.load_state_dict(saved[name])
            except SetupError:
                raise
            except (KeyError, RuntimeError, ValueError) as error:
                # torch puts a heading first, and the mismatches below it.
                cause = repr(error) if isinstance(error, KeyError) else _last_line(error)
                what = name if kind == "part" else f"{kind} {name!r}"
                raise SetupError(f"the saved {what} does not fit this one: {cause}") from error


def _listed(names: list[str]) -> str:
    return " and ".join(map(repr, names))


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2].strip()


def default_name(thing: Any) -> str:
    """A function's own name, or an object's class in snake case: `SoftUpdate` is "soft_update"."""
    name: str = getattr(thing, "__name__", type(thing).__name__)
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name.lstrip("_")).lower()


def unused_name(name: str, taken: Container[str]) -> str:
    """`name`, or if that is taken, the first of "name 2", "name 3" and so on that is not."""
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name} {number}"
    return candidate


class GeneratorState:
    """A NumPy generator as a stateful part."""

    def __init__(self, generator: np.random.Generator) -> None:
        self._generator = generator

    def state_dict(self) -> dict[str, Any]:
        return dict(self._generator.bit_generator.state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._generator.bit_generator.state = state
