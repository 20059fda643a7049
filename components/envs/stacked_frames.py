"""Each agent's latest observations, stacked."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.components.envs import trees
from truestep.components.envs.batched import BatchedEnv
from truestep.components.envs.info import FinalInfo
from truestep.components.envs.spaces import Tree, stacked_space
from truestep.components.envs.specs import observation_specs
from truestep.components.envs.trees import choose_rows


class StackedFrames(BatchedEnv):
    """Gives the groups of `envs` observations of `[envs, agents, frames, ...]`, newest last.

    An agent's first observation fills its stack, when an episode begins and when it joins later.
    """

    def __init__(self, envs: BatchedEnv, frames: int) -> None:
        groups = {
            name: replace(agent, observation=stacked_space(agent.observation, frames))
            for name, agent in envs.groups.items()
        }
        count = envs.batch_size[0]
        super().__init__(groups, count, envs.device, envs.time_limit)
        specs = envs.observation_spec.clone()
        for name, agent in groups.items():
            specs[name].update(observation_specs(agent, (count, *agent.agent_shape)))
        self.observation_spec = specs
        self.envs, self.classes, self._frames = envs, envs.classes, frames
        self._latest: dict[str, Any] = {}  # For each group, its stacks and who is active.

    def advance(self, actions: Tree) -> dict[str, Any]:
        following = dict(self.envs.advance(actions))
        for name, before in self._latest.items():
            new = following[name]["observation"]
            stacks = _pushed(before["observation"], new)
            if "active" in before:
                stacks = choose_rows(before["active"][..., 0], stacks, self._filled(new))
            following[name] = following[name] | {"observation": stacks}
        return self._kept(following)

    def restart(self, finished: Tensor | None = None) -> dict[str, Any]:
        seen = dict(self.envs.restart(finished))
        for name in self.groups:
            stacks = self._filled(seen[name]["observation"])
            if finished is not None and self._latest:
                stacks = choose_rows(finished, stacks, self._latest[name]["observation"])
            seen[name] = seen[name] | {"observation": stacks}
        return self._kept(seen)

    def _filled(self, frame: Tree) -> Tree:
        if isinstance(frame, dict):
            return trees.mapped(self._filled, frame)
        return torch.stack([frame] * self._frames, 2)

    def _kept(self, seen: dict[str, Any]) -> dict[str, Any]:
        for name in self.groups:
            own = seen[name]
            self._latest[name] = {key: own[key] for key in ("observation", "active") if key in own}
        return seen

    def save_simulators(self) -> Any:
        return {"simulators": self.envs.save_simulators(), "latest": copy.deepcopy(self._latest)}

    def restore_simulators(self, state: Any) -> dict[str, Any]:
        seen = self.envs.restore_simulators(state["simulators"])
        self.unrestored = self.envs.unrestored
        latest = trees.mapped(lambda x: x.to(self.device, copy=True), state["latest"])
        return self._kept(trees.merge(dict(seen), latest))

    def give_state(self, is_read: bool) -> None:
        self.envs.give_state(is_read)

    def set_attributes(self, values: Mapping[str, float]) -> None:
        self.envs.set_attributes(values)

    def pop_info(self) -> dict[str, tuple[float, float]]:
        return self.envs.pop_info()

    def pop_final_info(self) -> FinalInfo:
        return self.envs.pop_final_info()

    def frame(self) -> np.ndarray[Any, Any]:
        return self.envs.frame()

    def _set_seed(self, seed: int | None) -> None:
        self.envs.set_seed(seed)

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.envs.close()
        super().close()


def _pushed(stack: Tree, frame: Tree) -> Tree:
    if isinstance(stack, dict):
        return {key: _pushed(part, frame[key]) for key, part in stack.items()}
    return torch.cat([stack[:, :, 1:], frame.unsqueeze(2)], 2)
