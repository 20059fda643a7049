"""Sorting agents into named groups. This module imports no torch, so env workers stay light."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from truestep.components.envs.spaces import RESERVED_NAMES

# A group's name is a key at the root of a batch and of its specs, beside these.
TAKEN = frozenset({"next", "collector", "done", "terminated", "truncated", *RESERVED_NAMES})


def group_agents(
    names: Sequence[str], kinds: Sequence[object], taken: Collection[str] = TAKEN
) -> dict[str, list[int]]:
    """The indices of each group's agents.

    Agents of equal kinds, whose names differ only in a final number, form a group.
    """
    prefixes = [re.sub(r"[_ ]?\d+$", "", name) or "agent" for name in names]
    if set(prefixes) == {"agent"}:
        prefixes = ["agents"] * len(names)  # As TorchRL and BenchMARL call a lone group.
    wanted = []
    for prefix, kind in zip(prefixes, kinds, strict=True):
        namesakes = [i for i, other in enumerate(prefixes) if other == prefix]
        alike = [i for i in namesakes if kinds[i] == kind]
        wanted.append(re.sub(r"\W+", "_", prefix if alike == namesakes else names[alike[0]]))

    # A name that is taken, by a key or by agents of another kind, gains underscores until free.
    members: dict[str, list[int]] = defaultdict(list)
    for index, (name, kind) in enumerate(zip(wanted, kinds, strict=True)):
        while name in taken or (name in members and kinds[members[name][0]] != kind):
            name += "_"
            while name in wanted:
                name += "_"
        members[name].append(index)
    return dict(members)
