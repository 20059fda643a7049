"""Measuring and clipping the gradients of some parameters, dense or sparse."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.components.errors import SetupError
from truestep.components.ranks import laid_out_like


def held_by(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def gradient_norm(parameters: Sequence[nn.Parameter]) -> float:
    gradients = _gradients(parameters)
    return math.hypot(*torch.stack(torch._foreach_norm(gradients)).tolist()) if gradients else 0.0


def clip(parameters: Sequence[nn.Parameter], norm: float, limit: float) -> None:
    """As `clip_grad_norm_` does, which would compute the norm again."""
    factor = limit / (norm + 1e-6)
    if factor < 1 and (gradients := _gradients(parameters)):
        torch._foreach_mul_(gradients, factor)


def _gradients(parameters: Sequence[nn.Parameter]) -> list[Tensor]:
    found = []
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is not None and gradient.is_sparse:
            parameter.grad = gradient.coalesce()
            gradient = parameter.grad.values()
        if gradient is not None:
            found.append(gradient)
    return found


def require_norm(value: float | None) -> None:
    if value is not None and not value > 0:
        raise SetupError(f"max_grad_norm must be positive or None, but got {value}")


def unflattened(flat: Tensor, parameters: Sequence[nn.Parameter]) -> dict[nn.Parameter, Tensor]:
    """Each parameter's gradient, from all of them in one flat tensor."""
    pieces = flat.split_with_sizes([parameter.numel() for parameter in parameters])
    return {p: laid_out_like(p, piece) for p, piece in zip(parameters, pieces, strict=True)}


def clear_gradients(parameters: Iterable[nn.Parameter]) -> None:
    for parameter in parameters:
        parameter.grad = None
