"""A check, quick enough for every step, that a scenario's Python state has not changed."""

import hashlib
import operator
from collections.abc import Callable

from torch import Tensor

from truestep.components.compile.vmas.slots import BUFFERS, Slots, content, layout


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
                elif expected != "dial" or not isinstance(value, float):
                    return False
            self.values = now
        return all(content(buffer) == before for buffer, before in self._buffers)
