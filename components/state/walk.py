"""Finding the state of Python objects, which is spread over their attributes and containers.

This module imports no torch, so env workers stay light.
"""

import contextlib
import logging
import random
import re
import sys
import threading
from argparse import Namespace
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from enum import Enum, StrEnum
from functools import cache, partial
from numbers import Number
from pathlib import PurePath
from types import (
    BuiltinMethodType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, Literal

import numpy as np


class Kind(StrEnum):
    PLAIN = "plain"  # None, a number, text, bytes, or a tuple of these.
    ARRAY = "array"  # A tensor, or NumPy's array or scalar.
    GENERATOR = "generator"  # Of random numbers.
    CONTAINER = "container"  # A list, deque, set or dict.
    TUPLE = "tuple"  # Or a frozen set.
    OBJECT = "object"  # All its state is in its attributes.
    FUNCTION = "function"  # The variables that it closes over count as its attributes.
    METHOD = "method"  # Its one attribute is the object that it is bound to.
    CONSTANT = "constant"  # It has no state, such as a class, a path or a member of an enum.
    HIDDEN = "hidden"  # Its state is out of reach, such as an iterator's or a file's.


Access = Literal["attribute", "item", "key"]
"""How a holder holds a value. The members of a set count as keys."""

LOCKS = (type(threading.Lock()), type(threading.RLock()))

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_HOLDERS = frozenset({Kind.CONTAINER, Kind.TUPLE, Kind.OBJECT, Kind.FUNCTION, Kind.METHOD})
_CONSTANTS = (
    *(type, ModuleType, Enum, Number, str, range, slice, type(...), date, timedelta, PurePath),
    *(re.Pattern, logging.Logger, np.dtype, np.ufunc, type(np.sum), *LOCKS),
)


@dataclass(slots=True)
class Place:
    """Where a value was found. `parent` is the place of its holder, or None at a root."""

    parent: "Place | None"
    access: Access
    key: Any
    value: Any
    kind: Kind
    position: int = 0
    _path: str | None = None

    @property
    def path(self) -> str:
        """Such as `scenario.goals[2]`. It is the same in another process."""
        if self._path is None:
            self._path = self._spell_path()
        return self._path

    def _spell_path(self) -> str:
        if self.parent is None:
            return str(self.key)
        if self.access == "attribute":
            return f"{self.parent.path}.{self.key}"
        if self.access == "key":
            return f"{self.parent.path}<key {self.position}>"
        if kind_of(self.key) is Kind.PLAIN:
            return f"{self.parent.path}[{self.key!r}]"
        return f"{self.parent.path}[<key {self.position}>]"

    def get(self) -> Any:
        """What is there now, even if its holders were replaced. Raises LookupError if nothing."""
        if self.parent is None or self.access == "key":
            return self.value
        holder = self.parent.get()
        if self.access == "attribute":
            return attributes(holder)[self.key]
        if not isinstance(holder, (dict, list, tuple, deque)):
            raise LookupError(self.path)
        if isinstance(holder, dict) and self.key not in holder:  # A defaultdict would add it.
            raise KeyError(self.key)
        return holder[self.key]

    def set(self, value: Any) -> None:
        if self.parent is None or self.access == "key":
            raise LookupError(f"{self.path} cannot be set")
        holder = self.parent.get()
        if self.access == "attribute":
            set_attribute(holder, self.key, value)
        elif isinstance(holder, tuple):
            items = [*holder[: self.key], value, *holder[self.key + 1 :]]
            self.parent.set(make_tuple(type(holder), items))
        else:
            holder[self.key] = value


def walk(
    roots: Mapping[str, Any],
    outside: Iterable[Any] = (),
    ignore: Callable[[Any, str], bool] | None = None,
    plain: bool = True,
) -> Iterator[Place]:
    """Every place that the roots lead to, nearest first. Each holder is entered once.

    Args:
        roots: Where to begin, by the names that paths begin with.
        outside: Objects that are not entered, and so count as constants.
        ignore: Tells from an object and the name of an attribute whether to leave that out.
        plain: False passes over plain numbers and text, which is quicker.
    """
    closed = {id(value) for value in outside}
    pending = deque(Place(None, "item", name, root, kind_of(root)) for name, root in roots.items())
    entered = {id(place.value) for place in pending}
    yield from pending
    while pending:
        parent = pending.popleft()
        if parent.kind not in _HOLDERS:
            continue
        for access, key, value, position in _members(parent.value):
            if not plain and type(value) in _PLAIN:
                continue
            if ignore is not None and access == "attribute" and ignore(parent.value, key):
                continue
            kind = Kind.CONSTANT if id(value) in closed else kind_of(value)
            place = Place(parent, access, key, value, kind, position)
            yield place
            if kind in _HOLDERS and id(value) not in entered:
                entered.add(id(value))
                pending.append(place)


def class_state(root: Any) -> dict[str, Any]:
    """The containers, arrays, generators and iterators that an object shares with its class."""
    mutable = (Kind.CONTAINER, Kind.ARRAY, Kind.GENERATOR)
    return {
        name: value
        for cls in reversed(type(root).__mro__)
        for name, value in vars(cls).items()
        if not name.startswith("__") and (kind_of(value) in mutable or isinstance(value, Iterator))
    }


def _members(holder: Any) -> Iterator[tuple[Access, Any, Any, int]]:
    for name, value in attributes(holder).items():
        yield "attribute", name, value, 0
    if isinstance(holder, dict):
        for position, (key, value) in enumerate(holder.items()):
            if kind_of(key) is not Kind.PLAIN:
                yield "key", position, key, position
            yield "item", key, value, position
    elif isinstance(holder, (list, tuple, deque, set, frozenset)):
        access: Access = "key" if isinstance(holder, (set, frozenset)) else "item"
        for position, value in enumerate(holder):
            yield access, position, value, position


def kind_of(value: Any) -> Kind:
    cls: type = type(value)
    if cls in _PLAIN:
        return Kind.PLAIN
    if cls is tuple and all(kind_of(item) is Kind.PLAIN for item in value):
        return Kind.PLAIN
    if cls is np.ndarray and value.dtype.kind in "OVT":  # Objects, records and strings of any size.
        return Kind.HIDDEN
    if cls is BuiltinMethodType and isinstance(value.__self__, ModuleType | None):
        return Kind.CONSTANT
    kind = _kind_of_class(cls)
    return Kind.HIDDEN if kind is Kind.ARRAY and getattr(value, "is_sparse", False) else kind


@cache
def _kind_of_class(cls: type) -> Kind:
    torch = sys.modules.get("torch")
    if torch is not None:
        if cls in (torch.Tensor, torch.nn.Parameter, torch.nn.Buffer):
            return Kind.ARRAY
        if issubclass(cls, torch.Generator):
            return Kind.GENERATOR
        if issubclass(cls, torch.device | torch.dtype | torch.Size):
            return Kind.CONSTANT
    if cls is np.ndarray or issubclass(cls, np.number | np.bool_ | np.str_):
        return Kind.ARRAY
    if cls in (np.random.Generator, np.random.RandomState, random.Random):
        return Kind.GENERATOR
    if issubclass(cls, _CONSTANTS):
        return Kind.CONSTANT
    if issubclass(cls, list | deque | set | dict):
        return Kind.CONTAINER
    if issubclass(cls, tuple | frozenset):
        return Kind.TUPLE
    if issubclass(cls, FunctionType | partial):
        return Kind.FUNCTION
    if issubclass(cls, MethodType | BuiltinMethodType):
        return Kind.METHOD
    if issubclass(cls, SimpleNamespace | Namespace | UserDict | UserList) or cls is object:
        return Kind.OBJECT
    # The attributes of Python's own processes, threads and the like belong to one process only.
    if in_standard_library(cls) or _is_compiled(cls):
        return Kind.HIDDEN
    return Kind.OBJECT


def in_standard_library(cls: type) -> bool:
    return str(getattr(cls, "__module__", "")).partition(".")[0] in sys.stdlib_module_names


def _is_compiled(cls: type) -> bool:
    """A class written in Python has a dict or slots, and only `object` allocates its instances."""
    if not cls.__dictoffset__ and not hasattr(cls, "__slots__"):
        return True
    allocators = [vars(base).get("__new__") for base in cls.__mro__[:-1]]
    return any(isinstance(allocator, BuiltinMethodType) for allocator in allocators)


def attributes(holder: Any) -> Mapping[str, Any]:
    """Read without running any of the holder's own code, such as a property."""
    cls: type = type(holder)
    if cls is MethodType or cls is BuiltinMethodType:
        return {"__self__": holder.__self__}
    found: dict[str, Any] = vars(holder) if cls.__dictoffset__ else {}
    if _has_only_dict(cls):
        return found
    if cls is FunctionType:
        found = {**found, "__defaults__": holder.__defaults__}
        for name, cell in _cells(holder).items():
            with contextlib.suppress(ValueError):  # It has no value yet.
                found[name] = cell.cell_contents
    elif slots := _slots(cls):
        found = dict(found)
        for name, slot in slots.items():
            with contextlib.suppress(AttributeError):  # It has no value yet.
                found[name] = slot.__get__(holder)
    return found


def set_attribute(holder: Any, name: str, value: Any) -> None:
    cls: type = type(holder)
    if _has_only_dict(cls):
        vars(holder)[name] = value
    elif isinstance(holder, MethodType | BuiltinMethodType | partial):
        return  # What these are bound to cannot change.
    elif cls is FunctionType and name in _cells(holder):
        _cells(holder)[name].cell_contents = value
    elif cls is FunctionType:
        setattr(holder, name, value)
    elif name in _slots(cls):
        _slots(cls)[name].__set__(holder, value)
    else:
        vars(holder)[name] = value


def make_tuple(cls: Any, items: list[Any]) -> Any:
    return cls._make(items) if hasattr(cls, "_make") else cls(items)


def _cells(function: Any) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


@cache
def _has_only_dict(cls: type) -> bool:
    return bool(cls.__dictoffset__) and cls is not FunctionType and not _slots(cls)


@cache
def _slots(cls: type) -> dict[str, MemberDescriptorType]:
    if issubclass(cls, tuple):  # Its fields are its items.
        return {}
    return {
        name: slot
        for base in cls.__mro__
        for name, slot in vars(base).items()
        if isinstance(slot, MemberDescriptorType) and not name.startswith("__")
    }
