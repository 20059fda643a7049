"""N-step transitions from a stream of single steps."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase


class NStep:
    """A stage that joins each step with up to `n - 1` that follow it in its episode.

    "next" then holds the last of them, with the discounted sum of their rewards, and TorchRL's
    losses discount its value by "steps_to_next_obs". "successor" keeps the observation one step
    on, which inverse dynamics needs. All agents of a frame stop where any of them is done.
    """

    def __init__(self, n: int, gamma: float) -> None:
        self.n, self.gamma = n, gamma
        self._pending: list[TensorDictBase] = []

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        """Take an `[envs, steps]` batch, and give the rows that are now complete, step by step."""
        if self.n == 1:
            return batch[:, 0] if batch.shape[1] == 1 else batch.transpose(0, 1).flatten()
        rows = [self._add(step) for step in batch.unbind(1)]
        return rows[0] if len(rows) == 1 else torch.cat(rows)

    def _add(self, step: TensorDictBase) -> TensorDictBase:
        self._pending.append(step)
        if len(self._pending) < self.n:
            return self.single(step[:0])
        row = self.single(self._pending.pop(0))
        following = row.get("next")
        for distance, later in enumerate(self._pending, start=1):
            going = ~following.get("done").flatten(1).any(1)
            reward = following.get("reward") + self.gamma**distance * later.get(("next", "reward"))
            for key, values in later.get("next").copy().set("reward", reward).items(True, True):
                following.get(key)[going] = values[going]
            row.get("steps_to_next_obs")[going] += 1
        return row

    def single(self, rows: TensorDictBase) -> TensorDictBase:
        """Unconnected transitions, such as demonstrations, in the same form."""
        if self.n == 1:
            return rows
        rows = rows.clone()
        rows.set("successor", rows.get(("next", "observation")).clone())
        reward = rows.get(("next", "reward"))
        return rows.set("steps_to_next_obs", torch.ones_like(reward, dtype=torch.int64))

    def forget_open_episodes(self) -> None:
        self._pending = []

    def state_dict(self) -> dict[str, Any]:
        return {"pending": [step.to_dict() for step in self._pending]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        steps = state["pending"]
        self._pending = [TensorDict(step, [len(step["next"]["done"])]).clone() for step in steps]
