"""The forms that a tensor has while a graph is turned into instructions, and moving between them.

Any form can be stored and then loaded as any other, so the choice of a form decides only the speed.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truestep.components.compile.symbols import Symbols, constant
from truestep.components.compile.tiles.instructions import (
    Instructions,
    Unsupported,
    as_symbols,
    values_of,
)

Shape = tuple[int, ...]
# Up to this many elements are worked out one by one.
FEW = 32


@dataclass(frozen=True)
class Rows:
    """Where a tensor's rows are: dimension `axis` is `[outer, count, inner]`, flattened."""

    count: int
    axis: int = 0
    inner: int = 1

    def of_one(self, shape: Shape) -> Shape:
        return (*shape[: self.axis], shape[self.axis] // self.count, *shape[self.axis + 1 :])

    def first(self, array: NDArray[np.int64]) -> NDArray[np.int64]:
        """The array as `[count, elements of one row]`."""
        after = self.inner * math.prod(array.shape[self.axis + 1 :])
        apart = array.reshape(array.size // max(self.count * after, 1), self.count, after)
        return apart.swapaxes(0, 1).reshape(self.count, -1)

    def reshaped(self, old: Shape, new: Shape) -> "Rows | None":
        """None if the rows would lie across dimensions."""
        after = self.inner * math.prod(old[self.axis + 1 :])
        for axis, size in enumerate(new):
            inner, rest = divmod(after, math.prod(new[axis + 1 :]))
            if not rest and size % (inner * self.count) == 0:
                return Rows(self.count, axis, inner)
        return None


@dataclass(frozen=True, eq=False)
class Stored:
    """In a buffer. The array has each element's position there."""

    array: NDArray[np.int64]
    buffer: int

    @property
    def shape(self) -> Shape:
        return self.array.shape


@dataclass(frozen=True, eq=False)
class Single:
    """Each element is a symbol that stands for a single number."""

    array: Symbols

    @property
    def shape(self) -> Shape:
        return self.array.shape


@dataclass(frozen=True, eq=False)
class ByRow:
    """The array has the symbols of one row, each of which stands for that element in all rows."""

    array: Symbols
    rows: Rows
    shape: Shape


@dataclass(frozen=True, eq=False)
class Flat:
    """One symbol, for which each element is a row. An optimizer's arithmetic has this form."""

    array: Symbols
    shape: Shape


Form = Stored | Single | ByRow | Flat


def positions(shape: Shape) -> NDArray[np.int64]:
    return np.arange(math.prod(shape)).reshape(shape)


def positions_in(tensor: Tensor) -> NDArray[np.int64]:
    found = np.zeros(tensor.shape, np.int64)
    for index, stride in zip(np.indices(tensor.shape, sparse=True), tensor.stride(), strict=True):
        found += index * stride
    return found


def without_repeats(array: NDArray[np.int64]) -> NDArray[np.int64]:
    """The smallest array that broadcasts to this one."""
    for axis in range(array.ndim):
        if array.shape[axis] > 1:
            first = array.take([0], axis)
            array = first if array.strides[axis] == 0 or (array == first).all() else array
    return array


class Forms:
    """Converts between the forms, by writing loads and stores.

    Args:
        batch: The number of rows in the graph's batch.
    """

    def __init__(self, batch: int) -> None:
        self.do, self.batch = Instructions(), batch
        self._stored: dict[Form, Stored] = {}

    def constant(self, tensor: Tensor) -> Form:
        numbers = without_repeats(tensor.double().numpy())
        if numbers.size > FEW:
            memory = tensor.clone(memory_format=torch.contiguous_format)
            return Stored(positions(memory.shape), self.do.add_buffer(memory))
        symbols = np.reshape([self.do.number(float(x)) for x in numbers.flat], numbers.shape)
        return Single(np.broadcast_to(symbols.astype(np.int64), tensor.shape))

    def zeros(self, shape: Shape) -> Form:
        return Single(np.broadcast_to(constant(0), shape))

    def new(self, shape: Shape, dtype: torch.dtype = torch.float32) -> Stored:
        return Stored(positions(shape), self.do.add_buffer(torch.zeros(shape, dtype=dtype)))

    def stored(self, form: Form) -> Stored:
        if isinstance(form, Stored):
            return form
        if form not in self._stored:
            dtype = torch.float64 if isinstance(form, Single) else torch.float32
            self._stored[form] = self.store(form, self.new(form.shape, dtype))
        return self._stored[form]

    def store(self, form: Form, target: Stored) -> Stored:
        size = math.prod(form.shape)
        if size == 0:
            return target
        if isinstance(form, ByRow):
            rows, symbols, places = form.rows.count, form.array, form.rows.first(target.array)
        elif size <= FEW and not isinstance(form, Flat):
            rows, symbols, places = 0, self.single(form), target.array.reshape(1, -1)
        else:
            rows, symbols, places = size, self.flat(form, form.shape), target.array.reshape(-1, 1)
        strides, is_even = _strides(places)
        if not is_even.all():
            raise Unsupported("it writes to scattered elements")
        for value, start, stride in zip(
            values_of(symbols), places[0].tolist(), strides.tolist(), strict=True
        ):
            self.do.fill("store", (value,), (target.buffer, start, stride), rows)
        return target

    def single(self, form: Form) -> Symbols:
        if isinstance(form, Single):
            return form.array
        stored = self.stored(form)
        places = without_repeats(stored.array)
        loaded = self._load(stored.buffer, places.reshape(1, -1), 0)
        return np.broadcast_to(loaded.reshape(places.shape), stored.shape)

    def flat(self, form: Form, shape: Shape) -> Symbols:
        """The one symbol for `form`, broadcast to `shape`."""
        size = math.prod(shape)
        if isinstance(form, Flat) and math.prod(form.shape) == size:
            return form.array
        if isinstance(form, Single):
            distinct = without_repeats(form.array)
            if distinct.size == 1:
                return distinct.reshape(())
            stored = self.new(distinct.shape, torch.float64)
            for value, place in zip(values_of(distinct), range(distinct.size), strict=True):
                self.do.fill("store", (value,), (stored.buffer, place, 0), 0)
        else:
            stored = self.stored(form)
        places = np.broadcast_to(stored.array, shape).reshape(size, 1)
        return self._load(stored.buffer, places, size).reshape(())

    def by_row(self, form: Form, shape: Shape, rows: Rows) -> Symbols:
        """The symbols of one row of `form`, which broadcast to those of one row of `shape`."""
        added = len(shape) - len(form.shape)
        own = (*[1] * added, *form.shape)
        has_them = isinstance(form, ByRow) and form.rows == replace(rows, axis=rows.axis - added)
        if has_them and own[rows.axis] == shape[rows.axis]:
            return form.array.reshape(rows.of_one(own))
        if own[rows.axis] < shape[rows.axis]:
            return self.single(form).reshape(own)
        if isinstance(form, Single):
            symbols = rows.first(form.array.reshape(own))
            if (symbols == symbols[0]).all():
                return np.reshape(symbols[0], rows.of_one(own))
        stored = self.stored(form)
        places = rows.first(stored.array.reshape(own))
        return self._load(stored.buffer, places, rows.count).reshape(rows.of_one(own))

    def rows_for(self, forms: list[Form], shape: Shape) -> Rows | None:
        """The rows of an operand, or else those along which all operands only repeat themselves."""
        for form in forms:
            if isinstance(form, ByRow):
                rows = replace(form.rows, axis=form.rows.axis + len(shape) - len(form.shape))
                if form.shape[form.rows.axis] == shape[rows.axis]:
                    return rows
        if math.prod(shape) <= FEW or not all(isinstance(x, Single | Stored) for x in forms):
            return None
        for axis, size in enumerate(shape):
            if size % self.batch == 0 and self.batch > 1:
                rows = Rows(self.batch, axis, size // self.batch)
                if all(_repeats(form, len(shape), rows) for form in forms):
                    return rows
        return None

    def _load(self, buffer: int, places: NDArray[np.int64], rows: int) -> Symbols:
        """A symbol for each column of `places`, which has the position for each row."""
        do, (strides, is_even) = self.do, _strides(places)
        values = []
        for column, (start, stride) in enumerate(
            zip(places[0].tolist(), strides.tolist(), strict=True)
        ):
            if is_even[column]:
                values.append(do.write("load", (), (buffer, start, stride), rows if stride else 0))
            else:
                details = buffer, do.add_to_table(places[:, column].tolist()), 0
                values.append(do.write("gather", (), details, rows))
        return as_symbols(values)


def _strides(places: NDArray[np.int64]) -> tuple[Any, Any]:
    """For each column, the distance from one row to the next, and whether that is always so."""
    steps = np.diff(places, axis=0)
    strides = steps[0] if len(steps) else np.zeros_like(places[0])
    return strides, (steps == strides).all(0)


def _repeats(form: Form, dimensions: int, rows: Rows) -> bool:
    array = form.array.reshape(*[1] * (dimensions - form.array.ndim), *form.shape)
    if array.shape[rows.axis] == 1:
        return True
    by_row = rows.first(array)
    return bool((by_row == by_row[0]).all())
