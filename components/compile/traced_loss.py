"""A loss's forward and backward pass as a graph that is known to do what the loss does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, fx, nn

from truestep.components.compile.capture import NotCapturable, capture
from truestep.components.compile.purity import (
    CHANGES_A_LOOSE_TENSOR,
    memory_of_buffers,
    require_pure,
)
from truestep.components.compile.staleness import ModuleWatch, has_gradient_hooks
from truestep.components.envs.vmas.state import storage_of
from truestep.components.notices import notice
from truestep.components.optim.loss_rules import runs_python
from truestep.components.optim.metrics import NOT_COMBINABLE
from truestep.components.optim.passes import evaluate_together, priority_key, total
from truestep.components.optim.term import Term, without_effects


@dataclass
class TracedLoss:
    """One loss, or several that share work.

    Attributes:
        graph: Takes a batch's entries, each loss's weight, and `state`. Returns the gradients of
            `reached` in one flat tensor, the outputs, the TD errors, and whether every branch
            would be taken as it was.
        state: The parameters and buffers that the loss reads.
        output_keys: For each output, its loss's name and its key.
        priority_writers: The names of the losses that give TD errors.
        changes_buffers: Whether running it changes a buffer, as BatchNorm does.
        branches: Which way each of its branches on a tensor went.
        watch: Tells when the graph is out of date.
    """

    terms: Mapping[str, Term]
    graph: fx.GraphModule
    state: list[Tensor]
    reached: list[nn.Parameter]
    output_keys: list[tuple[str, str]]
    priority_writers: list[str]
    changes_buffers: bool
    branches: list[bool]
    watch: ModuleWatch


def entries_of(batch: TensorDictBase, terms: Sequence[Term]) -> dict[NestedKey, Tensor]:
    """A batch's tensors, without the TD errors that an earlier pass has left in it."""
    entries = {key: value.contiguous() for key, value in batch.items(True, True)}
    for term in terms:
        entries.pop(priority_key(term), None)
    return entries


def shapes_of(entries: Mapping[NestedKey, Tensor]) -> tuple[Any, ...]:
    return tuple((key, value.shape, value.dtype) for key, value in entries.items())


def trace_loss(
    terms: Mapping[str, Term],
    parameters: Sequence[nn.Parameter],
    entries: Mapping[NestedKey, Tensor],
    batch_size: torch.Size,
    hooks: Sequence[Any],
) -> TracedLoss:
    """Trace one group of `join_terms`. Raises `NotCapturable`, or whatever a loss raises."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    if any(map(has_gradient_hooks, trainable)):
        raise NotCapturable("a parameter has a hook on its gradient")
    if any(runs_python(term.loss) for term in terms.values()):
        raise NotCapturable("its Python code decides something anew at each update")
    reached: list[nn.Parameter] = []
    output_keys: list[tuple[str, str]] = []
    priority_writers: list[str] = []

    def one_pass(*tensors: Tensor) -> list[Tensor]:
        values, scales = tensors[: len(entries)], tensors[len(entries) :]
        batch = TensorDict(dict(zip(entries, values, strict=True)), batch_size)
        roots, seeds, errors = [], [], {}
        outputs: dict[tuple[str, str], Tensor] = {}
        for (name, result), scale in zip(
            evaluate_together(terms, batch).items(), scales, strict=True
        ):
            if result.losses:
                roots.append(total(result.losses))
                seeds.append(scale)
            outputs |= {(name, k): v for k, v in result.outputs.items() if k not in NOT_COMBINABLE}
            key = priority_key(terms[name])
            if key is not None and (error := result.batch.get(key, None)) is not None:
                errors[name] = error.detach()
        flat = scales[0].new_zeros(0)
        if roots:
            gradients = torch.autograd.grad(roots, trainable, seeds, allow_unused=True)
            pairs = [(p, g) for p, g in zip(trainable, gradients, strict=True) if g is not None]
            reached[:] = [parameter for parameter, _ in pairs]
            flat = torch.cat([gradient.reshape(-1) for _, gradient in pairs])
        output_keys[:], priority_writers[:] = outputs, errors
        return [flat, *outputs.values(), *errors.values()]

    def examples() -> list[Tensor]:
        scales = [parameters[0].new_ones(()) for _ in terms]
        return [*(tensor.clone() for tensor in entries.values()), *scales]

    require_pure(losses_of(terms), lambda: one_pass(*examples()))
    watch = ModuleWatch(losses_of(terms), parameters, hooks)
    with without_effects(losses_of(terms)) as changed:
        captured = capture(one_pass, examples())
    written = set(map(storage_of, captured.changed))
    if captured.changes_arguments or not written <= memory_of_buffers(losses_of(terms)):
        raise NotCapturable(CHANGES_A_LOOSE_TENSOR)
    changes_buffers = bool(changed or written)
    if changes_buffers and captured.branches:
        raise NotCapturable("it both updates buffers and branches on a tensor")
    if watch.has_changed():
        raise NotCapturable("it changes its own attributes")
    # Where torch takes a tensor for a plain number, that number ends up inside the graph.
    with without_effects(losses_of(terms)), watch.scheduled_values_nudged():
        again = capture(one_pass, examples())
    if again.graph.code != captured.graph.code or not all(map(_same, again.state, captured.state)):
        raise NotCapturable("it uses a scheduled value where torch needs a plain number")
    return TracedLoss(
        terms,
        captured.graph,
        captured.state,
        reached,
        output_keys,
        priority_writers,
        changes_buffers,
        captured.branches,
        watch,
    )


def losses_of(terms: Mapping[str, Term]) -> nn.Module:
    return nn.ModuleList(term.loss for term in terms.values())


def _same(first: Tensor, second: Tensor) -> bool:
    return first.data_ptr() == second.data_ptr() or torch.equal(first, second)


class BranchRecord:
    """Which branches a run's graphs took. A resumed run may trace the other side first."""

    def __init__(self, saved: Mapping[str, list[bool]] | None = None) -> None:
        self.taken, self._saved = dict(saved or {}), dict(saved or {})

    def add(self, name: str, traced: TracedLoss) -> None:
        self.taken[name] = traced.branches
        if self._saved.pop(name, traced.branches) != traced.branches:
            notice(
                f"The graph of {name} was not restored as it was, because the loss branches on a "
                "tensor. The run may round differently from here on."
            )
