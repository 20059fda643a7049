"""Passes in which several losses use one computation, such as an encoder's."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from truestep.components.optim.passes import Pass, evaluate, keep_priorities, total
from truestep.components.optim.term import Term


def join_passes(
    terms: Mapping[str, Term], passes: Mapping[str, list[Pass]]
) -> Iterator[dict[str, Pass]]:
    """Each pass by its loss's name, together with those that share with it and have its rows."""
    waiting = list(passes)
    while waiting:
        first, *others = waiting
        shared, plan = terms[first].shared, passes[first]
        names = [first]
        if shared is not None:
            names += [n for n in others if terms[n].shared == shared and _alike(passes[n], plan)]
        for parts in zip(*(passes[name] for name in names), strict=True):
            yield dict(zip(names, parts, strict=True))
        waiting = [name for name in others if name not in names]


def _alike(first: list[Pass], second: list[Pass]) -> bool:
    return len(first) == len(second) and all(map(_has_same_rows, first, second))


def _has_same_rows(first: Pass, second: Pass) -> bool:
    if first.minibatch is not second.minibatch:
        return False
    if isinstance(first.rows, Tensor) and isinstance(second.rows, Tensor):
        return torch.equal(first.rows, second.rows)
    return type(first.rows) is type(second.rows) and first.rows == second.rows


def backward_together(
    terms: Mapping[str, Term], parts: Mapping[str, Pass], scales: Mapping[str, float]
) -> dict[str, dict[str, Tensor]]:
    """Add the scaled gradients of losses on the same rows, and give each one's outputs."""
    first, *_, last = parts
    shared = terms[first].shared
    assert shared is not None
    with torch.enable_grad():
        common = shared(parts[first].batch())
    roots, seeds, outputs = [], [], {}
    for name, part in parts.items():
        batch = common if name == last else common.copy()
        losses, outputs[name] = evaluate(name, terms[name], batch)
        if losses and (loss := total(losses)).requires_grad:
            roots.append(loss)
            seeds.append(loss.new_full((), scales[name]))
        keep_priorities(terms[name], part, batch)
    if roots:
        torch.autograd.backward(roots, seeds)
    return outputs
