"""Putting a snapshot back into living objects.

A snapshot is data from a file, so it cannot have a module imported or a constructor called. It can
name only what the objects already hold, and what the modules of their classes define.
"""

import logging
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from enum import Enum, EnumType
from types import FunctionType, SimpleNamespace
from typing import Any

from truestep.components.state import packing
from truestep.components.state.walk import (
    LOCKS,
    Kind,
    Place,
    in_standard_library,
    kind_of,
    make_tuple,
    set_attribute,
)

Record = dict[str, Any]

_COMMON_CLASSES = (
    *(list, tuple, set, frozenset, dict, int, float),
    *(deque, defaultdict, OrderedDict, Counter, SimpleNamespace),
)


class Restoration:
    """Finds an existing thing for each record that has one, and makes the others anew.

    Args:
        records: The snapshot.
        originals: What the objects held when they were made, by its path then.
        places: What they hold now.
        home: The device of the tensors.
    """

    def __init__(
        self, records: list[Record], originals: Mapping[str, Any], places: list[Place], home: Any
    ) -> None:
        self._records, self._places, self._home = records, places, home
        present = {place.path: place.value for place in places if place.kind is not Kind.PLAIN}
        self._known = _by_name([*originals.values(), *present.values()])
        self._existing: dict[int, Any] = {}
        self._things: dict[int, Any] = {}
        self._match_originals(originals)
        self._match_by_path(present)

    def _match_originals(self, originals: Mapping[str, Any]) -> None:
        for index, record in enumerate(self._records):
            original = originals.get(record.get("origin", ""))
            if original is None or record["kind"] == Kind.TUPLE:  # A tuple cannot be refilled.
                continue
            if _fits(original, record):
                self._existing[index] = original

    def _match_by_path(self, present: Mapping[str, Any]) -> None:
        """Use what is in a thing's place now, if a new one is impossible or would not do."""
        taken = {id(thing) for thing in self._existing.values()}
        for index, record in enumerate(self._records):
            thing = present.get(record["path"])
            if index in self._existing or thing is None or id(thing) in taken:
                continue
            if record["kind"] == Kind.TUPLE or not _fits(thing, record):
                continue
            # These may be tied to something that the walk does not see.
            tied = record["kind"] == Kind.GENERATOR or any(
                self._records[member]["kind"] == Kind.HIDDEN for member in _references(record)
            )
            if tied or not self._can_make(record):
                self._existing[index] = thing
                taken.add(id(thing))

    def _can_make(self, record: Record) -> bool:
        if record["kind"] in (Kind.ARRAY, Kind.GENERATOR, Kind.METHOD):
            return "checksum" not in record
        return record["kind"] != Kind.HIDDEN and self._known.get(record["name"]) is not None

    def drop_attributes_but(self, first_attributes: set[tuple[int, str]]) -> None:
        """Delete those that an object has gained since it was made, but had not when saved."""
        saved = {id(thing): self._records[index] for index, thing in self._existing.items()}
        for place in self._places:
            if place.parent is None or place.parent.kind is not Kind.OBJECT:
                continue
            holder = place.parent.value
            if id(holder) not in saved or (id(holder), place.key) in first_attributes:
                continue
            if place.key not in saved[id(holder)].get("attributes", {}):
                object.__delattr__(holder, place.key)

    def run(self) -> list[Record]:
        """Restore all that can be, and return the records of what is out of reach."""
        records = list(enumerate(self._records))
        unmade = {i for i, r in records if i not in self._existing and not self._can_make(r)}
        lost = self._with_their_new_holders(unmade)
        kept = [(self._value([index]), record) for index, record in records if index not in lost]
        for thing, record in kept:
            if record["kind"] == Kind.GENERATOR:
                packing.set_generator_state(thing, record["state"])
            for name, saved in record.get("attributes", {}).items():
                if not (isinstance(saved, list) and saved[0] in lost):
                    set_attribute(thing, name, self._value(saved))
        # Containers come last, because the hash of a key may depend on its attributes.
        for thing, record in kept:
            if record["kind"] == Kind.CONTAINER and lost.isdisjoint(_references(record)):
                self._refill(thing, record)
        return [r for index, r in records if index in unmade or r["kind"] == Kind.HIDDEN]

    def _with_their_new_holders(self, unmade: set[int]) -> set[int]:
        """A thing cannot be made anew without all its parts."""
        holders = defaultdict(list)
        for index, record in enumerate(self._records):
            if index not in self._existing:
                for member in _references(record):
                    holders[member].append(index)
        lost, pending = set(unmade), list(unmade)
        while pending:
            found = set(holders[pending.pop()]) - lost
            lost |= found
            pending += found
        return lost

    def _value(self, saved: Any) -> Any:
        if not isinstance(saved, list):
            return saved
        if saved[0] not in self._things:
            self._things[saved[0]] = self._make(saved[0])
        return self._things[saved[0]]

    def _make(self, index: int) -> Any:
        """The thing for a record, still without its attributes, and empty if it is a container."""
        record, existing = self._records[index], self._existing.get(index)
        kind, known = record["kind"], self._known.get(record["name"])
        if "base" in record:
            return packing.view_of(self._value(record["base"]), record["layout"])
        if "array" in record:
            return packing.unpack_array(record["array"], self._home, into=existing)
        if existing is not None:
            return existing
        if kind == Kind.GENERATOR:
            return packing.new_generator(record["name"], record["state"], self._home)
        if kind == Kind.METHOD:
            return getattr(self._value(record["attributes"]["__self__"]), record["method"])
        if kind in (Kind.CONSTANT, Kind.FUNCTION):
            return known
        if not isinstance(known, type):
            raise TypeError(f"{record['name']} is not a class")
        if issubclass(known, tuple | frozenset):
            return make_tuple(known, [self._value(item) for item in record.get("items", [])])
        return self._blank(known, record)

    @staticmethod
    def _blank(cls: Any, record: Record) -> Any:
        bases = (deque, defaultdict, OrderedDict, dict, list, set, SimpleNamespace, object)
        base: Any = next(base for base in bases if issubclass(cls, base))
        thing = base.__new__(cls)
        if base is deque:
            deque.__init__(thing, (), record["maxlen"])
        return thing

    def _refill(self, container: Any, record: Record) -> None:
        items = [self._value(item) for item in record.get("items", [])]
        container.clear()
        if isinstance(container, dict):
            for key, item in zip(record.get("keys", []), items, strict=True):
                container[self._value(key)] = item
        elif isinstance(container, set):
            container.update(items)
        else:
            container.extend(items)


