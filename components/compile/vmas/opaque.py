"""Finding what a walk of the slots reaches but cannot look into."""

import abc
import functools
import random
import re
import threading
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.components.compile.vmas.slots import PARTS, VALUES, Slots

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
