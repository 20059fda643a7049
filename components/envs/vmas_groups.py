"""Sorting the agents of a VMAS scenario into named groups."""

import re
from collections import defaultdict
from typing import Any

from gymnasium import Space, spaces

from truestep.components.envs.batched import DONE_KEYS
from truestep.components.envs.spaces import RESERVED_NAMES, Spaces

# A group's name is a key at the root of a batch and of its specs, beside these.
_TAKEN = frozenset({"next", "collector", *DONE_KEYS, *RESERVED_NAMES})


def find_groups(simulator: Any) -> tuple[dict[str, list[int]], dict[str, Spaces]]:
    """The indices of each group's agents, and its spaces."""
    names = [agent.name for agent in simulator.agents]
    prefixes = [re.sub(r"[_ ]?\d+$", "", name) or "agent" for name in names]
    if set(prefixes) == {"agent"}:
        prefixes = ["agents"] * len(names)  # As TorchRL and BenchMARL call a lone group.
    kinds = [
        (_space(observation), _space(action))
        for observation, action in zip(
            simulator.observation_space, simulator.action_space, strict=True
        )
    ]
    wanted = []
    for prefix, kind in zip(prefixes, kinds, strict=True):
        namesakes = [i for i, other in enumerate(prefixes) if other == prefix]
        alike = [i for i in namesakes if kinds[i] == kind]
        wanted.append(re.sub(r"\W+", "_", prefix if alike == namesakes else names[alike[0]]))

    # A name that is taken, by a key or by agents with other spaces, gains underscores until free.
    members: dict[str, list[int]] = defaultdict(list)
    for index, (name, kind) in enumerate(zip(wanted, kinds, strict=True)):
        while name in _TAKEN or (name in members and kinds[members[name][0]] != kind):
            name += "_"
            while name in wanted:
                name += "_"
        members[name].append(index)
    groups = {name: Spaces(*kinds[own[0]], agents=len(own)) for name, own in members.items()}
    return dict(members), groups


def _space(old: Any) -> Space[Any]:
    """The Gymnasium twin of a space of the old gym."""
    if hasattr(old, "spaces"):
        return spaces.Dict([(key, _space(part)) for key, part in old.spaces.items()])
    if hasattr(old, "nvec"):
        return spaces.MultiDiscrete(old.nvec)
    return spaces.Discrete(old.n) if hasattr(old, "n") else spaces.Box(old.low, old.high)
