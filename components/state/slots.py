"""Everything that an object's code can read, as a list of places and what each holds.

A checkpoint saves a scenario's attributes. A program also depends on class attributes, globals and
closures, so this walk follows classes and functions too.
"""

import dis
import functools
import logging
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from enum import Enum
from pathlib import PurePath
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.components.state.places import is_library

# Each holder in an object, its keys, and whether those are names in the code.
_Members = Iterator[tuple[Any, Iterable[Any], bool]]

_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic, range, slice)
_NAMED = (Enum, PurePath, logging.Logger, torch.dtype, torch.device, torch.finfo, np.dtype)
# Their `repr` says all about them.
VALUES = _PLAIN + _NAMED
# Pictures are no part of a step, the shapes are keyed by addresses, and the fields are fixed.
_SKIPPED = {"viewer", "text_lines", "_first_shapes", "__dataclass_fields__"}
# These change without any slot changing, so their content is compared.
BUFFERS = (np.ndarray, set, frozenset, bytearray)
# Where objects of these types keep what they refer to.
PARTS: dict[type, tuple[str, ...]] = {
    FunctionType: ("__defaults__", "__kwdefaults__", "__dict__"),
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.partial: ("func", "args", "keywords"),
}


class _Attributes:
    """Item access to a class's attributes, a closure's variable, or an object's `__slots__`."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._is_cell = isinstance(owner, CellType)

    def __getitem__(self, name: str) -> Any:
        if isinstance(self._owner, type):
            return vars(self._owner)[name]
        try:
            return getattr(self._owner, "cell_contents" if self._is_cell else name)
        except (AttributeError, ValueError):  # An empty slot, or an empty cell.
            return None

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, "cell_contents" if self._is_cell else name, value)

    def __len__(self) -> int:
        return len(vars(self._owner)) if isinstance(self._owner, type) else 0


class Slots:
    """The slots under `root`. Slot `i` is `holders[i][keys[i]]`, and held `values[i]`.

    Args:
        names: If given, the scenario's and VMAS's attributes with other names are left out.
        scalars: The owner and the name of each float that is an input of the program.
        follows: Tells from its name and value whether an attribute of a library's module counts.

    Attributes:
        signature: For each slot, all that a step's Python code can depend on. It leaves out the
            numbers in tensors and scalars, and is equal for equal states in different processes.
        labels: For each slot, the name of the attribute that it is, or lies in.
        summaries: For each slot, its value, size or entity's name, to tell a user what changed.
        containers: The holders, including empty ones.
        entered: The objects that the walk has gone into.
        ordered: The dictionaries whose order the code can depend on.
    """

    def __init__(
        self,
        root: Any,
        names: Collection[str] | None = None,
        scalars: Iterable[tuple[Any, str]] = (),
        follows: Callable[[str, Any], bool] | None = None,
    ) -> None:
        self.holders: list[Any] = []
        self.keys: list[Any] = []
        self.values: list[Any] = []
        self.labels: list[str] = []
        self.signature: list[tuple[Any, ...]] = []
        self.summaries: list[Any] = []
        self.containers: list[Any] = []
        self.ordered: list[dict[Any, Any]] = []
        self._names, self._follows = names, follows
        self._scalars = {(id(vars(owner)), name) for owner, name in scalars}
        self._numbers: dict[int, int] = {}
        self._pending: deque[tuple[Any, str]] = deque()
        self.entered: list[Any] = []  # Kept alive, so that no id is used twice.
        self._modules: dict[int, ModuleType] = {}
        self._spelled: set[str] = set()
        self._describe(root, "")
        self._seen: set[tuple[int, Any]] = set()
        while self._pending:
            while self._pending:
                self._enter(*self._pending.popleft())
            # Of a module, only what some function names counts, so modules come last.
            for module in list(self._modules.values()):
                self._enter(module, module.__name__)

    def _enter(self, owner: Any, outer_label: str) -> None:
        for holder, keys, are_names in self._members(owner, outer_label):
            self.containers.append(holder)
            for key in keys:
                if slot_id(holder, key) not in self._seen:
                    self._seen.add(slot_id(holder, key))
                    self._add(owner, holder, key, key if are_names else outer_label)

    def _add(self, owner: Any, holder: Any, key: Any, label: str) -> None:
        value = holder[key]
        if (id(holder), key) in self._scalars and isinstance(value, float):
            description: Any = "runtime scalar"
        else:
            description = self._describe(value, label)
        self.signature.append((self._numbers[id(owner)], self._describe(key, label), description))
        self.holders.append(holder)
        self.keys.append(key)
        self.values.append(value)
        self.labels.append(label)
        if isinstance(value, list | deque | dict):
            self.summaries.append(len(value))
        elif id(value) in self._numbers:
            self.summaries.append((_own_dict(value) or {}).get("_name"))
        else:
            self.summaries.append(repr(value) if description == "runtime scalar" else description)

    def _describe(self, value: Any, label: str) -> Any:
        if isinstance(value, VALUES):
            return repr(value)
        if isinstance(value, Tensor):
            return layout(value)
        if isinstance(value, BUFFERS):
            return content(value)
        if isinstance(value, tuple) and all(isinstance(item, _PLAIN) for item in value):
            return repr(value)  # Whether two such tuples are one object is an accident.
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.entered)
            self.entered.append(value)
            self._pending.append((value, label))
            if isinstance(value, ModuleType):
                self._modules[id(value)] = value
            if not is_library(type(value).__module__):
                self._describe(type(value), label)
        if isinstance(value, FunctionType):
            return self._numbers[id(value)], _instructions(value.__code__)
        has_name = isinstance(value, type | ModuleType | BuiltinMethodType)
        return self._numbers[id(value)], (value if has_name else type(value)).__name__

    def _members(self, owner: Any, label: str) -> _Members:
        if isinstance(owner, list | tuple | deque):
            yield owner, range(len(owner)), False
        elif isinstance(owner, dict) and label in ("_parameters", "_buffers"):
            yield owner, sorted(owner, key=str), False  # TorchRL's losses reorder them.
        elif isinstance(owner, dict):
            self.ordered.append(owner)
            yield owner, list(owner), False
        if type(owner) in PARTS:
            yield _Attributes(owner), PARTS[type(owner)], False
            if isinstance(owner, FunctionType):
                yield from self._variables(owner)
        elif isinstance(owner, ModuleType):
            yield from self._of_module(owner)
        elif isinstance(owner, type):
            for cls in owner.__mro__:
                if not is_library(cls.__module__):
                    yield _Attributes(cls), self._wanted(vars(cls)), True
        elif type(owner) not in (list, tuple, deque, dict):
            yield from self._of_object(owner, type(owner))

    def _of_object(self, owner: Any, cls: type) -> _Members:
        # What other libraries read of their own objects is not known.
        wanted = self._wanted if _is_known(cls) else _all
        if isinstance(members := _own_dict(owner), dict):
            names = wanted(members)
            if self._follows and is_library(cls.__module__) and issubclass(cls, torch.nn.Module):
                names = [name for name in names if self._follows(name, members[name])]
            yield members, names, True
        for base in cls.__mro__:
            if slots := vars(base).get("__slots__"):
                names = [slots] if isinstance(slots, str) else slots
                yield _Attributes(owner), wanted(names), True

    def _variables(self, function: FunctionType) -> _Members:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            yield _Attributes(cell), [name], True
        if not is_library(function.__globals__.get("__name__")):
            members = function.__globals__
            yield members, self._wanted(_operands(code, "_GLOBAL") & members.keys()), True
            self._spelled |= names_in(code)
            for name in _imported_by(function):
                self._describe(sys.modules[name], name)

    def _of_module(self, module: ModuleType) -> _Members:
        if not is_library(module.__name__):
            members = vars(module)
            yield members, self._wanted(name for name in members if name in self._spelled), True

    def _wanted(self, names: Iterable[str]) -> list[str]:
        return _all(name for name in names if self._names is None or name in self._names)

    def outer_label(self, slot: int) -> str:
        """The slot's label, or for one inside a library's object, that of the object."""
        owner = self.entered[self.signature[slot][0]]
        cls: type = type(owner)
        if _is_known(cls) or issubclass(cls, type | ModuleType | FunctionType):
            return self.labels[slot]
        outer = next((i for i, value in enumerate(self.values[:slot]) if value is owner), None)
        return self.labels[slot] if outer is None else self.outer_label(outer)

    def has_entered(self, value: Any) -> bool:
        return id(value) in self._numbers

    def positions(self) -> Mapping[tuple[int, Any], int]:
        return {
            slot_id(*slot): i for i, slot in enumerate(zip(self.holders, self.keys, strict=True))
        }


def _imported_by(function: FunctionType) -> list[str]:
    """The modules that its own `import` statements may reach, relative ones among them."""
    imported = _operands(function.__code__, "IMPORT_NAME")
    if not imported:
        return []
    package = (function.__globals__.get("__package__") or "").split(".")
    parents = [package[:depth] for depth in range(len(package) + 1)]
    found = {".".join(filter(None, [*parent, name])) for parent in parents for name in imported}
    found |= {name.partition(".")[0] for name in found}
    found |= {f"{name}.{x}" for name in found for x in _operands(function.__code__, "IMPORT_FROM")}
    return sorted(found & sys.modules.keys())


def _own_dict(value: Any) -> Any:
    """Past any `__getattr__`, which may do anything."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


