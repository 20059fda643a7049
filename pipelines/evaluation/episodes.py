"""Returns and lengths of episodes, which span the batches that they were collected in."""

from collections.abc import Container, Sequence

import numpy as np
from numpy.typing import NDArray
from tensordict import TensorDictBase


class EpisodeTracker:
    """A group's return is the mean over its agents of their rewards while they were active.

    Args:
        groups: One for each column of the totals.
        whole: The columns that count the rewards of inactive agents too.

    Attributes:
        open: For each environment, the open episode's return for each group, and its length.
        rewards: Those of the latest batch, as `[envs, steps, columns]`.
    """

    def __init__(self, groups: Sequence[str], whole: Container[int] = ()) -> None:
        self._groups, self._whole = groups, whole
        self.rewards: NDArray[np.float64] = np.zeros(0)
        self.open: NDArray[np.float64] | None = None

    def update(self, batch: TensorDictBase) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The environment and the totals of each episode that ends in an `[envs, steps]` batch."""
        done = batch.get(("next", "done")).flatten(2).any(-1).cpu().numpy()
        columns = [self._rewards(batch, g, i in self._whole) for i, g in enumerate(self._groups)]
        per_step = np.stack([*columns, np.ones(done.shape)], -1)
        is_frame = batch.get(("collector", "mask"), None)
        if is_frame is not None:
            is_frame = is_frame.reshape(done.shape).cpu().numpy()
            done, per_step = done & is_frame, np.where(is_frame[..., None], per_step, 0.0)
        self.rewards, totals = per_step[..., :-1], per_step.cumsum(1)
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
    def _rewards(batch: TensorDictBase, group: str, whole: bool) -> NDArray[np.float64]:
        where = (group,) if group else ()
        reward, active = batch.get(("next", *where, "reward")), batch.get((*where, "active"), None)
        if active is not None:
            # An inactive agent's reward may be NaN.
            reward = reward.where(active, reward.nan_to_num(0.0) if whole else 0.0)
        rewards: NDArray[np.float64] = reward.cpu().double().flatten(2).mean(-1).numpy()
        return rewards
