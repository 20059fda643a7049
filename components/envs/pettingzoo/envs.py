"""PettingZoo's parallel environments as one TorchRL environment with agent groups."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl import data

from truestep.components.envs import trees
from truestep.components.envs.agent_groups import Members
from truestep.components.envs.batched import DONE_KEYS, BatchedEnv
from truestep.components.envs.gymnasium.array_envs import in_numpy
from truestep.components.envs.gymnasium.envs import GymEnvs
from truestep.components.envs.info import FinalInfo
from truestep.components.envs.pettingzoo.adapter import make_pettingzoo_env
from truestep.components.envs.pixels import flat_ranges
from truestep.components.envs.spaces import Tree


class PettingZooEnvs(BatchedEnv):
    """Copies of a parallel environment, stepped together.

    Agents whose names differ only in a final number, and whose spaces are equal, form a group.
    Every possible agent has a row in its group's tensors, and `(group, "active")` says whether it
    is there. Beside that are its own "terminated", "truncated" and "done". Agents that the end of
    the episode truncates stay active in its last observation. The rest is as in `GymEnvs`.

    Args:
        env: A `package.module:name`, a `path/to/file.py:Name`, or what makes one environment.
        num_envs: How many to make.
        env_kwargs: For that function.
        max_episode_steps: Truncates episodes that the environment has not ended by then.
        action_masks: Whether to pass on an `action_mask` from an agent's info or observation.
        state: Whether to give the environment's `state()`, if it has one, as the vector "state".
            Pixels in it lie between 0 and 1.
        members: Groups of your own, each with the names of its agents.
        options: Those of `GymEnvs`, such as `seed`, `workers` and `replay_episodes`.
    """

    def __init__(
        self,
        env: str | Callable[..., Any],
        num_envs: int = 1,
        *,
        device: torch.device | str = "cpu",
        env_kwargs: Mapping[str, Any] | None = None,
        max_episode_steps: int | None = None,
        action_masks: bool = True,
        state: bool = True,
        members: Members | None = None,
        **options: Any,
    ) -> None:
        make = partial(
            make_pettingzoo_env,
            env,
            env_kwargs or {},
            max_episode_steps,
            action_masks,
            state,
            members,
        )
        name = getattr(env, "__name__", str(env))
        copies = GymEnvs(make, num_envs, name=name, action_masks=False, **options)
        wide = copies.spaces.float64
        groups = {n: replace(g, float64=wide) for n, g in copies.call("group_spaces")[0].items()}
        super().__init__(groups, num_envs, device, max_episode_steps, marks_active=True)
        self._copies, self.classes = copies, copies.classes
        self._reward_dtype = in_numpy(torch.get_default_dtype())
        specs = self.observation_spec.clone()
        for group, agent in groups.items():
            for key in DONE_KEYS:
                specs[group, key] = specs[group, "active"].clone()
            if agent.state is not None:
                specs["state"] = data.Unbounded((num_envs, *agent.state.shape), device=device)
        self.observation_spec = specs
        if "state" in specs:
            self._state_ranges = flat_ranges(copies.call("unflattened_state_space")[0])

    @property
    def steps_arrays(self) -> bool:
        return bool(self.device.type == "cpu")

    def advance(self, actions: Tree) -> dict[str, Any]:
        own = {name: {"action": actions[name]["action"]} for name in self.groups}
        return self._tensors(self.advance_arrays(_arrays(own)))

    def restart(self, finished: Tensor | None = None) -> dict[str, Any]:
        flags = None if finished is None else finished.numpy(force=True)
        return self._tensors(self.restart_arrays(flags))

    def advance_arrays(self, actions: Tree) -> dict[str, Any]:
        joined = {name: actions[name]["action"] for name in self.groups}
        result = self._copies.advance_arrays({"action": joined})
        following = self._read(result["observation"])
        is_over = result["done"][:, None]
        for name in self.groups:
            own = following[name]
            own["truncated"] = own["truncated"] | (is_over & own["active"])
            own["active"] = own["active"] | (is_over & own["truncated"])
            own["done"] = own["done"] | is_over
            own["reward"] = result["observation"][name]["reward"].astype(self._reward_dtype)
        return following | {key: result[key] for key in DONE_KEYS}

    def restart_arrays(self, finished: np.ndarray[Any, Any] | None = None) -> dict[str, Any]:
        return self._read(self._copies.restart_arrays(finished)["observation"])

    def _read(self, results: Mapping[str, Any]) -> dict[str, Any]:
        seen: dict[str, Any] = {}
        for name, agent in self.groups.items():
            flags = results[name]["flags"].reshape(-1, agent.agents, 3, 1)
            active, terminated, truncated = (flags[:, :, i] != 0 for i in range(3))
            seen[name] = {
                "observation": results[name]["observation"],
                "active": active,
                "done": terminated | truncated,
                "terminated": terminated,
                "truncated": truncated,
            }
            if agent.masked:
                seen[name]["action_mask"] = results[name]["mask"] != 0
        if "state" in results and self._gives_state:
            seen["state"] = results["state"] / self._state_ranges
        return seen

    def _tensors(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        return trees.mapped(lambda array: torch.from_numpy(array).to(self.device), arrays)

    def set_attributes(self, values: Mapping[str, float]) -> None:
        self._copies.set_attributes({f"parallel.unwrapped.{k}": v for k, v in values.items()})

    def pop_info(self) -> dict[str, tuple[float, float]]:
        """The entries of a group's agents are taken together."""
        totals: dict[str, tuple[float, float]] = {}
        for key, (total, count) in self._copies.pop_info().items():
            _, group, *rest = key.split("/", 3)
            if group in self.groups and len(rest) == 2:
                key = f"{group}/info/{rest[1]}"
            before = totals.get(key, (0.0, 0.0))
            totals[key] = before[0] + total, before[1] + count
        return totals

    def pop_final_info(self) -> FinalInfo:
        return self._copies.pop_final_info()

    def frame(self) -> np.ndarray[Any, Any]:
        return self._copies.frame()

    def save_simulators(self) -> Any:
        return self._copies.save_simulators()

    def restore_simulators(self, state: Any) -> dict[str, Any]:
        self.unrestored = []
        results = _arrays(self._copies.restore_simulators(state)["observation"])
        left_out = {name for names in self._copies.call("left_out") for name in names}
        self.unrestored = [*self._copies.unrestored, *sorted(left_out)]
        return self._tensors(self._read(results))

    def _set_seed(self, seed: int | None) -> None:
        self._copies.set_seed(seed)

    def close(self, *, raise_if_closed: bool = True) -> None:
        self._copies.close()
        super().close()


def _arrays(tensors: Mapping[str, Any]) -> dict[str, Any]:
    return trees.mapped(lambda tensor: tensor.numpy(force=True), tensors)
