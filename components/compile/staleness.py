"""Noticing that a graph no longer does what the code that it was traced from does.

All Python state that the code can reach is watched, and code that reaches further is not compiled.
In case that misses something, the two are also compared now and then.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.components.optim.hooks import ScheduleHook
from truestep.components.optim.passes import total
from truestep.components.optim.term import Term, all_modules
from truestep.components.state.places import is_library
from truestep.components.state.slots import VALUES, Slots
from truestep.components.state.watch import Watch

_CACHES = ("_in_keys", "_out_keys", "_cache", "_vmap_randomness")
# Beside plain values and tensors, these decide what a module does.
_MODULE_MEMBERS = {
    *("_parameters", "_buffers", "_modules"),
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
}


class ModuleWatch:
    """Notices a change in anything that a module's code can read, but for its tensors' numbers.

    Scheduled numbers on the module are turned into tensors, which a graph can take as inputs.
    """

    def __init__(
        self, module: nn.Module, parameters: Sequence[nn.Parameter], hooks: Sequence[Any]
    ) -> None:
        modules = list(all_modules(module))
        self._scheduled: list[Tensor] = []
        for hook in hooks:
            if isinstance(hook, ScheduleHook) and not isinstance(hook.target, Optimizer | Term):
                self._add_scheduled(hook, modules, parameters[0])
        self._watch = Watch(lambda: slots_of(module))
        self._tensor_slots = [i for i, x in enumerate(self._watch.values) if isinstance(x, Tensor)]
        self._parameters = parameters
        self._facts = self._present_facts()

    def _add_scheduled(self, hook: ScheduleHook, modules: list[nn.Module], like: Tensor) -> None:
        members = hook.target if isinstance(hook.target, dict) else vars(hook.target)
        value = members.get(hook.attribute, getattr(hook.target, hook.attribute, None))
        if not isinstance(value, Tensor) and any(hook.target is module for module in modules):
            value = like.new_tensor(value)
            setattr(hook.target, hook.attribute, value)
        if isinstance(value, Tensor):
            self._scheduled.append(value.detach())

    def _present_facts(self) -> list[Any]:
        return [
            # A graph keeps reading the memory that a tensor had when it was traced.
            [self._watch.values[slot].data_ptr() for slot in self._tensor_slots],
            [(p.data_ptr(), p.requires_grad, has_gradient_hooks(p)) for p in self._parameters],
            has_global_hooks(),
        ]

    def has_changed(self) -> bool:
        return not self._watch.holds() or self._facts != self._present_facts()

    @contextmanager
    def scheduled_values_nudged(self) -> Iterator[None]:
        before = [value.clone() for value in self._scheduled]
        for value in self._scheduled:
            value.mul_(0.99).add_(1e-4)
        try:
            yield
        finally:
            for value, original in zip(self._scheduled, before, strict=True):
                value.copy_(original)


def slots_of(module: nn.Module) -> Slots:
    return Slots(module, follows=_decides_a_result)


def has_global_hooks() -> bool:
    kinds = "forward", "forward_pre", "backward", "backward_pre"
    return any(getattr(nn.modules.module, f"_global_{kind}_hooks") for kind in kinds)


def has_gradient_hooks(parameter: nn.Parameter) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def _decides_a_result(name: str, value: Any) -> bool:
    """For an attribute of a library's object. The others are caches, which come and go."""
    if name in _CACHES:
        return False
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return name in _MODULE_MEMBERS or (
            bool(items) and all(isinstance(x, VALUES) for x in items)
        )
    is_code_or_data = isinstance(value, (*VALUES, Tensor, nn.Module, FunctionType, SimpleNamespace))
    return is_code_or_data or not is_library(type(value).__module__)


_CHECK_EVERY = 1024

STALE = "a check found other results than eagerly, which its latest calls may have had too"

Gradients = Mapping[nn.Parameter, Tensor]


def calls_before_check(calls: int, every: int = _CHECK_EVERY) -> int:
    """How many more may pass unchecked. Checked are the powers of two, and multiples of `every`."""
    return min(2 ** calls.bit_length(), (calls // every + 1) * every) - calls - 1


def is_close(expected: Tensor, found: Tensor) -> bool:
    return torch.allclose(expected, found.to(expected), rtol=1e-3, atol=1e-5, equal_nan=True)


def outputs_agree(expected: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> bool:
    """Of a loss. Rounding may tip a row over a bound, so a metric that counts rows gets room."""
    for key in expected.keys() & found.keys():
        eager, compiled = (x[key].double().mean().cpu() for x in (expected, found))
        name = key.rpartition("/")[2]
        counts_rows = "fraction" in name or "accuracy" in name
        room = 0 if name.startswith("loss") else 0.05 if counts_rows else 1e-4
        if not (is_close(eager, compiled) or (eager - compiled).abs() < room):
            return False
    return True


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
        return calls > calls_before_check(self.calls - calls)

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
