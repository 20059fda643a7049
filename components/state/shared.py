"""State that is spread beyond an object: in its class, and in generators that nobody seeded.

This module imports no torch, so env workers stay light.
"""

import dis
import functools
import random
import sys
import zlib
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType
from typing import Any, cast

import numpy as np

from truestep.components.notices import notice
from truestep.components.state.places import is_library
from truestep.components.state.walk import Kind, walk


class ClassVariables:
    """The numbers that users' classes keep outside their instances, as a stateful part.

    Those are attributes of a class, and globals that its methods assign. Only the ones that change
    during a run are saved, so that an edit of a constant still takes effect.
    """

    def __init__(self, classes: Iterable[type]) -> None:
        bases = dict.fromkeys(base for cls in classes for base in cls.__mro__)
        self._classes = [cls for cls in bases if not is_library(cls.__module__)]
        self._first = {name: getattr(*place) for name, place in self._places().items()}

    def _places(self) -> dict[str, tuple[Any, str]]:
        places: dict[str, tuple[Any, str]] = {}
        for cls in self._classes:
            module = sys.modules.get(cls.__module__)
            for name, member in vars(cls).items():
                if not name.startswith("__"):
                    places[f"{cls.__qualname__}.{name}"] = cls, name
                if isinstance(member, FunctionType):
                    places |= {own: (module, own) for own in _assigned_globals(member.__code__)}
        return {
            path: (owner, name)
            for path, (owner, name) in places.items()
            if isinstance(getattr(owner, "__dict__", {}).get(name), int | float | np.number)
        }

    def state_dict(self) -> dict[str, Any]:
        now = {name: getattr(*place) for name, place in self._places().items()}
        return {name: value for name, value in now.items() if self._first.get(name) != value}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for path, (owner, name) in self._places().items():
            if path in state:
                setattr(owner, name, state[path])
                self._first.pop(path, None)


@functools.cache
def _assigned_globals(code: CodeType) -> list[str]:
    return [step.argval for step in dis.get_instructions(code) if step.opname == "STORE_GLOBAL"]


def seed_own_generators(env: Any, seed: int) -> None:
    """Seed the generators that an environment has made without a seed, in its constructor.

    Python's cannot tell how they were seeded, so each of those is seeded anew.
    """
    places = walk({"env": env}, plain=False)
    for place in {id(p.value): p for p in places if p.kind is Kind.GENERATOR}.values():
        generator, own = place.value, zlib.crc32(f"{seed} {place.path}".encode())
        if isinstance(generator, random.Random):
            generator.seed(own)
        elif isinstance(generator, np.random.Generator | np.random.RandomState):
            bits = np.random.default_rng(generator).bit_generator
            entropy = getattr(bits.seed_seq, "entropy", 0)
            if isinstance(entropy, int) and entropy >= 2**64:  # The system gives 128 bits.
                if str(bits.state) != str(type(bits)(cast(Any, bits.seed_seq)).state):
                    _report_early_draw(place.path)
                bits.state = type(bits)(own).state


@functools.cache
def _report_early_draw(path: str) -> None:
    notice(
        f"{path} drew before it was seeded, so the seed does not decide what it gave. Draw in "
        "reset(), or make it with np.random.default_rng(np.random.randint(2**31))."
    )
