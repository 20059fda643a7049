"""From what VMAS has for each agent to spaces, tensors and sums of info for each group."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor

from truestep.components.envs.agent_groups import Members, group_agents
from truestep.components.envs.info import FinalInfo, InfoSums
from truestep.components.envs.spaces import Spaces, Tree, stored_name
from truestep.components.envs.vmas.scenario import BadResult


def find_groups(
    simulator: Any, chosen: Members | None = None
) -> tuple[dict[str, list[int]], dict[str, Spaces]]:
    """The indices of each group's agents, and its spaces."""
    kinds = [
        (_space(observation), _space(action))
        for observation, action in zip(
            simulator.observation_space, simulator.action_space, strict=True
        )
    ]
    members = group_agents([agent.name for agent in simulator.agents], kinds, chosen)
    groups = {name: Spaces(*kinds[own[0]], agents=len(own)) for name, own in members.items()}
    return members, groups


def _space(old: Any) -> Space[Any]:
    """The Gymnasium counterpart of a space of the old gym."""
    if hasattr(old, "spaces"):
        return spaces.Dict([(key, _space(part)) for key, part in old.spaces.items()])
    if hasattr(old, "nvec"):
        return spaces.MultiDiscrete(old.nvec)
    return spaces.Discrete(old.n) if hasattr(old, "n") else spaces.Box(old.low, old.high)


Key = tuple[Any, ...]


class GroupedSimulator:
    """VMAS's environment, taking and giving tensors by group.

    Args:
        members: The indices of each group's agents.
        marks_active: Whether the infos say which agents are active.
        has_state: Whether "state", beside the groups' observations, is the scenario's `state()`.
    """

    def __init__(
        self, simulator: Any, members: Mapping[str, list[int]], marks_active: bool, has_state: bool
    ) -> None:
        self._has_state = has_state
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
                f"the reward of group {group!r}",
                reward if active is None else reward.masked_fill(~active, 0),
            )
            results["reward", group] = reward.to(torch.get_default_dtype())
            for position, agent in enumerate(members):
                for name, value in infos[agent].items():
                    if name != "active":
                        results["info", group, position, name] = value.reshape(len(reward), -1)
        return results

    def read(self, observations: list[Any], infos: list[dict[str, Tensor]]) -> dict[str, Any]:
        seen: dict[str, Any] = {}
        for group, members in self._members.items():
            seen[group] = {"observation": _stack(group, [observations[i] for i in members])}
            if self._marks_active:
                always = torch.ones(self._simulator.num_envs, device=self._simulator.device)
                flags = [infos[i].get("active", always).reshape(-1, 1) for i in members]
                seen[group]["active"] = torch.stack([flag.bool() for flag in flags], 1)
        if self._has_state:
            state = self._simulator.scenario.read_state()
            _check_finite("state()", state)
            seen["state"] = state.to(torch.get_default_dtype(), copy=True)
        return seen


def _stack(group: str, values: list[Any]) -> Tree:
    if isinstance(values[0], dict):
        return {
            stored_name(key): _stack(group, [value[key] for value in values]) for key in values[0]
        }
    stacked = torch.stack(values, 1)
    _check_finite(f"the observation of group {group!r}", stacked)
    return stacked.to(torch.get_default_dtype())


def _check_finite(what: str, values: Tensor) -> None:
    stored = values.to(torch.get_default_dtype())
    # The sum is the quicker test, but it can overflow by itself.
    if stored.sum().isfinite() or stored.isfinite().all():
        return
    cause = "contains NaN or infinity"
    if values.isfinite().all():
        dtype = str(stored.dtype).removeprefix("torch.")
        largest = float(values.abs().max())
        cause = f"reaches {largest:g}, which is too large for the {dtype} that it is stored in"
    raise BadResult(f"{what} {cause}")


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


# Steps are summed this many at a time, which is quick and keeps memory flat over a long batch.
_STEPS_PER_SUM = 100


class WorldInfo:
    """Takes the entries of a group's active agents together, as "group/info/name".

    Args:
        members: The indices of each group's agents in `simulator`.
    """

    def __init__(self, simulator: Any, members: Mapping[str, list[int]]) -> None:
        self._checked = simulator.scenario
        self._group_of = {simulator.agents[i].name: g for g, own in members.items() for i in own}
        self._waiting: dict[tuple[str, int], list[Tensor]] = defaultdict(list)
        self._sums, self._steps = InfoSums(), 0

    def add(self, infos: Mapping[str, Any], active: Mapping[str, Tensor], steps: int) -> None:
        """
        Args:
            infos: By group, position and name, as `[steps, worlds, size]` tensors.
            active: For the groups that mark it, who acted, as `[steps, worlds, agents, 1]`.
        """
        start = 0
        while start < steps:
            span = slice(start, min(steps, start + _STEPS_PER_SUM - self._steps % _STEPS_PER_SUM))
            for group, by_position in infos.items():
                self._add_group(group, by_position, active.get(group), span)
            self._steps, start = self._steps + span.stop - start, span.stop
            if self._steps % _STEPS_PER_SUM == 0:
                self._sum()

    def _add_group(
        self, group: str, infos: Mapping[int, Any], active: Tensor | None, span: slice
    ) -> None:
        entries: dict[tuple[str, int], dict[int, Tensor]] = defaultdict(dict)
        for position, info in infos.items():
            for name, value in info.items():
                entries[f"{group}/info/{name}", value.shape[-1]][position] = value
        for key, by_position in entries.items():
            # In the order of steps, so that sums do not depend on how many are added at a time.
            values = torch.stack(list(by_position.values()), 1)[span]
            if active is not None:
                values = values[active[span, :, list(by_position), 0].transpose(1, 2)]
            self._waiting[key].append(values.reshape(-1, key[1]))

    def _sum(self) -> None:
        for (key, _), pieces in self._waiting.items():
            self._sums.add_rows(key, torch.cat(pieces).detach().cpu().double().numpy())
        self._waiting.clear()

    def pop(self) -> dict[str, tuple[float, float]]:
        self._sum()
        self._steps = 0  # So that a resumed run rounds its sums in the same way.
        unlogged = (f"{self._group_of[agent]}/info/{key}" for agent, key in self._checked.unlogged)
        return dict.fromkeys(unlogged, (0.0, 0.0)) | self._sums.pop()


def add_last_steps(final: FinalInfo, infos: Mapping[str, Any], done: Tensor) -> None:
    """Add the `[steps, worlds]` that are `done`, with the infos of all agents, active or not."""
    steps, worlds = done.nonzero(as_tuple=True)
    by_key: dict[str, list[Tensor]] = defaultdict(list)
    for group, by_position in infos.items():
        for info in by_position.values():
            for name, value in info.items():
                for index, column in enumerate(value[steps, worlds].unbind(1)):
                    element = f"/{index}" if value.shape[-1] > 1 else ""
                    by_key[f"{group}/info/{name}{element}"].append(column.cpu().double())
    totals = {key: torch.stack(agents).sum(0).tolist() for key, agents in by_key.items()}
    for episode, world in enumerate(worlds.tolist()):
        final.add(world, {key: (totals[key][episode], len(by_key[key])) for key in totals})
