"""Modules whose tensors follow `.to()` without being buffers."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn


class Constants(nn.Module):
    """Tensors that are plain attributes move with the module.

    As buffers, TorchRL's losses would copy them into target networks and never refresh them there,
    swap them in and out on every pass, and save an environment's bounds among the weights.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        own = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        vars(self).update({name: fn(value) for name, value in own.items()})
        nn.Module._apply(self, fn, recurse)
        return self


def whole_numbers(values: Sequence[int]) -> Tensor:
    """As int16 if they fit, from which compiled code knows that they are small."""
    are_small = all(abs(value) < 2**15 for value in values)
    return torch.tensor(values, dtype=torch.int16 if are_small else torch.int64)
