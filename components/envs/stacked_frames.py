"""Each agent's latest observations, stacked."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space
from torch import Tensor

from truestep.components.envs import trees
from truestep.components.envs.batched import BatchedEnv
from truestep.components.envs.rows import choose_rows
from truestep.components.envs.spaces import Tree
from truestep.components.envs.specs import observation_specs


class StackedFrames(BatchedEnv):
    """Gives the groups of `envs` observations of `[envs, agents, frames, ...]`, newest last.

    An agent's first observation fills its stack, when an episode begins and when it joins later.
    """

    def __init__(self, envs: BatchedEnv, frames: int) -> None:
        groups = {
            name: replace(agent, observation=_stacked_space(agent.observation, frames))
            for name, agent in envs.groups.items()
        }
        count = envs.batch_size[0]
        super().__init__(groups, count, envs.device, envs.time_limit)
        specs = envs.observation_spec.clone()
        for name, agent in groups.items():
            specs[name].update(observation_specs(agent, (count, *agent.agent_shape)))
        self.observation_spec = specs
        self.envs, self._frames = envs, frames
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

    def set_attributes(self, values: Mapping[str, float]) -> None:
        self.envs.set_attributes(values)

    def pop_info(self) -> dict[str, tuple[float, float]]:
        return self.envs.pop_info()

    def frame(self) -> np.ndarray[Any, Any]:
        return self.envs.frame()

    def _set_seed(self, seed: int | None) -> None:
        self.envs.set_seed(seed)

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.envs.close()
        super().close()


def _stacked_space(space: Space[Any], frames: int) -> Space[Any]:
    """Choices and flags stay what they are, where Gymnasium would make amounts of them."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _stacked_space(part, frames)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(_stacked_space(part, frames) for part in space)
    if isinstance(space, spaces.MultiDiscrete):
        sizes, starts = (np.stack([values] * frames) for values in (space.nvec, space.start))
        return spaces.MultiDiscrete(sizes, space.dtype, start=starts)
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary((frames, *space.shape))
    return batch_space(space, frames)


def _pushed(stack: Tree, frame: Tree) -> Tree:
    if isinstance(stack, dict):
        return {key: _pushed(part, frame[key]) for key, part in stack.items()}
    return torch.cat([stack[:, :, 1:], frame.unsqueeze(2)], 2)
