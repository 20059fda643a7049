"""Whole episodes of a policy, with the environment's info at every step."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from truestep.components.data.collector import make_collector
from truestep.components.envs import any_env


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
