"""Noticing when the Python values that went into a compiled graph have changed."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.components.optim.hooks import ScheduleHook
from truestep.components.optim.term import Term, all_modules

_PLAIN = (bool, int, float, str, type(None), np.generic)
_LIBRARIES = ("truestep", "torch", "torchrl", "tensordict", "gymnasium", "numpy", "builtins")
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_HELPER_LEVELS = 3


class AttributeWatch:
    """A record of a module's attributes and tensors, and of whatever else a hook schedules.

    It follows a user's attributes into helper objects, such as a config. Scheduled numbers on the
    module itself are turned into tensors, which a graph can take as inputs.
    """

    def __init__(
        self, module: nn.Module, parameters: Sequence[nn.Parameter], hooks: Sequence[Any]
    ) -> None:
        modules = list(all_modules(module))
        self._scheduled: list[Tensor] = []
        self._values: list[tuple[dict[str, Any], str, Any]] = []
        self._tensors: list[Tensor] = list(parameters)
        self._containers: list[Any] = []
        for hook in hooks:
            if isinstance(hook, ScheduleHook) and not isinstance(hook.target, Optimizer | Term):
                self._add_scheduled(hook, modules, parameters[0])
        for inner in modules:
            self._add_members(vars(inner), _HELPER_LEVELS if _is_a_user_s(inner) else 0)
            for members in (inner._buffers, inner._parameters, inner._modules):
                self._add_members(members, 1)
            self._containers += [inner._modules, *(vars(inner)[name] for name in _MODULE_HOOKS)]
        self._parameters = parameters
        self._facts = self._present_facts()

    def _add_scheduled(self, hook: ScheduleHook, modules: list[nn.Module], like: Tensor) -> None:
        members = hook.target if isinstance(hook.target, dict) else vars(hook.target)
        value = members.get(hook.attribute, getattr(hook.target, hook.attribute, None))
        if not isinstance(value, Tensor) and any(hook.target is module for module in modules):
            value = like.new_tensor(value)
            setattr(hook.target, hook.attribute, value)
        is_group_or_stepper = "params" in members or "terms" in members
        if isinstance(value, Tensor):
            self._scheduled.append(value.detach())
        elif not is_group_or_stepper:
            self._values.append((members, hook.attribute, value))

    def _add_members(self, members: dict[str, Any], levels: int) -> None:
        """With no `levels`, only plain values and tensors, since libraries keep caches."""
        for key, value in members.items():
            if _is_plain_container(value) or (levels and isinstance(value, np.ndarray)):
                self._values.append((members, key, copy.copy(value)))
            elif levels or isinstance(value, (*_PLAIN, Tensor)):
                self._values.append((members, key, value))
            if isinstance(value, Tensor):
                self._tensors.append(value)
            elif levels and _is_a_user_s(value) and not isinstance(value, nn.Module):
                self._add_members(getattr(value, "__dict__", {}), levels - 1)

    def _present_facts(self) -> list[Any]:
        return [
            # Assigning to `data` gives a tensor other memory, and the graph would keep the old.
            [tensor.data_ptr() for tensor in self._tensors],
            [(p.requires_grad, has_gradient_hooks(p)) for p in self._parameters],
            list(map(len, self._containers)),
        ]

    def has_changed(self) -> bool:
        for members, key, value in self._values:
            now = members.get(key)
            if now is not value and not _is_equal(now, value):
                return True
        return self._facts != self._present_facts()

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


def has_gradient_hooks(parameter: nn.Parameter) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def _is_equal(now: Any, before: Any) -> bool:
    if isinstance(before, np.ndarray):
        return np.array_equal(now, before)
    is_data = isinstance(now, _PLAIN) or _is_plain_container(now)
    return is_data and not isinstance(before, Tensor) and bool(now == before)


def _is_a_user_s(value: object) -> bool:
    cls = type(value)
    return cls is SimpleNamespace or cls.__module__.partition(".")[0] not in _LIBRARIES


def _is_plain_container(value: object) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    items = value.values() if isinstance(value, dict) else value
    return bool(items) and all(isinstance(item, _PLAIN) for item in items)
