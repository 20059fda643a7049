"""`x[mask]` without a shape that depends on the mask.

Scenarios write `reward[hit] += penalty[hit]`. While they are traced, `penalty[hit]` keeps all its
rows and remembers the mask, and the assignment becomes a `torch.where`.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.components.compile.vmas.memory import Memory
from truestep.components.state.places import Untraceable

_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_OTHER_OPERATORS = ("neg", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne")
# Each element of their result depends only on the same element of each argument.
_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "pow", "neg", "abs", "sqrt", "square", "exp", "log", "sign"),
    *("sin", "cos", "tanh", "atan2", "clamp", "minimum", "maximum", "where", "clone", "detach"),
    *("float", "int", "long", "bool", "zeros_like", "ones_like", "full_like"),
}


def _varying_shape(use: str) -> Untraceable:
    return Untraceable(
        f"applies {use} to x[mask], whose shape changes from step to step",
        "Compute on all of x, and choose with torch.where(mask, ...)",
    )


class Selection:
    """Stands in for `x[mask]`.

    Attributes:
        rows: All of `x`. Its first dimensions are those of the mask.
    """

    def __init__(self, memory: Memory, mask: Tensor, rows: Tensor) -> None:
        self.memory, self.mask, self.rows = memory, mask, rows

    def aligned(self, value: Any) -> Any:
        """`value` in a form that broadcasts against `rows` as it would against `x[mask]`."""
        if isinstance(value, Selection):
            symbols = self.memory.symbols
            same_mask = np.array_equal(symbols(self.mask), symbols(value.mask))
            if not same_mask or value.rows.dim() != self.rows.dim():
                raise _varying_shape("another mask")
            return value.rows
        row_dims = self.rows.dim() - self.mask.dim()
        for_all_rows = not isinstance(value, Tensor) or value.dim() <= row_dims
        if not for_all_rows and (value.dim() > row_dims + 1 or len(value) != 1):
            raise _varying_shape("a tensor with a row for each chosen element")
        return value

    def apply(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> "Selection":
        keywords = {key: self.aligned(value) for key, value in kwargs.items()}
        return Selection(self.memory, self.mask, function(*map(self.aligned, args), **keywords))

    def _within_rows(self, key: Any) -> tuple[Any, ...]:
        key = key if isinstance(key, tuple) else (key,)
        if not _is_basic(key) or key[0] != slice(None):
            raise _varying_shape("an index")
        return (*[slice(None)] * self.mask.dim(), *key[1:])

    def __getitem__(self, key: Any) -> "Selection":
        return Selection(self.memory, self.mask, self.rows[self._within_rows(key)])

    def __setitem__(self, key: Any, value: Any) -> None:
        self.rows[self._within_rows(key)] = self[key].aligned(value)

    def __len__(self) -> int:
        raise _varying_shape("len")

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "device"):
            return getattr(self.rows, name)
        if name in _ELEMENTWISE:
            return lambda *args, **kwargs: self.apply(getattr(Tensor, name), self, *args, **kwargs)
        if name.startswith("__"):
            raise AttributeError(name)
        raise _varying_shape(name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        selections = [x for x in (*args, *kwargs.values()) if isinstance(x, Selection)]
        if func.__name__ not in _ELEMENTWISE or not selections:
            raise _varying_shape(func.__name__)
        return selections[0].apply(func, *args, **kwargs)


def _add_operators() -> None:
    def method(name: str, reflected: bool = False) -> Callable[..., Selection]:
        function = getattr(operator, f"__{name}__")
        if reflected:
            return lambda self, other: self.apply(function, other, self)
        return lambda self, *others: self.apply(function, self, *others)

    for name in _BINARY:
        setattr(Selection, f"__r{name}__", method(name, reflected=True))
        setattr(Selection, f"__i{name}__", method(f"i{name}"))
    for name in (*_BINARY, *_OTHER_OPERATORS):
        setattr(Selection, f"__{name}__", method(name))


_add_operators()


def _is_basic(key: tuple[Any, ...]) -> bool:
    return all(part is None or part is ... or type(part) in (int, slice) for part in key)


def find_mask(memory: Memory, x: Tensor, key: Any) -> tuple[Tensor, Tensor] | None:
    """If `x[key]` is `view[mask]` for a mask that is computed, that view and that mask."""
    mask, *rest = key if isinstance(key, tuple) and key else (key,)
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or memory.is_constant(mask):
        return None
    if not _is_basic(tuple(rest)) or mask.dim() == 0 or x.shape[: mask.dim()] != mask.shape:
        return None
    return x[(*[slice(None)] * mask.dim(), *rest)], mask


def read_masked(memory: Memory, view: Tensor, mask: Tensor) -> Selection:
    return Selection(memory, mask.clone(), view.clone())


def write_masked(memory: Memory, view: Tensor, mask: Tensor, value: Any) -> None:
    value = Selection(memory, mask, view).aligned(value)
    spread = mask.reshape(*mask.shape, *[1] * (view.dim() - mask.dim()))
    view.copy_(torch.where(spread, torch.as_tensor(value, dtype=view.dtype), view))
