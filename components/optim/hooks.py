"""Hooks: callables without arguments that a stepper runs before or after each update."""

from collections.abc import Callable, Mapping
from inspect import ismethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from truestep.components.errors import SetupError, suggest
from truestep.components.optim.loss_rules import require_schedulable
from truestep.components.optim.schedules import Clock, Clocks, Schedule


def run_hook(hook: Any, metrics: Mapping[str, float]) -> None:
    """`metrics` are those of the latest update, whose loss a `ReduceLROnPlateau` follows."""
    owner = hook.__self__ if ismethod(hook) and hook.__name__ == "step" else hook
    if isinstance(hook, Every):
        hook(metrics)
    elif isinstance(owner, ReduceLROnPlateau):
        if owner.mode != "min":
            raise SetupError(
                "as a hook, ReduceLROnPlateau follows the loss, so it needs mode='min'. To follow "
                "a return, call its step(row['eval/return']) in a callback."
            )
        if metrics:
            owner.step(metrics["loss"])
    # Calling a module would run its `forward`.
    elif not callable(hook) or (isinstance(hook, nn.Module) and hasattr(hook, "step")):
        hook.step()
    else:
        hook()


class ScheduleHook:
    """Sets an attribute, or an entry of an optimizer's groups, from a schedule.

    The value is assigned, never multiplied in, so calling the hook twice changes nothing. A
    constant gives way once something else, such as a torch scheduler, has changed the attribute.
    A schedule on an optimizer cannot, so there that is an error.

    Args:
        schedule: A number, a schedule, or any function of `clock`.
        target: An object, an optimizer (all its groups, each times its own `<attribute>_scale`
            entry if it has one), or one of an optimizer's groups.
        attribute: What to set, such as `"lr"` or `"clip_epsilon"`.
        clocks: Usually `stepper.clocks`.
        clock: The clock of a plain function.
        name: The key under which the stepper reports the value. By default `attribute`.
    """

    def __init__(
        self,
        schedule: float | Callable[[int], float],
        target: Any,
        attribute: str,
        clocks: Clocks,
        *,
        clock: Clock | None = None,
        name: str | None = None,
    ) -> None:
        self.schedule, self.attribute, self.name = schedule, attribute, name or attribute
        self._clocks, self._clock = clocks, clock
        self.target = target
        self.value: float | None = None
        self.gave_way = False
        groups = self._groups()
        known = list(groups[0]) if groups else dir(target)
        if attribute not in known:
            owner = type(target).__name__
            raise SetupError(f"{owner} has no {attribute!r} to schedule{suggest(attribute, known)}")
        unscaled = {float(g[attribute]) for g in groups if f"{attribute}_scale" not in g}
        if len(unscaled) > 1:
            raise SetupError(
                f"the optimizer's groups have different values of {attribute!r}, which one "
                f"schedule would make equal. Schedule each group, or give it '{attribute}_scale'."
            )
        require_schedulable(target, attribute, 0.0)
        self._left = self._present_contents()

    @property
    def clock(self) -> Clock | None:
        """What the value is a function of. None for a constant."""
        return self._clock or (self.schedule.clock if isinstance(self.schedule, Schedule) else None)

    def present_value(self) -> float:
        return self._clocks.evaluate(self.schedule, self._clock)

    def __call__(self) -> None:
        groups, is_edited = self._groups(), self._is_edited()
        has_scheduler = self.attribute == "lr" and bool(groups) and "initial_lr" in groups[0]
        if callable(self.schedule):
            if has_scheduler:
                raise SetupError("lr has both a schedule and a torch lr_scheduler; keep only one")
            if is_edited and groups and self.value is not None:
                raise SetupError(
                    f"{self.name} has a schedule, but something else has changed it too; keep "
                    "only one"
                )
        elif has_scheduler or self.gave_way or is_edited:
            self.gave_way, self.value = True, next(iter(self._present_contents().values()))
            return
        elif self.value == self.schedule and not groups:
            return  # It is there already.
        self._assign(self.present_value(), groups)
        self._left = self._present_contents()

    def _is_edited(self) -> bool:
        contents = self._present_contents()
        # Loading an optimizer replaces its groups, which is no edit.
        return contents != self._left and contents.keys() == self._left.keys()

    @property
    def is_overruled(self) -> bool:
        """Whether this is a constant that has given way, or will at the next update."""
        return not callable(self.schedule) and (self.gave_way or self._is_edited())

    def restart(self, gave_way: bool) -> None:
        """Take the target as it is now, after its state has been loaded."""
        self.gave_way, self._left, self.value = gave_way, self._present_contents(), None

    def _present_contents(self) -> dict[int, Any]:
        found = {id(group): group[self.attribute] for group in self._groups()}
        found = found or {0: getattr(self.target, self.attribute)}
        return {key: x.tolist() if isinstance(x, Tensor) else x for key, x in found.items()}

    def _assign(self, value: float, groups: list[dict[str, Any]]) -> None:
        require_schedulable(self.target, self.attribute, value)
        self.value = value
        for group in groups:
            scaled = value * group.get(f"{self.attribute}_scale", 1)
            if not _fill(group[self.attribute], scaled):
                group[self.attribute] = scaled
        if not groups and not _fill(getattr(self.target, self.attribute), value):
            setattr(self.target, self.attribute, value)

    def _groups(self) -> list[dict[str, Any]]:
        if isinstance(self.target, Optimizer):
            return self.target.param_groups
        return [self.target] if isinstance(self.target, dict) else []


def _fill(current: object, value: float) -> bool:
    """Write into a tensor in place, so that a compiled graph which reads it sees the change."""
    if not isinstance(current, Tensor):
        return False
    if not current.is_floating_point():
        # `entropy_coeff=0` makes an integer buffer, which would round every value down.
        current.data = current.to(torch.get_default_dtype())
    current.detach().fill_(value)
    return True


class Every:
    """Runs a hook after every n-th update, as TD3 does with its target update."""

    def __init__(self, n: int, hook: Any, clocks: Clocks) -> None:
        self._n, self.hook, self._clocks = n, hook, clocks

    def __call__(self, metrics: Mapping[str, float] | None = None) -> None:
        if self._clocks.updates % self._n == 0:
            run_hook(self.hook, metrics or {})
