"""The parts that a user gives to a recipe with agent groups."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from torch import nn

from truestep.components import SetupError
from truestep.components.envs.spaces import Spaces
from truestep.components.errors import suggest
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.settings.groups import GroupSettings

T = TypeVar("T")
PerGroup: TypeAlias = T | dict[str, T] | None
"""One part for all groups, or parts by group name."""


@dataclass
class Roster:
    """What the learner of one group may need to know about all groups, by their names.

    Attributes:
        swaps: The parts that the user gave for each.
        actors: What a centralised critic asks for a group's next action.
        explorers: The collector's policies, for the off-policy groups.
        teams: By a team's groups, whatever their learners share.
    """

    spaces: Mapping[str, Spaces]
    swaps: Mapping[str, Mapping[str, Any]]
    actors: dict[str, Any] = field(default_factory=dict)
    explorers: dict[str, Any] = field(default_factory=dict)
    teams: dict[tuple[str, ...], Any] = field(default_factory=dict)


def swaps_by_group(
    config: GroupSettings,
    groups: Iterable[str],
    *,
    acting: Mapping[str, Any],
    learning: Mapping[str, Any],
) -> dict[str, dict[str, Any]]:
    """Each group's parts, by the argument of `build` that gave them. None may go unused.

    Args:
        acting: The arguments that a frozen group needs too.
        learning: Those that only a group that learns has a use for.
    """
    given = {**acting, **learning}
    groups = list(groups)
    by_group(groups, groups=config.groups)  # Only to refuse a name that is no group's.
    swaps = by_group(groups, **given)
    config.require_groups(swaps)
    played = list(filter(config.is_played, swaps))
    for argument, part in given.items():
        for name in played:
            is_meant_for_it = isinstance(part, dict) or len(played) == len(swaps)
            if is_meant_for_it and swaps[name][argument] is not None:
                raise SetupError(
                    f"{argument}: a function plays the group {name!r}, so it needs none"
                )
    _refuse_parts_for_frozen_groups(config, **learning)
    return swaps


def _refuse_parts_for_frozen_groups(config: GroupSettings, **parts: Any) -> None:
    """Parts that only learning uses cannot be given by name to a group that does not learn."""
    for argument, by_group in parts.items():
        if isinstance(by_group, dict):
            for group, part in by_group.items():
                if part is not None and config.for_group(group).frozen:
                    raise SetupError(f"{argument}: the group {group!r} is frozen, and needs none")


def by_group(names: Iterable[str], **parts: Any) -> dict[str, dict[str, Any]]:
    """Each group's parts, from arguments that give one part for all groups or a dict by group."""
    names = list(names)
    for argument, part in parts.items():
        unknown = [name for name in part if name not in names] if isinstance(part, dict) else []
        if unknown:
            hint = suggest(unknown[0], names)
            raise SetupError(f"{argument}: there is no group {unknown[0]!r}, only {names}{hint}")
        if isinstance(part, nn.Module) and len(names) > 1:
            raise SetupError(
                f"{argument}: groups cannot share one module; pass a function or a dict"
            )
    return {
        name: {
            key: part.get(name) if isinstance(part, dict) else part for key, part in parts.items()
        }
        for name in names
    }


def counts_inactive(config: RunSettings) -> bool:
    """Whether returns go on while an agent is inactive."""
    return isinstance(config, GroupSettings) and config.inactive_rewards == "count"
