"""Indexing by positions that are only known when the program runs.

A register cannot be chosen at run time, so each rule compares the position with every candidate.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from truestep.components.compile.arithmetic import Operand, Rule
from truestep.components.compile.symbols import WORLD_BITS, Builder, Symbols, constant
from truestep.components.state.places import Untraceable


def _matches(do: Builder, position: Symbols, size: int) -> Symbols:
    """For each of `size` candidates, in a new last dimension, whether it is at `position`."""
    position = do("where", do("lt", position, 0), do("add", position, size), position)
    do.guard(do("mul", do("le", 0, position), do("lt", position, size)))
    return do("eq", position[..., None], constant(np.arange(size)))


def _choose(do: Builder, table: Symbols, position: Symbols) -> Symbols:
    """One element along the dimension of `table` that follows those of `position`."""
    candidates = np.moveaxis(table, position.ndim, 0)
    matches = _matches(do, position, len(candidates))
    trailing = (None,) * (table.ndim - position.ndim - 1)
    chosen = candidates[0]
    for index in range(1, len(candidates)):
        chosen = do("where", matches[(..., index, *trailing)], candidates[index], chosen)
    return np.asarray(chosen)


def _split(indices: Sequence[Symbols | None]) -> tuple[tuple[Any, ...], list[Symbols]]:
    """The leading indices that are constant, as numbers, and the others."""
    if any(index is None for index in indices):
        raise Untraceable(
            "mixes computed positions with a slice",
            "Use torch.gather, or put torch.arange(batch_dim) in place of the slice",
        )
    arrays = list(np.broadcast_arrays(*indices))  # type: ignore[arg-type]
    known = []
    while arrays and (arrays[0] < 0).all():
        bits = (-1 - (arrays.pop(0) >> WORLD_BITS)).astype(np.uint32)
        known.append(bits.view(np.float32).astype(np.int64))
    return tuple(known), arrays


def _index(do: Builder, x: Symbols, indices: Sequence[Symbols | None]) -> Symbols:
    if indices[0] is None:  # As in x[:, positions].
        result = _index(do, np.moveaxis(x, 0, -1), indices[1:])
        return np.moveaxis(result, -1, 0)
    known, positions = _split(indices)
    table = x[known] if known else np.broadcast_to(x, (*positions[0].shape, *x.shape))
    for position in positions:
        table = _choose(do, table, position)
    return table


def _index_put(
    do: Builder, x: Symbols, indices: Sequence[Symbols | None], values: Symbols, add: bool = False
) -> Symbols:
    known, positions = _split(indices)
    rows = np.ravel_multi_index(known, x.shape[: len(known)], mode="wrap") if known else None
    if rows is None or len(np.unique(rows)) < np.size(rows):
        raise Untraceable(
            "writes to computed positions that may coincide",
            "Begin the index with torch.arange(batch_dim), or use torch.where",
        )
    table, batch = x[known], np.shape(rows)
    hit = np.broadcast_to(constant(1), batch)
    for depth, position in enumerate(positions):
        matches = _matches(do, position, table.shape[len(batch) + depth])
        hit = do("mul", matches.reshape(*batch, *[1] * depth, -1), hit[..., None])
    trailing = table.shape[hit.ndim :]
    values = np.broadcast_to(values, (*batch, *trailing))
    values = values.reshape((*batch, *[1] * len(positions), *trailing))
    hit = hit.reshape((*hit.shape, *[1] * len(trailing)))
    result = x.copy()
    result[known] = do("where", hit, do("add", table, values) if add else values, table)
    return result


def _gather(do: Builder, x: Symbols, dim: int, index: Symbols, **_: Any) -> Symbols:
    x, index = np.moveaxis(x, dim, -1), np.moveaxis(index, dim, -1)
    x = x[tuple(slice(size) for size in index.shape[:-1])]
    return np.moveaxis(_choose(do, x[..., None, :], index), -1, dim)


def _scatter(do: Builder, x: Symbols, dim: int, index: Symbols, source: Operand) -> Symbols:
    if isinstance(source, np.ndarray):
        source = source[tuple(slice(size) for size in index.shape)]
    sources = np.broadcast_to(do("mul", source, 1), index.shape)
    result = np.moveaxis(x, dim, -1).copy()
    index, sources = np.moveaxis(index, dim, -1), np.moveaxis(sources, dim, -1)
    part = result[tuple(slice(size) for size in index.shape[:-1])]
    for column in range(index.shape[-1]):
        matches = _matches(do, index[..., column], result.shape[-1])
        part[...] = do("where", matches, sources[..., column, None], part)
    return np.moveaxis(result, -1, dim)


INDEXING_RULES: dict[str, Rule] = {
    "index": _index,
    "index_put": _index_put,
    "gather": _gather,
    "scatter": _scatter,
}
