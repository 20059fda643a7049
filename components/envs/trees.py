"""Nested dicts of tensors or of NumPy arrays, which are faster to handle than TensorDicts."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from truestep.components.envs.spaces import Tree


def leaves(tree: Mapping[str, Any]) -> list[Any]:
    found = []
    for value in tree.values():
        if isinstance(value, dict):
            found += leaves(value)
        else:
            found.append(value)
    return found


def mapped(function: Callable[[Any], Any], tree: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: mapped(function, value) if isinstance(value, dict) else function(value)
        for key, value in tree.items()
    }


def filled(form: Mapping[str, Any], values: Iterator[Any]) -> dict[str, Any]:
    """A tree with the keys of `form`, whose leaves are the next `values`."""
    return mapped(lambda _: next(values), form)


def merge(first: dict[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """Join two sets of entries, which may share the key of an agent group."""
    if not second:
        return first
    return first | {k: first[k] | v if k in first else v for k, v in second.items()}


def like(form: Tree, tree: Tree) -> Tree:
    """The entries of `tree` that `form` has too."""
    if isinstance(form, dict):
        return {key: like(value, tree[key]) for key, value in form.items()}
    return tree


def choose_rows(rows: Tensor, chosen: Any, other: Any) -> Any:
    """`chosen` where `rows`, which covers its first dimensions, is true, and elsewhere `other`."""
    if isinstance(chosen, dict):
        return {key: choose_rows(rows, part, other[key]) for key, part in chosen.items()}
    return torch.where(rows.view(*rows.shape, *[1] * (chosen.dim() - rows.dim())), chosen, other)


def flatten_last(values: Tensor, dims: int) -> Tensor:
    """Merge the last `dims` dimensions into one, which for zero dimensions has size 1."""
    if dims == 1:
        return values
    return values.unsqueeze(-1) if dims == 0 else values.flatten(-dims)
