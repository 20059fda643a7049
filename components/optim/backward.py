"""Adding the gradients of passes to the parameters."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from truestep.components.optim.audit import GradientAudit
from truestep.components.optim.gradients import clear_gradients, gradient_norm
from truestep.components.optim.passes import (
    Pass,
    evaluate,
    evaluate_together,
    keep_priorities,
    total,
)
from truestep.components.optim.term import Term, without_effects

Outputs = dict[str, Tensor]


class Backward:
    """Runs the losses forwards and backwards, and audits the first pass of each.

    Args:
        new_audit: Makes the audit, again whenever a parameter has been unfrozen. None is no audit.
    """

    def __init__(
        self, terms: Mapping[str, Term], new_audit: Callable[[], GradientAudit] | None
    ) -> None:
        self.terms, self._new_audit = terms, new_audit
        self.audit = None if new_audit is None else new_audit()

    def begin_update(self, idle: Iterable[str]) -> None:
        """`idle` names the losses that are due, but have no rows that count."""
        if self.audit is not None and self._new_audit is not None:
            if self.audit.is_outdated():
                self.audit = self._new_audit()
            self.audit.idle.update(idle)

    def __call__(
        self, parts: Mapping[str, Pass], scales: Mapping[str, float]
    ) -> dict[str, Outputs]:
        """Add the scaled gradients of losses on the same rows, and give each one's outputs."""
        if len(parts) == 1:
            return {name: self.alone(name, part, scales[name]) for name, part in parts.items()}
        for name, part in parts.items():
            self.audit_aside(name, part.batch)
        first = next(iter(parts.values()))
        results = evaluate_together({name: self.terms[name] for name in parts}, first.batch())
        roots, seeds = [], []
        for name, (losses, _, batch) in results.items():
            if losses and (loss := total(losses)).requires_grad:
                roots.append(loss)
                seeds.append(loss.new_full((), scales[name]))
            keep_priorities(self.terms[name], parts[name], batch)
        if roots:
            torch.autograd.backward(roots, seeds)
        return {name: result.outputs for name, result in results.items()}

    def alone(self, name: str, part: Pass, scale: float) -> Outputs:
        batch = part.batch()
        losses, outputs = self._evaluate(name, batch)
        if losses and (loss := total(losses)).requires_grad:
            loss.backward(loss.new_full((), scale))
        keep_priorities(self.terms[name], part, batch)
        return outputs

    def audit_aside(self, name: str, batch: Callable[[], TensorDictBase]) -> None:
        """Audit a loss in a pass of its own, which leaves no trace."""
        if self.audit is not None and self.audit.awaits(name):
            with without_effects(self.terms[name].loss):
                self._evaluate(name, batch())

    def _evaluate(self, name: str, batch: TensorDictBase) -> tuple[Outputs, Outputs]:
        if self.audit is None or not self.audit.awaits(name):
            return evaluate(name, self.terms[name], batch)
        with self.audit.noting_calls(name):
            losses, outputs = evaluate(name, self.terms[name], batch)
        self.audit.inspect(name, losses)
        return losses, outputs

    def blame(
        self, passes: Mapping[str, list[Pass]], parameters: Sequence[nn.Parameter]
    ) -> set[str]:
        """The losses whose gradient over their passes is not finite."""
        culprits = set()
        for name, parts in passes.items():
            for part in parts:
                self.alone(name, part, 1.0)
            if not math.isfinite(gradient_norm(parameters)):
                culprits.add(name)
            clear_gradients(parameters)
        return culprits
