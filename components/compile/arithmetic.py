"""torch's arithmetic in terms of the kernel's operations.

Each rule takes a `Builder` and then the arguments of the ATen operator, with symbols in place of
tensors. Where it costs nothing, a rule rounds as torch does, since stiff contacts magnify rounding.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch.backends.cpu import get_cpu_capability

from truestep.components.compile.symbols import Builder, Symbols, constant

Operand = Symbols | float
Rule = Callable[..., Any]


def _same_as(operation: str) -> Rule:
    return lambda do, *operands: do(operation, *operands)


def _add(operation: str, do: Builder, x: Operand, y: Operand, alpha: float = 1) -> Symbols:
    return do(operation, x, y if alpha == 1 else do("mul", y, alpha))


def _divide(do: Builder, x: Symbols, y: Operand, rounding_mode: str | None = None) -> Symbols:
    if rounding_mode == "floor":
        # Taking the remainder off first leaves a quotient that is whole, but for rounding.
        return do("round", do("div", do("sub", x, _remainder(do, x, y)), y))
    quotient = do("div", x, y)
    return do("trunc", quotient) if rounding_mode == "trunc" else quotient


def _remainder(do: Builder, x: Operand, y: Operand) -> Symbols:
    rest = do("fmod", x, y)
    other_sign = do("mul", do("ne", rest, 0), do("ne", do("lt", rest, 0), do("lt", y, 0)))
    return do("where", other_sign, do("add", rest, y), rest)


def _power(do: Builder, x: Operand, exponent: Operand) -> Symbols:
    if isinstance(exponent, np.ndarray) or exponent not in (0.5, 2):
        return do("pow", x, exponent)
    return do("sqrt", x) if exponent == 0.5 else do("mul", x, x)


def _log_add_exp(do: Builder, x: Symbols, y: Symbols) -> Symbols:
    """torch leaves the elements after its last whole pair of vectors to another implementation."""
    shape = np.broadcast_shapes(x.shape, y.shape)
    if shape[:1] != (do.worlds,):
        return do("logaddexp", x, y, do.worlds)
    size, pair = math.prod(shape), 32 if get_cpu_capability() == "AVX512" else 16
    in_vectors = np.arange(size).reshape(shape) < size - size % pair
    return do("logaddexp", x, y, constant(in_vectors.sum(0)))


def _clamp(do: Builder, x: Symbols, min: Operand | None = None, max: Operand | None = None) -> Any:
    if min is not None:
        x = do("max", x, min)
    return x if max is None else do("min", x, max)


def _nan_to_num(
    do: Builder, x: Symbols, nan: Any = None, posinf: Any = None, neginf: Any = None
) -> Symbols:
    largest = float(np.finfo(np.float32).max)
    result = do("where", do("ne", x, x), nan or 0, x)
    result = do("where", do("eq", x, math.inf), largest if posinf is None else posinf, result)
    return do("where", do("eq", x, -math.inf), -largest if neginf is None else neginf, result)


def _logical(operation: str) -> Rule:
    return lambda do, x, y: do(operation, do("ne", x, 0), do("ne", y, 0))


def _axes(x: Symbols, dim: Any) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return sorted(one % x.ndim for one in dims) if x.ndim else []


def _reduce(operation: str, do: Builder, x: Symbols, dim: Any = None, *_: Any, **__: Any) -> Any:
    return do.reduce(operation, x, _axes(x, dim))


def _truth(operation: str, do: Builder, x: Symbols, dim: Any = None, *_: Any, **__: Any) -> Any:
    return do.reduce(operation, do("ne", x, 0), _axes(x, dim))


def _mean(do: Builder, x: Symbols, dim: Any = None, *_: Any, **__: Any) -> Symbols:
    count = math.prod(x.shape[axis] for axis in _axes(x, dim))
    return do("div", _reduce("add", do, x, dim), count)


def _norm(do: Builder, x: Symbols, ord: float = 2, dim: Any = None, *_: Any, **__: Any) -> Any:
    axes = _axes(x, dim)
    if ord == 2 and len(axes) == 1 and axes != [0] and x.shape[axes[0]] > 0:
        first, *others = np.moveaxis(x, axes[0], 0)
        total = do("mul", first, first)
        for part in others:
            total = do("fma", part, part, total)
        return do("exact_sqrt", total)
    sizes = do("abs", x)
    if math.isinf(ord):
        return do.reduce("max" if ord > 0 else "min", sizes, axes)
    if ord == 0:
        return do.reduce("add", do("ne", x, 0), axes)
    return _power(do, do.reduce("add", _power(do, sizes, ord), axes), 1 / ord)


def _extreme(operation: str, do: Builder, x: Symbols, dim: Any = None, *_: Any) -> Any:
    """`min` and `max`: of everything, of two tensors, or with the positions along a dimension."""
    if dim is None:
        return _reduce(operation, do, x)
    if isinstance(dim, np.ndarray):
        return do(operation, x, dim)
    best, *others = np.moveaxis(x, dim, 0)
    position = np.broadcast_to(constant(0), np.shape(best))
    for index, part in enumerate(others, 1):
        new = do(operation, best, part)
        # The first of equals wins, and so does the first NaN.
        better = do("mul", do("ne", new, best), do("eq", best, best))
        best, position = new, do("where", better, index, position)
    return best, position


def _position(operation: str, do: Builder, x: Symbols, dim: Any = None, *_: Any) -> Any:
    return _extreme(operation, do, x.reshape(-1) if dim is None else x, dim or 0)[1]


def _sort(do: Builder, x: Symbols, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    """An insertion sort, whose comparisons do not depend on the values. NaN counts as largest."""
    values = list(np.moveaxis(x, dim, 0))
    positions = [np.broadcast_to(constant(i), np.shape(part)) for i, part in enumerate(values)]
    for end in range(1, len(values)):
        for i in range(end, 0, -1):
            low, high = (values[i], values[i - 1]) if descending else (values[i - 1], values[i])
            swap = do("mul", do("eq", do("le", low, high), 0), do("eq", high, high))
            for row in (values, positions):
                left, right = row[i - 1], row[i]
                row[i - 1], row[i] = do("where", swap, right, left), do("where", swap, left, right)
    return np.stack(values, dim), np.stack(positions, dim)


def _top(do: Builder, x: Symbols, k: int, dim: int = -1, largest: bool = True, *_: Any) -> Any:
    values, positions = (np.moveaxis(part, dim, -1) for part in _sort(do, x, dim, largest))
    # Which of equals torch picks, and in which order, is an accident of its algorithm.
    first = values[..., : k + 1]
    do.guard_if_used(positions[..., :k], do("ne", first[..., :-1], first[..., 1:]))
    return tuple(np.moveaxis(part[..., :k], -1, dim) for part in (values, positions))


def _running_sum(do: Builder, x: Symbols, dim: int, **_: Any) -> Symbols:
    parts = list(np.moveaxis(x, dim, 0))
    for index in range(1, len(parts)):
        parts[index] = do("add", parts[index - 1], parts[index])
    return np.stack(parts, dim)


def _softmax(do: Builder, x: Symbols, dim: int, *_: Any) -> Symbols:
    powers = do("exp", do("sub", x, np.expand_dims(_reduce("max", do, x, dim), dim)))
    return do("div", powers, np.expand_dims(_reduce("add", do, powers, dim), dim))


def _matrix_product(do: Builder, x: Symbols, y: Symbols) -> Any:
    return _reduce("add", do, do("mul", x[..., None], y[..., None, :, :]), -2)


def _affine(
    do: Builder, bias: Symbols, x: Symbols, y: Symbols, beta: float = 1, alpha: float = 1
) -> Symbols:
    return do("add", do("mul", bias, beta), do("mul", _matrix_product(do, x, y), alpha))


def _distances(do: Builder, x: Symbols, y: Symbols, p: float = 2, *_: Any) -> Any:
    return _norm(do, do("sub", x[..., None, :], y[..., None, :, :]), p, -1)


def _solve_triangular(
    do: Builder, a: Symbols, b: Symbols, upper: bool, left: bool = True, unitriangular: bool = False
) -> Symbols:
    if not left:
        a, b = a.swapaxes(-1, -2), b.swapaxes(-1, -2)
        return _solve_triangular(do, a, b, not upper, True, unitriangular).swapaxes(-1, -2)
    rows: dict[int, Symbols] = {}
    for i in sorted(range(a.shape[-1]), reverse=upper):
        rest = b[..., i, :]
        for j, row in rows.items():
            rest = do("sub", rest, do("mul", a[..., i, j, None], row))
        rows[i] = rest if unitriangular else do("div", rest, a[..., i, i, None])
    return np.stack(np.broadcast_arrays(*[rows[i] for i in sorted(rows)]), -2)


_KERNELS_OWN = (
    "mul neg abs sqrt lt le eq ne where floor ceil trunc round fmod exp log log1p "
    "sin cos tan asin acos atan atan2 tanh erf"
)

RULES: dict[str, Rule] = {name: _same_as(name) for name in _KERNELS_OWN.split()} | {
    "add": partial(_add, "add"),
    "sub": partial(_add, "sub"),
    "rsub": lambda do, x, y, alpha=1: _add("sub", do, y, x, alpha),
    "div": _divide,
    "floor_divide": lambda do, x, y: _divide(do, x, y, "floor"),
    "remainder": _remainder,
    "reciprocal": lambda do, x: do("div", 1, x),
    "rsqrt": lambda do, x: do("div", 1, do("exact_sqrt", x)),
    "pow": _power,
    "logaddexp": _log_add_exp,
    "hypot": lambda do, x, y: do("exact_sqrt", do("fma", y, y, do("mul", x, x))),
    "sign": lambda do, x: do("sub", do("lt", 0, x), do("lt", x, 0)),
    "relu": lambda do, x: do("max", x, 0),
    "sigmoid": lambda do, x: do("div", 1, do("add", 1, do("exp", do("neg", x)))),
    "deg2rad": lambda do, x: do("mul", x, math.pi / 180),
    "rad2deg": lambda do, x: do("mul", x, 180 / math.pi),
    "minimum": _same_as("min"),
    "maximum": _same_as("max"),
    "clamp": _clamp,
    "clamp_min": _same_as("max"),
    "clamp_max": _same_as("min"),
    "nan_to_num": _nan_to_num,
    "masked_fill": lambda do, x, mask, value: do("where", mask, value, x),
    "gt": lambda do, x, y: do("lt", y, x),
    "ge": lambda do, x, y: do("le", y, x),
    "isnan": lambda do, x: do("ne", x, x),
    "isinf": lambda do, x: do("eq", do("abs", x), math.inf),
    "logical_not": lambda do, x: do("eq", x, 0),
    "logical_and": _logical("mul"),
    "logical_or": _logical("max"),
    "logical_xor": _logical("ne"),
    "sum": partial(_reduce, "add"),
    "amin": partial(_reduce, "min"),
    "amax": partial(_reduce, "max"),
    "any": partial(_truth, "max"),
    "all": partial(_truth, "min"),
    "_is_any_true": partial(_truth, "max"),
    "_is_all_true": partial(_truth, "min"),
    "count_nonzero": partial(_truth, "add"),
    "mean": _mean,
    "linalg_vector_norm": _norm,
    "min": partial(_extreme, "min"),
    "max": partial(_extreme, "max"),
    "argmin": partial(_position, "min"),
    "argmax": partial(_position, "max"),
    "sort": _sort,
    "topk": _top,
    "cumsum": _running_sum,
    "_softmax": _softmax,
    "mm": _matrix_product,
    "bmm": _matrix_product,
    "addmm": _affine,
    "mv": lambda do, x, y: _matrix_product(do, x, y[:, None]),
    "dot": lambda do, x, y: _reduce("add", do, do("mul", x, y)),
    "_cdist_forward": _distances,
    "_euclidean_dist": _distances,
    "linalg_solve_triangular": _solve_triangular,
}

# The kernel has no bits, so these rules hold for booleans only.
BOOLEAN_RULES: dict[str, Rule] = {
    "bitwise_not": RULES["logical_not"],
    "bitwise_and": _same_as("mul"),
    "bitwise_or": _same_as("max"),
    "bitwise_xor": _same_as("ne"),
    "add": _logical("max"),
}
