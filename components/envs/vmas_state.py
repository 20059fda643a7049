"""Finding the state of a VMAS simulation, which is spread over its objects' attributes."""

import contextlib
import copy
from collections import deque
from collections.abc import Iterable, Iterator
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.components.envs.batched import NotRestored

Path = tuple[str | int, ...]

_VALUES = (Tensor, np.ndarray, bool, int, float, str, type(None))
_NOT_STATE = (Enum, ModuleType, np.generic)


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
            if isinstance(value, _VALUES):
                yield (*path, key), value, None
            elif id(value) in first_seen:
                yield (*path, key), value, first_seen[id(value)]
            elif isinstance(value, list | tuple | dict) or (
                hasattr(value, "__dict__")
                and not (callable(value) or isinstance(value, _NOT_STATE))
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
    values = [(path, value) for path, value, target in members if target is None]
    links = [(path, target) for path, _, target in members if target is not None]
    return {"values": copy.deepcopy(values), "links": links}


def restore_scenario(scenario: Any, state: dict[str, Any]) -> None:
    root = state_root(scenario)
    try:
        changes = [(path, _find(root, target)) for path, target in state["links"]]
        changes += copy.deepcopy(state["values"])
        slots = [(_find(root, path[:-1]), path[-1], value) for path, value in changes]
        for holder, key, value in slots:
            on_device = value.to(scenario.world.device) if isinstance(value, Tensor) else value
            _set(holder, key, on_device)
    except (LookupError, TypeError) as error:
        raise NotRestored(f"the scenario's attributes have changed shape ({error!r})") from error