def _fits(thing: Any, record: Record) -> bool:
    if name_of(thing) != record["name"]:
        return False
    return "checksum" not in record or packing.checksum(thing) == record["checksum"]


def members(record: Record) -> list[Any]:
    attributes = record.get("attributes", {}).values()
    return [*attributes, *record.get("keys", []), *record.get("items", [])]


def _references(record: Record) -> list[int]:
    return [saved[0] for saved in members(record) if isinstance(saved, list)]


def name_of(thing: Any) -> str:
    """What a constant or a function is called, and for anything else its class.

    The module is left out, because that of a user's file is named after its path and content.
    """
    if isinstance(thing, type):
        return f"class {thing.__qualname__}"
    if isinstance(thing, FunctionType):
        line = f" of line {thing.__code__.co_firstlineno}" if thing.__name__ == "<lambda>" else ""
        return f"function {thing.__qualname__}{line}"
    if isinstance(thing, Enum):
        return f"{type(thing).__qualname__}.{thing.name}"
    # Any device, lock or logger will do in the place of another.
    belongs_to_process = isinstance(thing, (*LOCKS, logging.Logger)) or _is_device(thing)
    if kind_of(thing) is Kind.CONSTANT and not belongs_to_process:
        return repr(thing).partition(" at 0x")[0].partition(" from '")[0]
    return type(thing).__qualname__


def _is_device(thing: Any) -> bool:
    return "torch" in sys.modules and isinstance(thing, sys.modules["torch"].device)


def _by_name(things: Iterable[Any]) -> dict[str, Any]:
    """The classes, functions and constants that a record may name. None where two share a name."""
    classes: set[type] = set(_COMMON_CLASSES)
    singletons = []
    for thing in things:
        kind = kind_of(thing)
        if kind in (Kind.OBJECT, Kind.CONTAINER, Kind.TUPLE) or isinstance(thing, Enum):
            classes.add(type(thing))
        if kind is Kind.CONSTANT or (isinstance(thing, FunctionType) and not thing.__closure__):
            singletons.append(thing)

    for module in {cls.__module__ for cls in classes if not in_standard_library(cls)}:
        for thing in getattr(sys.modules.get(module), "__dict__", {}).values():
            if isinstance(thing, type) and getattr(thing, "__module__", None) == module:
                classes.add(thing)
            elif isinstance(thing, FunctionType) and thing.__module__ == module:
                singletons.append(thing)

    known: dict[str, Any] = {}
    for cls in classes:
        known[cls.__qualname__] = None if cls.__qualname__ in known else cls
        singletons += [cls, *cls] if isinstance(cls, EnumType) else [cls]
    return known | {name_of(thing): thing for thing in singletons}
