"""Saving what the walk finds as plain data.

A snapshot is a list of records, one for each thing that is not a plain value. Where one thing holds
another, it holds `[index]` in the snapshot, so that sharing and cycles survive.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from truestep.components.state import packing
from truestep.components.state.restoration import Record, Restoration, members, name_of
from truestep.components.state.walk import Kind, Place, class_state, kind_of, walk

# An original array of more bytes than this is left out for as long as it has not changed.
_LARGE = 1 << 20


class StateKeeper:
    """Saves and restores all that some objects lead to. Make it as soon as they are made.

    What exists at that moment is an *original*. It is known by where it was then, and is restored
    in place, since code that the walk cannot see may hold it too. What came later is made anew.

    Args:
        roots, outside, ignore: As for `walk`.
        home: The device of the tensors, which may be another when they are restored.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        outside: Iterable[Any] = (),
        ignore: Callable[[Any, str], bool] | None = None,
        home: Any = None,
    ) -> None:
        self._roots, self._outside, self._ignore = dict(roots), list(outside), ignore
        for path, root in roots.items():
            for name, value in class_state(root).items():
                if ignore is None or not ignore(root, name):
                    self._roots[f"{path}.{name} of its class"] = value
        self._home = home
        self._first_checksums: dict[int, int] = {}
        self._originals: dict[str, Any] = {}
        self._first_attributes: set[tuple[int, str]] = set()
        self._origins: dict[int, str] = {}
        for place in self._places():
            if place.parent is not None and place.access == "attribute":
                self._first_attributes.add((id(place.parent.value), place.key))
            if place.kind is not Kind.PLAIN and id(place.value) not in self._origins:
                path = self._origins[id(place.value)] = place.path
                self._originals[path] = place.value
                if place.kind is Kind.ARRAY and place.value.nbytes > _LARGE:
                    self._first_checksums[id(place.value)] = packing.checksum(place.value)

    def _places(self) -> Iterator[Place]:
        return walk(self._roots, self._outside, self._ignore)

    def save(self) -> list[Record]:
        records: list[Record] = []
        indices: dict[int, int] = {}
        things = []  # Kept alive, so that no id is used twice.

        def refer(value: Any, kind: Kind, place: Place) -> Any:
            if kind is Kind.PLAIN:
                return value
            if id(value) not in indices:
                indices[id(value)] = len(records)
                record: Record = {"kind": kind.value, "name": name_of(value), "path": place.path}
                records.append(record)
                things.append(value)
                if id(value) in self._origins:
                    record["origin"] = self._origins[id(value)]
                first_checksum = self._first_checksums.get(id(value))
                if first_checksum is not None and packing.checksum(value) == first_checksum:
                    record |= {"checksum": first_checksum, "size": value.nbytes}
                elif kind is Kind.ARRAY and (view := packing.as_view(value)):
                    record |= {"base": refer(view[0], kind, place), "layout": view[1]}
                else:
                    record |= self._content(value, kind)
            return [indices[id(value)]]

        for place in self._places():
            saved = refer(place.value, place.kind, place)
            if place.parent is None:
                continue
            holder = records[indices[id(place.parent.value)]]
            if place.access == "attribute":
                holder.setdefault("attributes", {})[place.key] = saved
            elif not isinstance(place.parent.value, dict):
                holder.setdefault("items", []).append(saved)
            elif place.access == "item":
                holder.setdefault("keys", []).append(refer(place.key, kind_of(place.key), place))
                holder.setdefault("items", []).append(saved)
        return records

    def _content(self, value: Any, kind: Kind) -> Record:
        """What the walk does not show of a thing."""
        if kind is Kind.ARRAY:
            return {"array": packing.pack_array(value, self._home)}
        if kind is Kind.GENERATOR:
            return {"state": packing.generator_state(value)}
        if kind is Kind.METHOD:
            return {"method": value.__name__}
        if kind is Kind.HIDDEN:
            return {"iterator": isinstance(value, Iterator)}
        return {"maxlen": value.maxlen} if isinstance(value, deque) else {}

    def restore(self, records: list[Record]) -> list[Record]:
        """Put a snapshot back, and return the records of what was out of reach."""
        restoration = Restoration(records, self._originals, list(self._places()), self._home)
        restoration.drop_attributes_but(self._first_attributes)
        return restoration.run()


def describe(record: Record) -> str:
    return f"{record['path']} ({record['name']})"


def size_of(records: list[Record]) -> int:
    """Roughly how many values a snapshot holds, with a kilobyte of an array counted as one."""
    values = sum(len(members(record)) for record in records)
    arrays = sum(len(r["array"]["bytes"] or b"") for r in records if "array" in r)
    arrays += sum(record.get("size", 0) for record in records)
    return values + arrays // 1000
