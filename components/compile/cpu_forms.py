"""Other ways to write some operations, for which Inductor makes faster code on a CPU.

They give the same results to rounding. Each returns NotImplemented where it would not pay.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_MANY_ELEMENTS = 2**15
_FEW_COLUMNS = 4

# tanh(x) / x as a ratio of polynomials in x^2, highest power first. This fit is within 3e-8 of it
# up to x = 9, where a float32 rounds tanh to 1.
_NUMERATOR = (1.34196389e-08, 2.06611318e-05, 0.00349898817, 0.133839736, 1.0)
_DENOMINATOR = (7.80465486e-07, 0.000329102542, 0.0258901763, 0.467172951, 1.0)


def _tanh(x: Tensor) -> Any:
    """Inductor's own calls a library for every eight numbers."""
    if not _is_plain(x) or x.numel() < _MANY_ELEMENTS:
        return NotImplemented
    square = (x * x).clamp_max(81)
    return (x * _polynomial(_NUMERATOR, square) / _polynomial(_DENOMINATOR, square)).clamp(-1, 1)


def _polynomial(coefficients: tuple[float, ...], x: Tensor) -> Tensor:
    value = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        value = value * x + coefficient
    return value


def _mm(left: Tensor, right: Tensor) -> Any:
    """BLAS is slow on a thin product, such as a head's, and a loop fuses with its neighbours."""
    is_long = len(left) * max(right.shape) >= _MANY_ELEMENTS
    if not _is_plain(left) or not is_long or min(right.shape) > _FEW_COLUMNS:
        return NotImplemented
    return (left[:, None, :] * right.T).sum(-1)


def _addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
    product = NotImplemented if factors else _mm(left, right)
    return product if product is NotImplemented else product + bias


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32


CPU_FORMS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.tanh.default: _tanh,
    torch.ops.aten.mm.default: _mm,
    torch.ops.aten.addmm.default: _addmm,
}
