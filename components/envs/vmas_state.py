"""Finding the state of a VMAS simulation, which is spread over its objects' attributes."""

import contextlib
import copy
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.components.envs.batched import NotRestored

Path = tuple[str | int, ...]

_VALUES = (Tensor, np.ndarray, np.generic, bool, int, float, str, type(None))
_NOT_STATE = (Enum, ModuleType)
# These keep their state out of sight, so each has a way to read it and a way to set it.
_OPAQUE: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], object]]] = {
    np.random.Generator: (
        lambda x: x.bit_generator.state,
        lambda x, state: setattr(x.bit_generator, "state", state),
    ),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    deque: (list, lambda x, items: [x.clear(), x.extend(items)]),
}


def _members(holder: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(holder, list | tuple):
        return enumerate(holder)
    members = holder if isinstance(holder, dict) else vars(holder)
    return [(key, value) for key, value in members.items() if isinstance(key, str | int)]


def _walk(root: Any) -> Iterator[tuple[Path, Any, Path | None]]:
    """Every member's path and value; and for an object met before, where that was."""
    first_seen: dict[int, Path] = {id(root): ()}
    pending: deque[tuple[Path, Any]] = deque([((), root)])
    while pending:
        path, holder = pending.popleft()
        for key, value in _members(holder):
            if isinstance(value, _NOT_STATE):
                continue
            if isinstance(value, _VALUES) or type(value) in _OPAQUE:
                yield (*path, key), value, None
            elif id(value) in first_seen:
                yield (*path, key), value, first_seen[id(value)]
            elif isinstance(value, list | tuple | dict) or (
                hasattr(value, "__dict__") and not callable(value)
            ):
                first_seen[id(value)] = (*path, key)
                pending.append(((*path, key), value))


def _get(holder: Any, key: Any) -> Any:
    return holder[key] if isinstance(holder, list | tuple | dict) else vars(holder)[key]


def _set(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, list | dict):
        holder[key] = value
    elif not isinstance(holder, tuple):
        vars(holder)[key] = value


def _find(root: Any, path: Path) -> Any:
    for key in path:
        root = _get(root, key)
    return root


def state_root(scenario: Any) -> list[Any]:
    # The entities come first, so that a goal which is one of them counts as a reference to it.
    return [list(scenario.world.entities), scenario]


class WorldRows:
    """A copy of every tensor under `root` that has a row for each world."""

    def __init__(self, root: Any, num_worlds: int) -> None:
        self._root = root
        self._saved = [
            (path, value.clone())
            for path, value, _ in _walk(root)
            if isinstance(value, Tensor) and value.shape[:1] == (num_worlds,)
        ]

    def put_back(self, worlds: Tensor) -> None:
        for path, before in self._saved:
            # By path, since a reset may have replaced the object that holds the tensor.
            with contextlib.suppress(LookupError):
                holder = _find(self._root, path[:-1])
                now = _get(holder, path[-1])
                if isinstance(now, Tensor) and now.shape == before.shape:
                    rows = worlds.view(-1, *[1] * (now.dim() - 1))
                    _set(holder, path[-1], torch.where(rows, before.to(now.dtype), now))


def save_scenario(scenario: Any) -> dict[str, Any]:
    members = list(_walk(state_root(scenario)))
    own = [(path, value) for path, value, target in members if target is None]
    state = {
        "values": [(path, value) for path, value in own if type(value) not in _OPAQUE],
        "opaque": [(path, _OPAQUE[type(x)][0](x)) for path, x in own if type(x) in _OPAQUE],
        "links": [(path, target) for path, _, target in members if target is not None],
        "own": scenario.state_dict() if hasattr(scenario, "state_dict") else None,
    }
    return copy.deepcopy(state)


def restore_scenario(scenario: Any, state: dict[str, Any]) -> None:
    root = state_root(scenario)
    try:
        changes = [(path, _find(root, target)) for path, target in state["links"]]
        changes += copy.deepcopy(state["values"])
        slots = [(_find(root, path[:-1]), path[-1], value) for path, value in changes]
        for holder, key, value in slots:
            on_device = value.to(scenario.world.device) if isinstance(value, Tensor) else value
            _set(holder, key, on_device)
        for path, content in copy.deepcopy(state["opaque"]):
            holder = _find(root, path)
            _OPAQUE[type(holder)][1](holder, content)
    except (LookupError, TypeError) as error:
        raise NotRestored(f"the scenario's attributes have changed shape ({error!r})") from error
    if state["own"] is not None:
        scenario.load_state_dict(copy.deepcopy(state["own"]))
