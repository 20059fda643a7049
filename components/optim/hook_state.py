"""The names of a stepper's hooks, and matching them with saved state."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from inspect import ismethod
from typing import Any

from torch.optim import Optimizer
from torchrl.objectives import SoftUpdate

from truestep.components.optim.hooks import Every, ScheduleHook
from truestep.components.optim.term import Term
from truestep.components.state.parts import (
    Stateful,
    default_name,
    load_parts,
    save_parts,
    unused_name,
    with_state,
)


def owner_of(hook: Any) -> Any:
    """What has the hook's state: `scheduler.step` stands for its scheduler, also in an `Every`."""
    if isinstance(hook, Every):
        inner = owner_of(hook.hook)
        # A soft update has nothing to lose, so a format-1 run of TD3 needs no notice.
        return hook if isinstance(inner, SoftUpdate) else inner
    return hook.__self__ if ismethod(hook) and hook.__name__ == "step" else hook


def hooks_by_name(hooks: Iterable[Any], names: Mapping[str, Any]) -> dict[str, Any]:
    """The hooks in order. One that is not in `names` is named after its class or function."""
    given = {id(hook): name for name, hook in names.items()}
    found: dict[str, Any] = {}
    for hook in hooks:
        name = given.pop(id(hook), None)
        found[name or unused_name(default_name(owner_of(hook)), {*found, *names})] = hook
    return found


@contextmanager
def keeping_groups(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Loading an optimizer replaces its group dictionaries, which hooks may be holding."""
    before = {optimizer: optimizer.param_groups for optimizer in optimizers}
    yield
    for optimizer, groups in before.items():
        for group, loaded in zip(groups, optimizer.param_groups, strict=True):
            group.update(loaded)
        optimizer.param_groups = groups


def schedule_hooks(hooks: Mapping[str, Any]) -> dict[str, ScheduleHook]:
    return {name: hook for name, hook in hooks.items() if isinstance(hook, ScheduleHook)}


def save_hooks(hooks: Mapping[str, Any], terms: Mapping[str, Term]) -> dict[str, Any]:
    """The entries of a stepper's state for its hooks, and for its terms' `prepare`."""
    overruled = {
        name: hook.schedule for name, hook in schedule_hooks(hooks).items() if hook.is_overruled
    }
    return {"hooks": save_parts(_owners(hooks) | _prepares(terms)), "overruled": overruled}


def load_hooks(
    hooks: Mapping[str, Any], terms: Mapping[str, Term], state: Mapping[str, Any]
) -> None:
    saved = copy.deepcopy(state["hooks"])
    if isinstance(saved, list):
        listed = {name: hook for name, hook in hooks.items() if not isinstance(hook, Every)}
        saved = _name_listed_states(saved, _owners(listed), _prepares(terms))
    load_parts(_owners(hooks) | _prepares(terms), saved, "hook")
    for name, hook in schedule_hooks(hooks).items():
        # A constant that has been changed since takes charge again.
        hook.restart(gave_way=state.get("overruled", {}).get(name) == hook.schedule)


def _owners(hooks: Mapping[str, Any]) -> dict[str, Stateful]:
    return with_state({name: owner_of(hook) for name, hook in hooks.items()})


def _prepares(terms: Mapping[str, Term]) -> dict[str, Stateful]:
    return with_state({f"{name}.prepare": term.prepare for name, term in terms.items()})


def _name_listed_states(
    states: Sequence[Any], hooks: Mapping[str, Stateful], prepares: Mapping[str, Stateful]
) -> dict[str, Any]:
    """Format 1 listed the hooks' states and then those of the terms' `prepare`, without names.

    Each goes to the next part whose own state has the same keys, so that hooks which have been
    added since are passed over.
    """
    waiting, named = list(states), {}
    for name, part in reversed(list(prepares.items())):
        if waiting and _alike(part.state_dict(), waiting[-1]):
            named[name] = waiting.pop()
    # A state may gain keys as it runs, so where no hook has been added, order alone decides.
    none_added = len(hooks) == len(waiting)
    for name, part in hooks.items():
        if waiting and (none_added or _alike(part.state_dict(), waiting[0])):
            named[name] = waiting.pop(0)
    for name in prepares:
        if waiting and name not in named:
            named[name] = waiting.pop(0)
    return named | {f"unnamed, with {_keys(state)}": state for state in waiting}


def _keys(state: Any) -> list[Any] | None:
    return sorted(state, key=str) if isinstance(state, Mapping) else None


def _alike(first: Any, second: Any) -> bool:
    return _keys(first) == _keys(second)
