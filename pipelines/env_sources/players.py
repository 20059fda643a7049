"""The groups that a fixed function plays, which to the others are part of the environment."""

from truestep.components.envs.spaces import Spaces
from truestep.components.errors import SetupError
from truestep.components.policies.fixed import FixedPolicy
from truestep.components.references import load_reference
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.settings.envs import TeamEnvSettings
from truestep.pipelines.settings.groups import GroupSettings


def fixed_player(config: RunSettings, spaces: Spaces) -> FixedPolicy | None:
    """The policy that a group's `played_by` names, or None if it names none."""
    if not isinstance(config, GroupSettings) or config.played_by is None:
        return None
    try:
        player = load_reference(config.played_by)
    except SetupError as error:
        raise SetupError(f"played_by: {error}") from error
    stacked = isinstance(config, TeamEnvSettings) and (config.frame_stack or 1) > 1
    return FixedPolicy(player, spaces, stacked)
