"""ATen's operators in terms of `Operations`. Those that are missing here take torch's own
decomposition, if that leads to ones that are here.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.components.compile.arithmetic import BOOLEAN_RULES, RULES, Rule
from truestep.components.compile.symbols import Symbols
from truestep.components.compile.tiles.forms import FEW, Form, Shape
from truestep.components.compile.tiles.instructions import Instructions, Unsupported
from truestep.components.compile.tiles.operations import Operations
from truestep.components.compile.tiles.whole_numbers import NARROW

# A rule gets the operations, the results that torch has given, and then the arguments as forms.
Results = list[Tensor]


def _shape(results: Results) -> Shape:
    return tuple(results[0].shape)


def _axis(x: Form, dim: int) -> int:
    return dim % max(len(x.shape), 1)


def _reshape(ops: Operations, results: Results, x: Form, *details: Any, **_: Any) -> Form:
    if details and isinstance(details[0], torch.dtype):
        raise Unsupported("it views a tensor as another type")
    return x if x.shape == _shape(results) else ops.reshape(x, _shape(results))


def _transpose(ops: Operations, _: Results, x: Form, first: int = 0, second: int = -1) -> Form:
    order = list(range(len(x.shape)))
    if len(order) > 1:
        order[first], order[second] = order[second], order[first]
    return ops.permute(x, order)


def _slice(
    ops: Operations,
    _: Results,
    x: Form,
    dim: int = 0,
    start: Any = 0,
    end: Any = None,
    step: int = 1,
) -> Form:
    return ops.narrow(x, _axis(x, dim), range(x.shape[dim])[start:end:step])


def _select(ops: Operations, results: Results, x: Form, dim: int, index: int) -> Form:
    index %= x.shape[dim]
    return ops.reshape(ops.narrow(x, _axis(x, dim), range(index, index + 1)), _shape(results))


def _split(ops: Operations, results: Results, x: Form, _: Any, dim: int = 0) -> list[Form]:
    ends = np.cumsum([0, *(part.shape[dim] for part in results)]).tolist()
    return [ops.narrow(x, _axis(x, dim), range(*span)) for span in pairwise(ends)]


def _cat(ops: Operations, results: Results, parts: list[Form], dim: int = 0) -> Form:
    return ops.join(parts, dim % results[0].dim(), _shape(results), results[0].dtype)


def _reduce(
    operation: str, ops: Operations, results: Results, x: Form, dim: Any = None, *_: Any, **__: Any
) -> Form:
    dims = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    axes = sorted(_axis(x, one) for one in dims) if x.shape else []
    return ops.reshape(ops.reduce(operation, x, axes), _shape(results))


def _position(
    name: str, ops: Operations, results: Results, x: Form, dim: Any = None, *_: Any
) -> list[Form]:
    """The extreme along a dimension, and where it is."""
    if dim is None:
        x, dim = ops.reshape(x, (math.prod(x.shape),)), 0
    axis = _axis(x, dim)

    def rule(symbols: Symbols) -> list[Symbols]:
        return [np.expand_dims(part, axis) for part in RULES[name](ops.do, symbols, axis)]

    found = [ops.reshape(part, _shape(results)) for part in ops.along(rule, [x], axis)]
    return found[-len(results) :]


def _extreme(name: str, ops: Operations, results: Results, x: Form, *rest: Any, **_: Any) -> Any:
    if not rest:
        return _reduce(name, ops, results, x)
    if isinstance(rest[0], int):
        return _position(name, ops, results, x, rest[0])
    return ops.each(partial(ops.do, name), [x, rest[0]], _shape(results))


def _running(name: str, ops: Operations, results: Results, x: Form, dim: int, **_: Any) -> Any:
    axis = _axis(x, dim)
    return ops.along(lambda symbols: [RULES[name](ops.do, symbols, axis)], [x], axis)


def _cummax(ops: Operations, results: Results, x: Form, dim: int) -> list[Form]:
    if x.shape[dim] != 1:
        raise Unsupported("it calls cummax")
    return [x, ops.zeros(x.shape)]


def _gather(ops: Operations, _: Results, x: Form, dim: int, index: Form, **__: Any) -> list[Form]:
    axis, do = _axis(x, dim), ops.do
    _require_same_but(axis, x, index)

    def rule(table: Symbols, positions: Symbols) -> list[Symbols]:
        chosen = do.number(math.nan)  # Where torch would raise, nothing is learnt.
        for position in range(table.shape[axis]):
            chosen = do(
                "where", do("eq", positions, position), table.take([position], axis), chosen
            )
        return [chosen]

    return ops.along(rule, [x, index], axis)


def _scatter(
    adds: bool, ops: Operations, _: Results, x: Form, dim: int, index: Form, source: Any
) -> list[Form]:
    axis, do = _axis(x, dim), ops.do
    if not isinstance(source, Form):
        source = ops.expand(ops.constant(torch.tensor(source)), index.shape)
    _require_same_but(axis, x, index, source)

    def rule(result: Symbols, positions: Symbols, values: Symbols) -> list[Symbols]:
        places = np.array([do.number(place) for place in range(result.shape[axis])])
        places = places.reshape(-1, *[1] * (result.ndim - axis - 1))
        for column in range(positions.shape[axis]):
            value = values.take([column], axis)
            is_here = do("eq", positions.take([column], axis), places)
            result = do("where", is_here, do("add", result, value) if adds else value, result)
        return [result]

    return ops.along(rule, [x, index, source], axis)


def _require_same_but(axis: int, *forms: Form) -> None:
    if len({(*x.shape[:axis], *x.shape[axis + 1 :]) for x in forms}) > 1:
        raise Unsupported("it indexes a part of a tensor")


_SAME_ELEMENTS = "view _unsafe_view squeeze unsqueeze alias detach clone lift_fresh_copy lift_fresh"
_RULES: dict[str, Rule] = dict.fromkeys(_SAME_ELEMENTS.split(), _reshape) | {
    "t": _transpose,
    "transpose": _transpose,
    "permute": lambda ops, _, x, dims: ops.permute(x, [_axis(x, dim) for dim in dims]),
    "expand": lambda ops, results, x, *_, **__: ops.expand(x, _shape(results)),
    "slice": _slice,
    "select": _select,
    "split": _split,
    "unsafe_split": _split,
    "split_with_sizes": _split,
    "cat": _cat,
    "sum": partial(_reduce, "add"),
    "amin": partial(_reduce, "min"),
    "amax": partial(_reduce, "max"),
    "min": partial(_extreme, "min"),
    "max": partial(_extreme, "max"),
    "argmin": partial(_position, "min"),
    "argmax": partial(_position, "max"),
    "cumsum": partial(_running, "cumsum"),
    "cummax": _cummax,
    "gather": _gather,
    "scatter": partial(_scatter, False),
    "scatter_add": partial(_scatter, True),
    "mm": lambda ops, _, left, right: ops.product(left, right),
}


def rule_for(name: str) -> Rule | None:
    return _RULES.get(name)


def _power(do: Instructions, x: Any, exponent: Any) -> Any:
    if not isinstance(exponent, np.ndarray) and exponent in (1, 3):
        return x if exponent == 1 else do("mul", do("mul", x, x), x)
    return RULES["pow"](do, x, exponent)


def _converted(source: torch.dtype, target: torch.dtype, do: Instructions, x: Any, **_: Any) -> Any:
    if target == torch.bool and source != torch.bool:
        return do("ne", x, 0)
    return do("trunc", x) if source.is_floating_point and not target.is_floating_point else x


_ARITHMETIC = (
    "add sub rsub mul div neg abs sqrt rsqrt reciprocal lt le gt ge eq ne where floor ceil trunc "
    "round fmod remainder exp log log1p sin cos tan asin acos atan atan2 tanh erf sign relu "
    "sigmoid minimum maximum clamp clamp_min clamp_max nan_to_num masked_fill isnan isinf "
    "logical_not logical_and logical_or logical_xor"
)
_ELEMENTWISE: dict[str, Rule] = {name: RULES[name] for name in _ARITHMETIC.split()} | {
    "pow": _power,
    "sgn": RULES["sign"],
    "expm1": lambda do, x: do("expm1", x),
    "tanh_backward": lambda do, gradient, y: do("tanh_backward", gradient, y),
}
# A register holds whole numbers only up to 2**24, which these could leave.
_NOT_FOR_WHOLE_NUMBERS = ("pow", "fmod", "remainder")


def elementwise_rule(
    name: str, args: Any, source: torch.dtype, target: torch.dtype = torch.float32
) -> Rule | None:
    if name == "_to_copy":
        if target in NARROW and source not in (target, torch.bool):
            return None  # It may wrap around.
        return partial(_converted, source, target)
    if name in BOOLEAN_RULES and source == torch.bool and (name != "add" or target == torch.bool):
        return BOOLEAN_RULES[name]
    is_whole = not target.is_floating_point and target != torch.bool
    if is_whole and (name in _NOT_FOR_WHOLE_NUMBERS or target in NARROW):
        return None
    return _ELEMENTWISE.get(name)


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    total = x.sum(dim, keepdim, dtype=dtype)
    return total / (x.numel() // max(total.numel(), 1))


def _variance(
    x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Tensor:
    total = (x - x.mean(dim, keepdim=True)).square().sum(dim, keepdim)
    return total / (x.numel() // max(total.numel(), 1) - (1 if correction is None else correction))


def _truth(extreme: Callable[..., Tensor], x: Tensor, dim: Any = (), keepdim: bool = False) -> Any:
    return extreme(x.bool(), dim, keepdim) if x.numel() else NotImplemented


def _batched_product(left: Tensor, right: Tensor) -> Tensor:
    """A batch of matrices is either a few networks, or a small product for each row."""
    if len(left) <= 16 and left.shape[1] > 1:
        return torch.stack([a @ b for a, b in zip(left, right, strict=True)])
    return (left[..., None] * right[:, None]).sum(2)


def _affine(
    product: Callable[..., Tensor],
    bias: Tensor,
    *factors: Tensor,
    beta: float = 1,
    alpha: float = 1,
) -> Tensor:
    return product(*factors) * alpha + bias * beta


def _padded_with_zeros(gradient: Tensor, sizes: Any, dim: int, *span: Any) -> Any:
    kept = range(sizes[dim])[slice(*span)]
    if kept.step != 1 or not kept:
        return NotImplemented
    shapes = [[*sizes], [*sizes]]
    shapes[0][dim], shapes[1][dim] = kept.start, sizes[dim] - kept.stop
    return torch.cat([gradient.new_zeros(shapes[0]), gradient, gradient.new_zeros(shapes[1])], dim)


def _select_backward(gradient: Tensor, sizes: Any, dim: int, index: int) -> Any:
    index %= sizes[dim]
    return _padded_with_zeros(gradient.unsqueeze(dim), sizes, dim, index, index + 1)


def _repeat(x: Tensor, repeats: list[int]) -> Tensor:
    x = x.reshape(*[1] * (len(repeats) - x.dim()), *x.shape)
    for dim, count in enumerate(repeats):
        x = torch.cat([x] * count, dim)
    return x


def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    moved = x.movedim(dim, -1)
    return moved.gather(-1, index.expand(*moved.shape[:-1], -1)).movedim(-1, dim)


def _flip(x: Tensor, dims: list[int]) -> Any:
    for dim in dims:
        if x.shape[dim] > FEW:
            return NotImplemented
        x = torch.cat(x.split(1, dim)[::-1], dim)
    return x


def _index(x: Tensor, indices: list[Tensor | None]) -> Any:
    *slices, index = indices
    if any(one is not None for one in slices) or index is None or index.dim() != 1:
        return NotImplemented
    if index.dtype == torch.bool or not slices:
        return NotImplemented
    return _index_select(x, len(slices), index.where(index >= 0, index + x.shape[len(slices)]))


def _norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
    return (x * x).sum(dim, keepdim).sqrt() if ord == 2 else NotImplemented


def _layer_norm(x: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    dims = list(range(-len(shape), 0))
    mean = x.mean(dims, keepdim=True)
    scale = ((x - mean).square().mean(dims, keepdim=True) + eps).rsqrt()
    y = (x - mean) * scale
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, mean, scale


# These are written in torch, and followed like the graph itself.
COMPOSITES: dict[str, Callable[..., Any]] = {
    "mean": _mean,
    "var": _variance,
    "std": lambda *args, **options: _variance(*args, **options).sqrt(),
    "all": partial(_truth, torch.amin),
    "any": partial(_truth, torch.amax),
    "stack": lambda parts, dim=0: torch.cat([part.unsqueeze(dim) for part in parts], dim),
    "unbind": lambda x, dim=0: [x.select(dim, index) for index in range(x.shape[dim])],
    "addmm": partial(_affine, torch.mm),
    "baddbmm": partial(_affine, torch.bmm),
    "bmm": _batched_product,
    "slice_backward": _padded_with_zeros,
    "select_backward": _select_backward,
    "repeat": _repeat,
    "index_select": _index_select,
    "index": _index,
    "flip": _flip,
    "linalg_vector_norm": _norm,
    "native_layer_norm": _layer_norm,
}
