"""Passes in which several losses use one computation, such as an encoder's."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from truestep.components.optim.passes import Pass, evaluate, keep_priorities, total
from truestep.components.optim.term import Term


class Evaluated(NamedTuple):
    """What `evaluate` gives for a loss, and the batch into which the loss may have written."""

    losses: dict[str, Tensor]
    outputs: dict[str, Tensor]
    batch: TensorDictBase


def join_terms(terms: Mapping[str, Term]) -> list[dict[str, Term]]:
    """The terms in groups that have the same `shared`. One that has none is a group by itself."""
    groups: list[dict[str, Term]] = []
    for name, term in terms.items():
        for group in groups:
            if term.shared is not None and term.shared == next(iter(group.values())).shared:
                group[name] = term
                break
        else:
            groups.append({name: term})
    return groups


def join_passes(
    terms: Mapping[str, Term], passes: Mapping[str, list[Pass]]
) -> Iterator[dict[str, Pass]]:
    """Each pass by its loss's name, together with those that share with it and have its rows."""
    waiting = list(passes)
    while waiting:
        group, *_ = join_terms({name: terms[name] for name in waiting})
        first, *others = group
        names = [first, *(name for name in others if _alike(passes[name], passes[first]))]
        for parts in zip(*(passes[name] for name in names), strict=True):
            yield dict(zip(names, parts, strict=True))
        waiting = [name for name in waiting if name not in names]


def _alike(first: list[Pass], second: list[Pass]) -> bool:
    return len(first) == len(second) and all(map(_has_same_rows, first, second))


def _has_same_rows(first: Pass, second: Pass) -> bool:
    if first.minibatch is not second.minibatch:
        return False
    if isinstance(first.rows, Tensor) and isinstance(second.rows, Tensor):
        return torch.equal(first.rows, second.rows)
    return type(first.rows) is type(second.rows) and first.rows == second.rows


def evaluate_together(terms: Mapping[str, Term], batch: TensorDictBase) -> dict[str, Evaluated]:
    """Run one group of `join_terms` on a batch that it may write into."""
    *others, last = terms
    shared = terms[last].shared
    if others and shared is not None:
        with torch.enable_grad():
            batch = shared(batch)
    batches = {name: batch.copy() for name in others} | {last: batch}
    return {
        name: Evaluated(*evaluate(name, terms[name], own), own) for name, own in batches.items()
    }


def backward_together(
    terms: Mapping[str, Term], parts: Mapping[str, Pass], scales: Mapping[str, float]
) -> dict[str, dict[str, Tensor]]:
    """Add the scaled gradients of losses on the same rows, and give each one's outputs."""
    first = next(iter(parts.values()))
    results = evaluate_together({name: terms[name] for name in parts}, first.batch())
    roots, seeds = [], []
    for name, (losses, _, batch) in results.items():
        if losses and (loss := total(losses)).requires_grad:
            roots.append(loss)
            seeds.append(loss.new_full((), scales[name]))
        keep_priorities(terms[name], parts[name], batch)
    if roots:
        torch.autograd.backward(roots, seeds)
    return {name: result.outputs for name, result in results.items()}
