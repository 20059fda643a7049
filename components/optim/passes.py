"""Cutting a window into passes, and running the losses on one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from truestep.components import torchrl_internals
from truestep.components.errors import SetupError
from truestep.components.optim.loss_rules import call_loss
from truestep.components.optim.term import Term, count_of, valid_mask


@dataclass
class Pass:
    """Some rows of one minibatch, and what a loss's mean over them divides by."""

    minibatch: TensorDictBase
    rows: slice | Tensor
    count: float

    def batch(self) -> TensorDictBase:
        """A TensorDict of its own, so that what one loss writes never reaches another."""
        return self.minibatch.copy() if self.is_whole else self.minibatch[self.rows]

    @property
    def is_whole(self) -> bool:
        return isinstance(self.rows, slice) and self.rows == slice(0, len(self.minibatch))


def own_copy(minibatch: TensorDictBase) -> TensorDictBase:
    """A copy that shares no memory."""
    if type(minibatch) is not TensorDict:
        return minibatch.clone()
    return torchrl_internals.clone_tensors(minibatch)


def plan_passes(
    term: Term, minibatch: TensorDictBase, share: range, micro_batch_size: int | None
) -> Iterator[Pass]:
    """The passes that cover the rows `share` of a minibatch. Those that count zero are left out."""
    size = micro_batch_size or max(len(share), 1)
    mask = valid_mask(term.loss, minibatch) if share and term.count is None else None
    for start in range(share.start, share.stop, size):
        span = slice(start, min(start + size, share.stop))
        part = Pass(minibatch, span, 0.0)
        if mask is not None:
            # Multiplying by a mask does not stop a NaN, so rows without a valid element stay out.
            kept = mask[span].reshape(span.stop - start, -1).any(1)
            if not kept.all():
                part.rows = kept.nonzero()[:, 0] + start
        part.count = count_of(term, minibatch if part.is_whole else part.batch())
        if part.count > 0:
            yield part


def evaluate(
    name: str, term: Term, batch: TensorDictBase
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The entries to optimise, and all the entries detached."""
    with torch.set_grad_enabled(not term.metrics_only):
        result = call_loss(term, batch)
        if not hasattr(result, "items"):
            raise SetupError(
                f"loss {name!r} must return a TensorDict such as TensorDict(loss=value), "
                f"but returned a {type(result).__name__}"
            )
        # A module may write its result into its input, whose other entries are no metrics.
        keys = getattr(term.loss, "out_keys", None) if result is batch else None
        outputs = {
            key: value
            for key, value in result.items()
            if isinstance(value, Tensor) and (keys is None or key in keys)
        }
        detached = {key: value.detach() for key, value in outputs.items()}
        if term.metrics_only:
            return {}, detached
        losses = {key: value for key, value in outputs.items() if key.startswith("loss")}
        if not losses:
            raise SetupError(
                f"loss {name!r} would train nothing: none of its entries {list(outputs)} starts "
                "with 'loss'"
            )
        for key, value in losses.items():
            if value.numel() != 1:
                raise SetupError(
                    f"the entry {key!r} of loss {name!r} must be a mean, but has shape "
                    f"{tuple(value.shape)}"
                )
        return losses, detached


def total(losses: Mapping[str, Tensor]) -> Tensor:
    first, *rest = (value.reshape(()) if value.dim() else value for value in losses.values())
    return sum(rest, first)


def priority_key(term: Term) -> Any:
    return getattr(getattr(term.loss, "tensor_keys", None), "priority", None)


def keep_priorities(term: Term, part: Pass, batch: TensorDictBase) -> None:
    """Copy the TD errors that a loss wrote on its micro-batch to their rows of the minibatch."""
    key = priority_key(term)
    errors = None if key is None else batch.get(key, None)
    if errors is not None:
        if part.minibatch.get(key, None) is None:
            part.minibatch.set(key, errors.new_zeros(len(part.minibatch), *errors.shape[1:]))
        part.minibatch.get(key)[part.rows] = errors.detach()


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
