"""Comparing a graph with the code that it was traced from.

Python state outside a module cannot be watched, so only this shows that a graph has gone stale.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from truestep.components.optim.passes import total

_CHECK_EVERY = 128

STALE = "it depends on Python state that has changed, and its latest calls may have missed that"

Gradients = Mapping[nn.Parameter, Tensor]


def is_check_due(before: int, now: int) -> bool:
    """Whether a count of calls has passed a power of two, or a multiple of 128."""
    return now.bit_length() > before.bit_length() or now // _CHECK_EVERY > before // _CHECK_EVERY


def is_close(expected: Tensor, found: Tensor) -> bool:
    return torch.allclose(expected, found.to(expected), rtol=1e-3, atol=1e-5, equal_nan=True)


def eager_gradients(
    losses: Mapping[str, Tensor], parameters: Sequence[nn.Parameter], scale: float = 1.0
) -> Gradients:
    """Of the sum of `losses`, for those of the parameters that it reaches."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    if not (losses and trainable and (loss := total(losses)).requires_grad):
        return {}
    gradients = torch.autograd.grad(scale * loss, trainable, allow_unused=True)
    return {p: g.to_dense() for p, g in zip(trainable, gradients, strict=True) if g is not None}


@dataclass
class GradientCheck:
    """Compares one graph's gradients with the eager ones, check after check.

    Rounding may tip one row over a clipping bound, which moves a noisy gradient by some percent.
    That is rare, so a small difference counts only if the check before had one too.
    """

    calls: int = 0
    differed: bool = False

    def is_due_after(self, calls: int) -> bool:
        self.calls += calls
        return is_check_due(self.calls - calls, self.calls)

    def passes(self, expected: Gradients, found: Gradients) -> bool:
        if not expected.keys() <= found.keys():
            return False
        if not found:
            return True
        pairs = [(expected.get(p, torch.zeros_like(p)), gradient) for p, gradient in found.items()]
        sizes = torch.stack([right.norm() for right, _ in pairs])
        errors = torch.stack([(gradient - right).norm() for right, gradient in pairs])
        size = sizes.norm() + 5e-5
        # A gradient that is not finite passes both comparisons, and is the stepper's to skip.
        if errors.norm() > 0.5 * size:
            return False
        # Adam makes a small gradient count as much as a large one, so each is compared by itself.
        one_is_wrong = (errors > 0.5 * sizes + 1e-4 * size).any()
        before, self.differed = self.differed, bool(one_is_wrong or errors.norm() > 0.02 * size)
        return not (before and self.differed)
