"""Joining two batches of nested tensors, row by row."""

import torch
from torch import Tensor

from truestep.components.envs.spaces import Tree


def choose_rows(rows: Tensor, chosen: Tree, other: Tree) -> Tree:
    """`chosen` where `rows`, which covers its first dimensions, is true, and elsewhere `other`."""
    if isinstance(chosen, dict):
        return {key: choose_rows(rows, part, other[key]) for key, part in chosen.items()}
    return torch.where(rows.view(*rows.shape, *[1] * (chosen.dim() - rows.dim())), chosen, other)
