"""Sorting agents into named groups. This module imports no torch, so env workers stay light."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from truestep.components.envs.spaces import RESERVED_NAMES
from truestep.components.errors import SetupError, suggest

# A group's name is a key at the root of a batch and of its specs, beside these.
TAKEN = frozenset({"next", "collector", "done", "terminated", "truncated", *RESERVED_NAMES})


Members = Mapping[str, Sequence[str]]
"""The names of the agents in each of the groups that a user has put together."""


def group_agents(
    names: Sequence[str],
    kinds: Sequence[object],
    chosen: Members | None = None,
    taken: Collection[str] = TAKEN,
) -> dict[str, list[int]]:
    """The indices of each group's agents.

    Agents of equal kinds, whose names differ only in a final number, form a group. Those in
    `chosen` are then moved to the groups that it names.
    """
    groups = _by_name(names, kinds, taken)
    moved: dict[int, str] = {}
    for group, members in (chosen or {}).items():
        if group in taken or not re.fullmatch(r"\w+", group):
            raise SetupError(f"groups: {group!r} cannot be the name of a group; choose another")
        for index in _indices(group, members, names, kinds):
            if moved.setdefault(index, group) != group:
                raise SetupError(f"groups: {names[index]} is in both {moved[index]} and {group}")
    result: dict[str, list[int]] = {}
    usual = {index: group for group, members in groups.items() for index in members}
    for index, group in sorted((usual | moved).items()):
        if index not in moved and group in moved.values():
            raise SetupError(
                f"groups.{group}.members leaves out {names[index]}, whose group has that name "
                "too. List it, or give the new group another name."
            )
        result.setdefault(group, []).append(index)
    return result


def _indices(
    group: str, members: Sequence[str], names: Sequence[str], kinds: Sequence[object]
) -> list[int]:
    for member in members:
        if member not in names:
            raise SetupError(
                f"groups.{group}.members: there is no agent {member!r}, only {list(names)}"
                f"{suggest(member, names)}"
            )
        if kinds[names.index(member)] != kinds[names.index(members[0])]:
            raise SetupError(f"groups.{group}.members: {members[0]} and {member} differ in spaces")
    return [index for index, name in enumerate(names) if name in members]


def _by_name(
    names: Sequence[str], kinds: Sequence[object], taken: Collection[str]
) -> dict[str, list[int]]:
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
