"""The record from which a Gymnasium environment's open episode can be played again."""

import copy
import struct
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from truestep.components.envs.info import NUMBERS
from truestep.components.envs.spaces import leaves, lookup, nest, unnest

# More steps than this are not recorded, so that memory stays flat where episodes never end.
LONGEST_REPLAY = 100_000

_NUMBER = struct.Struct("<d").pack


class Recording:
    """The actions since a start, and what the open episode has returned, in short.

    Its flags need no record: in an open episode they were all false.

    Attributes:
        start: What is needed to return to the moment before the first episode's reset.
        actions: Of all episodes since then. None once there are too many.
        resets: For each later episode, the number of actions before it.
        changes: The attributes that were set, by the number of actions before that.
    """

    def __init__(self, start: dict[str, Any]) -> None:
        self.start = start
        self.actions: list[Any] | None = []
        self.resets: list[int] = []
        self.changes: dict[int, dict[str, float]] = {}
        self._rewards: list[float] = []
        self._observations = self._infos = 0

    def add_reset(self) -> None:
        assert self.actions is not None
        self.resets.append(len(self.actions))
        self._rewards.clear()
        self._observations = self._infos = 0

    def add_change(self, values: Mapping[str, float]) -> None:
        if self.actions is not None:
            self.changes.setdefault(len(self.actions), {}).update(values)

    def add_action(self, action: Any) -> None:
        """Before the step, and as a copy, since some environments edit their action."""
        if self.actions is None:
            return
        if isinstance(action, np.generic):
            self.actions.append(action)
        elif isinstance(action, np.ndarray):
            self.actions.append(action.copy())
        else:
            self.actions.append(copy.deepcopy(action))
        if len(self.actions) > LONGEST_REPLAY:
            self.actions = None

    def add_result(self, observation: Any, reward: float, info: dict[str, Any]) -> None:
        if self.actions is None:
            return
        self._rewards.append(reward)
        if type(observation) is np.ndarray:
            self._observations = zlib.crc32(observation.tobytes(), self._observations)
        else:
            self._observations = _checksum(observation, self._observations)
        if info:
            self._infos = _checksum(info, self._infos)
        if "action_mask" in info:
            self._observations = _checksum(info["action_mask"], self._observations)

    @property
    def checksums(self) -> tuple[int, int, int]:
        """Of the observations with their masks, of the rewards, and of the numbers in the infos."""
        return self._observations, _checksum(np.array(self._rewards), 0), self._infos

    def save(self, action_space: Space[Any]) -> dict[str, Any] | None:
        if self.actions is None:
            return None
        # Bytes, because a checkpoint spends an archive entry on each array.
        columns = [
            np.array([lookup(a, leaf.path) for a in self.actions], leaf.space.dtype).tobytes()
            for leaf in leaves(action_space)
        ]
        return {
            "start": self.start,
            "actions": columns if self.actions else [],
            "resets": list(self.resets),
            "changes": copy.deepcopy(self.changes),
            "checksums": self.checksums,
        }


def saved_episodes(saved: Mapping[str, Any], action_space: Space[Any]) -> Iterator[list[Any]]:
    """The actions of each episode in a saved recording. The last episode is the open one."""
    parts = leaves(action_space)
    columns = [
        np.frombuffer(column, leaf.space.dtype).reshape(-1, *leaf.shape).copy()
        for leaf, column in zip(parts, saved["actions"], strict=False)
    ]
    actions = [unnest(action_space, nest(parts, row)) for row in zip(*columns, strict=True)]
    for first, end in zip([0, *saved["resets"]], [*saved["resets"], len(actions)], strict=True):
        yield actions[first:end]


def _checksum(value: Any, running: int) -> int:
    """Of the numbers in a value. Text and other objects are passed over."""
    if isinstance(value, NUMBERS):
        return zlib.crc32(_NUMBER(value), running)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes(), running)
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for part in value:
            is_float = isinstance(part, float)  # The usual case, without another call.
            running = zlib.crc32(_NUMBER(part), running) if is_float else _checksum(part, running)
    elif hasattr(value, "tolist"):  # Such as a tensor.
        running = _checksum(value.tolist(), running)
    return running
