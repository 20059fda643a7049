"""The instructions that a graph comes to, before they are ordered and given registers."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.components.compile.symbols import WORLD_BITS, Symbols, constant

_MOST_INSTRUCTIONS = 200_000
_ZERO, _ONE = (int(constant(number)) >> WORLD_BITS for number in (0, 1))


class Unsupported(Exception):
    """The kernel cannot run this graph. The message says why."""


class Instructions:
    """A builder for the rules of `arithmetic`, whose values are either one number or one per row.

    An instruction is its name, the values that it reads, and other details. Its position names its
    result, and one that was written before is not written again.

    Attributes:
        rows: For each instruction, how many rows it runs on, or 0 for a single number.
        buffers: The memory that the program has of its own, or for an argument its type. The first
            holds the single numbers.
        writers: For each buffer of the program's own, the instructions that fill it.
    """

    def __init__(self) -> None:
        self.all: list[tuple[str, tuple[int, ...], Any]] = []
        self.rows: list[int] = []
        self.buffers: list[Tensor | torch.dtype] = [torch.float64]
        self.writers: dict[int, list[int]] = defaultdict(list)
        self.table: list[int] = []
        self._known: dict[Any, int] = {}

    def write(
        self, name: str, operands: tuple[int, ...], details: Any = None, rows: int = 0
    ) -> int:
        key = name, operands, details, rows
        if (position := self._known.get(key)) is None:
            position = self._known[key] = len(self.all)
            if position > _MOST_INSTRUCTIONS:
                raise Unsupported(f"it needs more than {_MOST_INSTRUCTIONS:,} instructions")
            self.all.append((name, operands, details))
            self.rows.append(rows or max([self.rows[x] for x in operands if x >= 0], default=0))
        return position

    def fill(self, name: str, operands: tuple[int, ...], details: Any, rows: int) -> None:
        """Write an instruction that puts its result in the buffer that `details` begins with."""
        self.writers[details[0]].append(self.write(name, operands, details, rows))

    def add_buffer(self, memory: Tensor | torch.dtype) -> int:
        self.buffers.append(memory)
        return len(self.buffers) - 1

    def type_of(self, buffer: int) -> torch.dtype:
        memory = self.buffers[buffer]
        return memory.dtype if isinstance(memory, Tensor) else memory

    def add_to_table(self, numbers: list[int]) -> int:
        self.table += numbers
        return len(self.table) - len(numbers)

    def number(self, value: float) -> Symbols:
        """A constant that keeps double precision, unlike `constant`."""
        if abs(value) < 1e38 and float(np.float32(value)) == value:
            return constant(value)
        return as_symbols(self.write("number", (), float(value)))

    def __call__(self, operation: str, *operands: Symbols | float) -> Symbols:
        """Apply one of the kernel's operations to each element, with broadcasting."""
        arrays = np.broadcast_arrays(
            *[x if isinstance(x, np.ndarray | np.int64) else self.number(x) for x in operands]
        )
        columns = zip(*map(values_of, arrays), strict=True)
        return as_symbols([self._apply(operation, row) for row in columns]).reshape(arrays[0].shape)

    def _apply(self, operation: str, operands: tuple[int, ...]) -> int:
        if operation == "where" and operands[0] < 0:
            return operands[2] if operands[0] == _ZERO else operands[1]
        if operation in ("add", "mul"):
            neutral = _ZERO if operation == "add" else _ONE
            if neutral in operands:
                return operands[operands[0] == neutral]
        return self.write(operation, operands)

    def reduce(self, operation: str, symbols: Symbols, axes: list[int]) -> Symbols:
        """Join the elements along `axes` with "add", "min" or "max", within each row."""
        kept = [size for axis, size in enumerate(symbols.shape) if axis not in axes]
        count = int(np.prod([symbols.shape[axis] for axis in axes]))
        if count == 0:
            return np.broadcast_to(constant(1 if operation == "min" else 0), kept)
        total, *parts = np.moveaxis(symbols, axes, range(len(axes))).reshape(count, *kept)
        for part in parts:
            total = self(operation, total, part)
        return np.asarray(total)


def values_of(symbols: Symbols) -> list[int]:
    return (np.ravel(symbols) >> WORLD_BITS).tolist()  # type: ignore[no-any-return]


def as_symbols(values: Any) -> Symbols:
    return np.asarray(np.array(values, np.int64) << WORLD_BITS)
