"""A check, quick enough for every step, that some Python state has not changed."""

import abc
import functools
import hashlib
import operator
import random
import re
import threading
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.components.state.slots import BUFFERS, PARTS, VALUES, Slots, content, layout, slot_id


class Watch:
    """Tells whether the Python state is still as it was.

    Attributes:
        slots: As they were at first.
        values: What the slots hold, as of the last call of `holds`.
    """

    def __init__(self, walk: Callable[[], Slots]) -> None:
        self._walk = walk
        self.slots = walk()
        self.signature = self.slots.signature
        self._bind(self.slots)

    def _bind(self, slots: Slots) -> None:
        self._holders, self._keys, self.values = slots.holders, slots.keys, list(slots.values)
        self._containers = slots.containers
        self._sizes = list(map(len, slots.containers))
        self._orders = [(x, list(x)) for x in slots.ordered if len(x) > 1]
        self._buffers = [(x, content(x)) for x in slots.values if isinstance(x, BUFFERS)]

    def fingerprint(self) -> str:
        """The same for the same Python state in another process."""
        return hashlib.sha256(repr(self.signature).encode()).hexdigest()

    def set(self, slot: int, tensor: Tensor) -> None:
        self._holders[slot][self._keys[slot]] = self.values[slot] = tensor

    def place(self, slot: int) -> tuple[int, Any]:
        """Equal for the same slot of another watch."""
        return slot_id(self._holders[slot], self._keys[slot])

    def holds(self) -> bool:
        if self._is_plainly_the_same():
            return True
        # Objects have been replaced, but perhaps by equal ones.
        slots = self._walk()
        if slots.signature != self.signature:
            return False
        self._bind(slots)
        return True

    def _is_plainly_the_same(self) -> bool:
        if list(map(len, self._containers)) != self._sizes:
            return False
        for dictionary, keys in self._orders:
            if not all(map(operator.is_, dictionary, keys)):
                return False
        try:
            now = list(map(operator.getitem, self._holders, self._keys))
        except LookupError:
            return False
        if not all(map(operator.is_, now, self.values)):
            for i in [i for i, new in enumerate(map(operator.is_not, now, self.values)) if new]:
                value, expected = now[i], self.signature[i][2]
                if isinstance(value, Tensor):
                    if layout(value) != expected:
                        return False
                elif expected != "runtime scalar" or not isinstance(value, float):
                    return False
            self.values = now
        return all(content(buffer) == before for buffer, before in self._buffers)


_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE, which no `class` statement sets.
# The walk sees all that these hold, though a subclass written in C may hold more.
_ENTERED = {object, list, deque, dict, OrderedDict, defaultdict, types.SimpleNamespace, *PARTS}
_COMPARED = (*VALUES, Tensor, tuple, bytearray, type, types.ModuleType)
# A step's draws from these are found in other ways.
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_STATELESS = (
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType),
    *(types.WrapperDescriptorType, types.GenericAlias, types.UnionType, types.EllipsisType),
    *(type(threading.Lock()), type(threading.RLock()), type(vars(abc.ABC)["_abc_impl"])),
    type(vars(functools._CacheInfo)["hits"]),  # A field of any named tuple.
    *(np.ufunc, type(np.sum), re.Pattern),
)


def first_opaque(slots: Slots) -> tuple[str, Any] | None:
    """The label and the value of a slot whose content could change without any sign of it."""
    for slot, key_and_value in enumerate(zip(slots.keys, slots.values, strict=True)):
        for part in key_and_value:
            if _is_opaque(part, slots):
                return slots.outer_label(slot), part
    return None


def _is_opaque(value: Any, slots: Slots) -> bool:
    cls = type(value)  # Unlike `isinstance`, this is not deceived by a proxy.
    if issubclass(cls, np.ndarray):
        return bool(value.dtype.hasobject)
    if issubclass(cls, set | frozenset):
        return not all(_is_watched_elsewhere(member, slots) for member in value)
    return _hides_state(cls)  # type: ignore[arg-type]


def _is_watched_elsewhere(member: Any, slots: Slots) -> bool:
    """A set is not entered, since its order differs from one process to the next."""
    if isinstance(member, tuple | frozenset):
        return all(_is_watched_elsewhere(item, slots) for item in member)
    return isinstance(member, (*VALUES, type)) or slots.has_entered(member)


@functools.cache
def _hides_state(cls: type) -> bool:
    """Code written in C keeps its state outside `__dict__`, so only what is known of it passes."""
    if issubclass(cls, _COMPARED + _GENERATORS + _STATELESS):
        return False
    if issubclass(cls, Iterator):
        return True
    return any(_is_written_in_c(base) for base in cls.__mro__ if base not in _ENTERED)


def _is_written_in_c(cls: type) -> bool:
    allocates = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return allocates or bool(cls.__flags__ & _IMMUTABLE_TYPE)
