"""Sorting the agents of a VMAS scenario into named groups."""

from typing import Any

from gymnasium import Space, spaces

from truestep.components.envs.agent_groups import Members, group_agents
from truestep.components.envs.spaces import Spaces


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
    """The Gymnasium twin of a space of the old gym."""
    if hasattr(old, "spaces"):
        return spaces.Dict([(key, _space(part)) for key, part in old.spaces.items()])
    if hasattr(old, "nvec"):
        return spaces.MultiDiscrete(old.nvec)
    return spaces.Discrete(old.n) if hasattr(old, "n") else spaces.Box(old.low, old.high)
