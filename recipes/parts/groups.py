"""The parts that a user gives to a recipe with agent groups."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

from truestep.components import SetupError
from truestep.pipelines.groups import by_group
from truestep.pipelines.settings.groups import GroupSettings
from truestep.recipes.parts.losses import refuse_parts_for_frozen_groups

T = TypeVar("T")
PerGroup: TypeAlias = T | dict[str, T] | None
"""One part for all groups, or parts by group name."""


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
    swaps = by_group(groups, groups=config.groups, **given)
    played = [name for name in swaps if config.for_group(name).played_by is not None]
    for argument, part in given.items():
        for name in played:
            is_meant_for_it = isinstance(part, dict) or len(played) == len(swaps)
            if is_meant_for_it and swaps[name][argument] is not None:
                raise SetupError(
                    f"{argument}: a function plays the group {name!r}, so it needs none"
                )
    refuse_parts_for_frozen_groups(config, **learning)
    return swaps
