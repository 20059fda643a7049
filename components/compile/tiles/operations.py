"""The few operations that all of torch's are put in terms of, for tensors of every form."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from truestep.components.compile.tiles.forms import (
    FEW,
    ByRow,
    Flat,
    Form,
    Forms,
    Rows,
    Shape,
    Single,
    Stored,
)
from truestep.components.compile.tiles.instructions import Unsupported, as_symbols, values_of

_OVER_ROWS = {"add": "sum_rows", "min": "min_rows", "max": "max_rows"}
# The kernel's widest vector, to which the rows of an outer product are padded.
_VECTOR = 16


class Operations(Forms):
    """
    Attributes:
        multiplications: How many the matrix products take.
    """

    multiplications = 0

    def reshape(self, x: Form, shape: Shape) -> Form:
        if math.prod(shape) == 0:
            return self.zeros(shape)
        if isinstance(x, Flat):
            return Flat(x.array, shape)
        if isinstance(x, ByRow) and (rows := x.rows.reshaped(x.shape, shape)):
            return ByRow(x.array.reshape(rows.of_one(shape)), rows, shape)
        return self._rearranged(x, lambda array: array.reshape(shape))

    def permute(self, x: Form, order: Sequence[int]) -> Form:
        if isinstance(x, ByRow):
            rows = replace(x.rows, axis=order.index(x.rows.axis))
            return ByRow(x.array.transpose(order), rows, tuple(x.shape[axis] for axis in order))
        return self._rearranged(x, lambda array: array.transpose(order))

    def expand(self, x: Form, shape: Shape) -> Form:
        if x.shape == shape:
            return x
        if isinstance(x, ByRow) and (rows := self.rows_for([x], shape)):
            return ByRow(np.broadcast_to(x.array, rows.of_one(shape)), rows, shape)
        return self._rearranged(x, lambda array: np.broadcast_to(array, shape))

    def narrow(self, x: Form, axis: int, span: range) -> Form:
        def cut(part: range) -> Callable[[Any], Any]:
            index = (*[slice(None)] * axis, slice(part.start, part.stop, part.step))
            return lambda array: array[index]

        shape = (*x.shape[:axis], len(span), *x.shape[axis + 1 :])
        if shape == x.shape or not span:
            return x if span else self.zeros(shape)
        if isinstance(x, ByRow):
            count, block = x.rows.count, x.rows.count * x.rows.inner
            if axis != x.rows.axis:
                return ByRow(cut(span)(x.array), x.rows, shape)
            if span.step == 1 and span.start % block == span.stop % block == 0:
                blocks = range(span.start // count, span.stop // count)
                return ByRow(cut(blocks)(x.array), x.rows, shape)
        return self._rearranged(x, cut(span))

    def _rearranged(self, x: Form, change: Callable[[Any], Any]) -> Form:
        whole = x if isinstance(x, Single) else self.stored(x)
        return replace(whole, array=change(whole.array))

    def join(self, parts: Sequence[Form], axis: int, shape: Shape, dtype: torch.dtype) -> Form:
        parts = [part for part in parts if math.prod(part.shape)]
        if len(parts) < 2:
            return parts[0] if parts else self.zeros(shape)
        rows = next((part.rows for part in parts if isinstance(part, ByRow)), None)
        if rows and all(part.shape[rows.axis] % (rows.count * rows.inner) == 0 for part in parts):
            arrays = [self.by_row(part, part.shape, rows) for part in parts]
            return ByRow(np.concatenate(arrays, axis), rows, shape)
        if math.prod(shape) <= FEW or all(isinstance(part, Single) for part in parts):
            return Single(np.concatenate([self.single(part) for part in parts], axis))
        # With the joined dimension first, each part is one block of memory.
        order = [axis, *(other for other in range(len(shape)) if other != axis)]
        joined, start = self.new(tuple(shape[other] for other in order), dtype), 0
        for part in parts:
            block = joined.array[start : (start := start + part.shape[axis])]
            self.store(self.permute(part, order) if axis else part, Stored(block, joined.buffer))
        return self.permute(joined, np.argsort(order).tolist())

    def each(self, rule: Callable[..., Any], operands: Sequence[Form], shape: Shape) -> Form:
        """Apply a rule from the operands' symbols to those of the result, element by element."""
        if math.prod(shape) == 0:
            return self.zeros(shape)
        if rows := self.rows_for(list(operands), shape):
            result = rule(*[self.by_row(x, shape, rows) for x in operands])
            return ByRow(np.broadcast_to(result, rows.of_one(shape)), rows, shape)
        if math.prod(shape) <= FEW:
            return Single(np.broadcast_to(rule(*map(self.single, operands)), shape))
        return Flat(np.asarray(rule(*[self.flat(x, shape) for x in operands])), shape)

    def along(self, rule: Callable[..., Any], operands: Sequence[Form], axis: int) -> list[Form]:
        """Apply a rule that works along one dimension, and keeps it. It gives a list of results."""
        rows = next((x.rows for x in operands if isinstance(x, ByRow)), None)
        shape = operands[0].shape
        if rows is None and math.prod(shape) <= FEW:
            return [Single(result) for result in rule(*map(self.single, operands))]
        if rows is None or rows.axis == axis:
            if len(shape) < 2:
                raise Unsupported("it compares the rows of a batch")
            other = 1 if axis == 0 else 0
            rows = Rows(shape[other], other)
        if any(x.shape[rows.axis] != shape[rows.axis] for x in operands):
            raise Unsupported("it indexes some of the rows")
        results = rule(*[self.by_row(x, x.shape, rows) for x in operands])
        return [
            ByRow(x, rows, (*x.shape[: rows.axis], shape[rows.axis], *x.shape[rows.axis + 1 :]))
            for x in results
        ]

    def reduce(self, operation: str, x: Form, axes: list[int]) -> Form:
        """Join the elements along `axes` with "add", "min" or "max", and keep the dimensions."""
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        size = math.prod(x.shape)
        if shape == x.shape:
            return x
        rows = self.rows_for([x], x.shape) if size else None
        if rows is None and size <= FEW:
            return Single(self.do.reduce(operation, self.single(x), axes).reshape(shape))
        if rows is None and math.prod(shape) == 1:
            return self._over_rows(operation, self.flat(x, x.shape), size, shape)
        if rows is None:
            longest = int(np.argmax(x.shape))
            rows = Rows(x.shape[longest], longest)
        within = self.do.reduce(operation, self.by_row(x, x.shape, rows), axes)
        if rows.axis in axes:
            return self._over_rows(operation, within, rows.count, shape)
        return ByRow(within.reshape(rows.of_one(shape)), rows, shape)

    def _over_rows(self, operation: str, symbols: Any, rows: int, shape: Shape) -> Form:
        result = self.new(shape, torch.float64)
        for place, value in enumerate(values_of(symbols)):
            self.do.fill(_OVER_ROWS[operation], (value,), (result.buffer, place, 0), rows)
        return result

    def product(self, left: Form, right: Form) -> Form:
        """Of two matrices."""
        (height, depth), width = left.shape, right.shape[1]
        if height * depth * width == 0:
            return self.zeros((height, width))
        self.multiplications += height * depth * width
        if isinstance(left, ByRow) and left.rows.axis == 1:
            return self._outer_product(left, right, replace(left.rows, axis=0))
        if isinstance(right, ByRow) and right.rows.axis == 0:
            return self._outer_product(left, right, right.rows)
        if isinstance(right, ByRow) and not isinstance(left, ByRow):
            swapped = self.product(self.permute(right, [1, 0]), self.permute(left, [1, 0]))
            self.multiplications -= height * depth * width
            return self.permute(swapped, [1, 0])
        rows = self.rows_for([left], left.shape)
        rows = rows if rows and rows.axis == 0 else Rows(height)
        details = width, *self._matrix(right)
        results = []
        for inputs in self.by_row(left, left.shape, rows):
            whole = self.do.write("product", tuple(values_of(inputs)), details, rows.count)
            results.append([self.do.write("column", (whole,), column) for column in range(width)])
        return ByRow(as_symbols(results), rows, (height, width))

    def _matrix(self, form: Form) -> tuple[int, int, int, int]:
        """A buffer of floats that holds it, where it starts there, and its two strides."""
        if isinstance(form, Stored) and self.do.type_of(form.buffer) == torch.float32:
            places = form.array
            start = int(places[0, 0])
            down, across = (int(x[:2][-1]) - start for x in (places[:, 0], places[0]))
            rows, columns = np.arange(len(places))[:, None], np.arange(places.shape[1])
            if (places == start + down * rows + across * columns).all():
                return form.buffer, start, down, across
        return self._matrix(self.store(form, self.new(form.shape)))

    def _outer_product(self, left: Form, right: Form, rows: Rows) -> Form:
        """Where the sum is over the batch. `rows` are those of `right`."""
        sides = [
            self.by_row(left, left.shape, replace(rows, axis=1)).T,
            self.by_row(right, right.shape, rows),
        ]
        height, width = left.shape[0], right.shape[1]
        # The kernel's vectors run along the second side, so a short one would waste most of each.
        swap = _padded(height) * width < height * _padded(width) * 0.75
        first, second = reversed(sides) if swap else sides
        result = self.new((first.shape[1], _padded(second.shape[1])))
        for part, pair in enumerate(zip(first, second, strict=True)):
            details = result.buffer, first.shape[1], result.shape[1], part
            self.do.fill(
                "outer_product", tuple(values_of(np.concatenate(pair))), details, rows.count
            )
        places = result.array[:, : second.shape[1]]
        return Stored(places.T if swap else places, result.buffer)


def _padded(size: int) -> int:
    return -(-size // _VECTOR) * _VECTOR