def _all(names: Iterable[str]) -> list[str]:
    # Sorted, since a restored scenario may have got its attributes in another order.
    return sorted(name for name in names if name not in _SKIPPED)


@functools.cache
def _is_known(cls: type) -> bool:
    """Whether all its methods are the scenario's or VMAS's, whose code is looked at."""
    modules = [
        base.__module__ for base in cls.__mro__ if base.__module__ not in ("builtins", "abc")
    ]
    return all(module.startswith("vmas.") or not is_library(module) for module in modules)


def layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.is_cpu


def slot_id(holder: Any, key: Any) -> tuple[int, Any]:
    """Equal for the same slot in different walks."""
    return id(holder._owner if isinstance(holder, _Attributes) else holder), key


def content(buffer: Any) -> Any:
    if isinstance(buffer, np.ndarray):
        return buffer.shape, buffer.dtype.str, buffer.tobytes()
    if isinstance(buffer, bytearray):
        return bytes(buffer)
    return sorted(str(getattr(item, "name", item)) for item in buffer)


@functools.cache
def names_in(code: CodeType) -> frozenset[str]:
    """The attributes and globals that `code` may use, including those that it spells in strings."""
    names = {code.co_name, *code.co_names}
    pending = list(code.co_consts)
    for value in pending:
        if isinstance(value, str):
            names.add(value)
        elif isinstance(value, tuple | frozenset):
            pending += value
        elif isinstance(value, CodeType):
            names |= names_in(value)
    return frozenset(names)


@functools.cache
def _operands(code: CodeType, operation: str) -> frozenset[str]:
    """The names that `code` applies an operation to, such as that of loading a global."""
    names = {step.argval for step in dis.get_instructions(code) if operation in step.opname}
    inner = [_operands(value, operation) for value in code.co_consts if isinstance(value, CodeType)]
    return frozenset(names).union(*inner)


@functools.cache
def _instructions(code: CodeType) -> str:
    """Tells two functions apart even if both are called `<lambda>`."""
    constants = [value for value in code.co_consts if isinstance(value, _PLAIN)]
    return repr((code.co_qualname, code.co_firstlineno, code.co_code, code.co_names, constants))
