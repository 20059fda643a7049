"""Arithmetic on symbols, which writes down instructions instead of computing.

A symbol stands for one element of a tensor. It is an integer with two parts. The upper bits name a
value, which is the result of an instruction or, if negative, a constant. The lower bits say in
which world, counted from 1; they are 0 if the value is the same in all. So `pos[:, 0] + 1` is one
instruction, whatever the number of worlds.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.components.state.places import Untraceable, current_place

Symbols = NDArray[np.int64]
Instruction = tuple[Any, ...]

WORLD_BITS = 24
WORLD_MASK = (1 << WORLD_BITS) - 1
_MOST_INSTRUCTIONS = 1_000_000


def constant(values: Any) -> Symbols:
    with np.errstate(over="ignore"):
        bits = np.asarray(values, np.float32).view(np.uint32).astype(np.int64)
    return np.asarray((-1 - bits) << WORLD_BITS)


def constant_value(value: int) -> float:
    return float(np.uint32(-1 - value).view(np.float32))


_ZERO, _ONE = (int(constant(number)) >> WORLD_BITS for number in (0, 1))


class Builder:
    """Collects instructions. One that was written before is not written again.

    Attributes:
        instructions: Each is an operation's name and its operands. Its position names its result.
        guards: Values that must be true in all worlds for the program to apply, each with the
            scenario's line that needs it.
        pending_guards: Conditions that become guards if any of some symbols is used.
    """

    def __init__(self, worlds: int) -> None:
        self.worlds = worlds
        self.instructions: list[Instruction] = []
        self.guards: dict[int, str] = {}
        self.pending_guards: list[tuple[Symbols, Symbols, str]] = []
        self._known: dict[Instruction, int] = {}
        self._numbers = np.arange(1, worlds + 1)

    def __call__(self, operation: str, *operands: Symbols | float) -> Symbols:
        """Apply one of the kernel's operations to each element, with broadcasting."""
        arrays = [x if isinstance(x, np.ndarray | np.int64) else constant(x) for x in operands]
        stacked = np.empty((len(arrays), *np.broadcast(*arrays).shape), np.int64)
        for position, array in enumerate(arrays):
            stacked[position] = array
        values, worlds = stacked >> WORLD_BITS, stacked & WORLD_MASK
        world = worlds.max(0)
        foreign = (worlds != world) & (worlds != 0)
        if foreign.any():
            # An operand from another world is first copied to all worlds.
            picks = zip(values[foreign].tolist(), worlds[foreign].tolist(), strict=True)
            values[foreign] = [self._write(("pick", value, w - 1)) for value, w in picks]
        for axis in range(1, values.ndim):
            if values.shape[axis] == self.worlds:
                first = values.take([0], axis)
                if (values == first).all():
                    values = first  # All worlds do the same, so one speaks for them.
        columns = values.reshape(len(arrays), -1).tolist()
        results = [self._write((operation, *row)) for row in zip(*columns, strict=True)]
        return np.asarray(
            np.array(results, np.int64).reshape(values.shape[1:]) << WORLD_BITS | world
        )

    def _write(self, instruction: Instruction) -> int:
        result = self._known.get(instruction)
        if result is not None:
            return result
        if instruction[0] == "where" and instruction[1] < 0:
            result = instruction[3] if instruction[1] == _ZERO else instruction[2]
        elif instruction[0] == "where" and instruction[2] == instruction[3]:
            result = instruction[2]
        elif instruction[0] in ("mul", "div") and instruction[2] == _ONE:
            result = instruction[1]
        else:
            result = len(self.instructions)
            self.instructions.append(instruction)
            if result > _MOST_INSTRUCTIONS:
                raise Untraceable(
                    f"needs more than {_MOST_INSTRUCTIONS:,} instructions for a step",
                    "Fewer bodies that can collide, or smaller tensors, need fewer",
                )
        self._known[instruction] = result
        return int(result)

    def load(self, tensor: int, shape: tuple[int, ...]) -> Symbols:
        """The symbols of the program's tensor with that number."""
        size = int(np.prod(shape))
        if shape[:1] == (self.worlds,):
            row = size // self.worlds
            values = np.array([self._write(("load", tensor, i, row)) for i in range(row)], np.int64)
            return np.reshape(values << WORLD_BITS | self._numbers[:, None], shape)
        values = np.array([self._write(("load", tensor, i, 0)) for i in range(size)], np.int64)
        return np.reshape(values << WORLD_BITS, shape)

    def has_row_per_world(self, symbols: Symbols) -> bool:
        """Whether each column is one value, in the order of the worlds."""
        if symbols.shape[:1] != (self.worlds,):
            return False
        rows = symbols.reshape(self.worlds, -1)
        return bool((rows == (rows[0] & ~WORLD_MASK | self._numbers[:, None])).all())

    def reduce(self, operation: str, symbols: Symbols, axes: list[int]) -> Symbols:
        """Join the elements along `axes` with "add", "min" or "max"."""
        if 0 in axes and self.has_row_per_world(symbols):
            # Within each world first, so that few instructions have to look across worlds.
            within = self.reduce(operation, symbols, [axis for axis in axes if axis != 0])
            name = "sum_worlds" if operation == "add" else f"{operation}_worlds"
            return np.asarray(self(name, within[0]) & ~WORLD_MASK)
        kept = [size for axis, size in enumerate(symbols.shape) if axis not in axes]
        count = int(np.prod([symbols.shape[axis] for axis in axes]))
        parts = np.moveaxis(symbols, axes, range(len(axes))).reshape(count, *kept)
        if count == 0:
            return np.broadcast_to(constant(1 if operation == "min" else 0), kept)
        total = parts[0]
        for part in parts[1:]:
            total = self(operation, total, part)
        return np.asarray(total)

    def guard(self, conditions: Symbols, place: str = "") -> None:
        """Let the program apply only while all `conditions` hold."""
        if not self.has_row_per_world(conditions):
            # A guard looks at all worlds, so a condition about one world is copied to all.
            conditions = self.reduce("min", conditions, list(range(conditions.ndim)))
            value, world = divmod(int(conditions), WORLD_MASK + 1)
            values = [self._write(("pick", value, world - 1)) if world else value]
        else:
            values = np.ravel(conditions[0] >> WORLD_BITS).tolist()
        for value in values:
            if value not in self.guards:
                self.guards[value] = place or current_place()

    def guard_if_used(self, symbols: Symbols, conditions: Symbols) -> None:
        if conditions.size:
            self.pending_guards.append((symbols, conditions, current_place()))
