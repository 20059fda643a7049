"""Returns and lengths of episodes, which span the batches that they were collected in."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDictBase


class EpisodeTracker:
    """A group's return is the mean over its agents of their rewards while they were active.

    Attributes:
        open: For each environment, the open episode's return for each group, and its length.
    """

    def __init__(self, groups: Sequence[str]) -> None:
        self._groups = groups
        self.open: NDArray[np.float64] | None = None

    def update(self, batch: TensorDictBase) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The environment and the totals of each episode that ends in an `[envs, steps]` batch."""
        done = batch.get(("next", "done")).flatten(2).any(-1).cpu().numpy()
        columns = [*(self._rewards(batch, group) for group in self._groups), np.ones(done.shape)]
        totals = np.stack(columns, -1).cumsum(1)
        if self.open is not None:
            totals += self.open[:, None]
        envs, steps = done.nonzero()
        ends = totals[envs, steps]
        follows = np.flatnonzero(envs[1:] == envs[:-1]) + 1
        episodes = ends.copy()
        episodes[follows] -= ends[follows - 1]
        self.open = totals[:, -1].copy()
        self.open[envs] = totals[envs, -1] - ends  # Of repeated indices, the last one counts.
        return envs, episodes

    @staticmethod
    def _rewards(batch: TensorDictBase, group: str) -> NDArray[np.float64]:
        where = (group,) if group else ()
        reward, active = batch.get(("next", *where, "reward")), batch.get((*where, "active"), None)
        reward = reward if active is None else reward.where(active, 0.0)
        rewards: NDArray[np.float64] = reward.to("cpu", torch.float64).flatten(2).mean(-1).numpy()
        return rewards
