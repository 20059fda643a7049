"""Noticing when the Python values that went into a compiled graph have changed."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.components.optim.hooks import ScheduleHook
from truestep.components.optim.term import Term, all_modules

_PLAIN = (bool, int, float, str, type(None))


class AttributeWatch:
    """A record of a loss's plain attributes, and of whatever else a hook schedules.

    Scheduled numbers on the loss's own modules are turned into tensors, which a graph can take as
    inputs.
    """

    def __init__(
        self, loss: nn.Module, parameters: Sequence[nn.Parameter], hooks: Sequence[Any]
    ) -> None:
        modules = list(all_modules(loss))
        self._scheduled: list[Tensor] = []
        self._values: list[tuple[dict[str, Any], str, Any]] = []
        for hook in hooks:
            if isinstance(hook, ScheduleHook) and not isinstance(hook.target, Optimizer | Term):
                members = hook.target if isinstance(hook.target, dict) else vars(hook.target)
                value = members.get(hook.attribute, getattr(hook.target, hook.attribute, None))
                if not isinstance(value, Tensor) and any(hook.target is m for m in modules):
                    value = parameters[0].new_tensor(value)
                    setattr(hook.target, hook.attribute, value)
                if isinstance(value, Tensor):
                    self._scheduled.append(value.detach())
                elif "params" not in members and "terms" not in members:  # A group; the stepper.
                    self._values.append((members, hook.attribute, value))
        for module in modules:
            for members in (vars(module), module._buffers, module._parameters):
                for key, value in members.items():
                    if isinstance(value, (*_PLAIN, Tensor)):
                        self._values.append((members, key, value))
                    elif _is_plain_container(value):
                        self._values.append((members, key, copy.copy(value)))
        self._parameters = parameters
        self._trainable = [parameter.requires_grad for parameter in parameters]

    def has_changed(self) -> bool:
        for members, key, value in self._values:
            now = members.get(key)
            if now is not value and (
                isinstance(now, Tensor) or isinstance(value, Tensor) or now != value
            ):
                return True
        return self._trainable != [parameter.requires_grad for parameter in self._parameters]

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


def _is_plain_container(value: object) -> bool:
    items = (
        value.values()
        if isinstance(value, dict)
        else value
        if isinstance(value, list | tuple)
        else ()
    )
    return bool(items) and all(isinstance(item, _PLAIN) for item in items)
