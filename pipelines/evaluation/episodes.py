"""Whole episodes: their returns and lengths, which span batches, and all their steps."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from truestep.components.compile.acting import make_collector
from truestep.components.envs import any_env


class EpisodeTracker:
    """A group's return is the mean over its agents of their rewards.

    Args:
        groups: One for each column of the totals.
        without_inactive: The columns that leave out what agents get while they are inactive.

    Attributes:
        open: For each environment, the open episode's return for each group, and its length.
    """

    def __init__(self, groups: Sequence[str], without_inactive: Container[int] = ()) -> None:
        self._groups, self.without_inactive = groups, without_inactive
        self.open: NDArray[np.float64] | None = None

    def update(self, batch: TensorDictBase) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The environment and the totals of each episode that ends in an `[envs, steps]` batch."""
        done = batch.get(("next", "done")).flatten(2).any(-1).cpu().numpy()
        columns = [
            self._rewards(batch, g, i not in self.without_inactive)
            for i, g in enumerate(self._groups)
        ]
        per_step = np.stack([*columns, np.ones(done.shape)], -1)
        is_frame = batch.get(("collector", "mask"), None)
        if is_frame is not None:
            is_frame = is_frame.reshape(done.shape).cpu().numpy()
            done, per_step = done & is_frame, np.where(is_frame[..., None], per_step, 0.0)
        totals = per_step.cumsum(1)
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


def play_episodes(
    env: EnvBase, policy: Any, episodes: int, max_steps: int, deterministic: bool
) -> list[TensorDictBase]:
    """Each as a `[steps]` TensorDict. `env` is a batch of one."""
    collector = make_collector(env, policy, 1, deterministic=deterministic)
    own, batches, played = any_env.own_env(env), iter(collector), []
    for _ in range(episodes):
        steps, infos = [], []
        for _ in range(any_env.time_limit_of(env) or max_steps):
            steps.append(next(batches).reshape(1).clone())
            infos.append({} if own is None else own.pop_info())
            if steps[-1].get(("next", "done")).any():
                break
        else:
            collector.reset()
        played.append(_with_info(torch.cat(steps), infos))
    collector.shutdown(close_env=False)
    return played


def _with_info(
    episode: TensorDictBase, infos: list[dict[str, tuple[float, float]]]
) -> TensorDictBase:
    """An entry is NaN at the steps that did not report it."""
    for key in dict.fromkeys(key for info in infos for key in info if info[key][1]):
        totals, counts = torch.tensor([info.get(key, (0, 0)) for info in infos]).unbind(-1)
        group, _, name = key.partition("info/")
        episode.set(("next", "info", group + name), (totals / counts).to(episode.device))
    return episode
