"""From what VMAS returns for each agent to tensors for each group, checked on the way."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from truestep.components.envs.spaces import Tree, stored_name
from truestep.components.envs.vmas.scenario import BadResult

Key = tuple[Any, ...]


class GroupedSimulator:
    """VMAS's environment, taking and giving tensors by group.

    Args:
        members: The indices of each group's agents.
        marks_active: Whether the infos say which agents are active.
    """

    def __init__(
        self, simulator: Any, members: Mapping[str, list[int]], marks_active: bool
    ) -> None:
        self._simulator, self._members, self._marks_active = simulator, members, marks_active

    def step(self, arguments: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
        """All the tensor work of a step, so that all of it can be compiled.

        Args:
            arguments: Under `(group, "action")`, and `(group, "active")` if that is marked.

        Returns:
            `("terminated",)`, `("seen", group, ...)` for observations and who is active,
            `("reward", group)`, and `("info", group, position in the group, name)`.
        """
        by_agent = {
            agent: arguments[group, "action"][:, position]
            for group, members in self._members.items()
            for position, agent in enumerate(members)
        }
        actions = [by_agent[agent] for agent in range(len(by_agent))]
        observations, rewards, terminated, infos = self._simulator.step(actions)
        results = _flatten(("seen",), self.read(observations, infos))
        results["terminated",] = terminated.reshape(-1, 1).bool()
        for group, members in self._members.items():
            reward = torch.stack([rewards[i].reshape(-1, 1) for i in members], 1)
            active = arguments.get((group, "active"))
            _check_finite(
                group, "reward", reward if active is None else reward.masked_fill(~active, 0)
            )
            results["reward", group] = reward.to(torch.get_default_dtype())
            for position, agent in enumerate(members):
                for name, value in infos[agent].items():
                    if name != "active":
                        results["info", group, position, name] = value.reshape(len(reward), -1)
        return results

    def read(self, observations: list[Any], infos: list[dict[str, Tensor]]) -> dict[str, Any]:
        seen = {}
        for group, members in self._members.items():
            seen[group] = {"observation": _stack(group, [observations[i] for i in members])}
            if self._marks_active:
                always = torch.ones(self._simulator.num_envs, device=self._simulator.device)
                flags = [infos[i].get("active", always).reshape(-1, 1) for i in members]
                seen[group]["active"] = torch.stack([flag.bool() for flag in flags], 1)
        return seen


def _stack(group: str, values: list[Any]) -> Tree:
    if isinstance(values[0], dict):
        return {
            stored_name(key): _stack(group, [value[key] for value in values]) for key in values[0]
        }
    stacked = torch.stack(values, 1)
    _check_finite(group, "observation", stacked)
    return stacked.to(torch.get_default_dtype())


def _check_finite(group: str, what: str, values: Tensor) -> None:
    stored = values.to(torch.get_default_dtype())
    # The sum is the quicker test, but it can overflow by itself.
    if stored.sum().isfinite() or stored.isfinite().all():
        return
    cause = "contains NaN or infinity"
    if values.isfinite().all():
        dtype = str(stored.dtype).removeprefix("torch.")
        largest = float(values.abs().max())
        cause = f"reaches {largest:g}, which is too large for the {dtype} that it is stored in"
    raise BadResult(f"the {what} of group {group!r} {cause}")


def _flatten(prefix: Key, tree: Tree) -> dict[Key, Tensor]:
    if not isinstance(tree, dict):
        return {prefix: tree}
    flat: dict[Key, Tensor] = {}
    for name, part in tree.items():
        flat |= _flatten((*prefix, name), part)
    return flat


def nest(flat: Mapping[Key, Tensor]) -> dict[str, Any]:
    """The results of `step` as nested dicts."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        branch = tree
        for name in key[:-1]:
            branch = branch.setdefault(name, {})
        branch[key[-1]] = value
    return tree
