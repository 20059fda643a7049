"""The policies of groups that do not have one of their own."""

from typing import Any

from truestep.components.envs.spaces import Spaces
from truestep.components.policies.fixed import FixedPolicy
from truestep.components.policies.pool import OpponentPool
from truestep.pipelines.env_sources import fixed_player
from truestep.pipelines.saved_runs.policies import open_opponent
from truestep.pipelines.settings.groups import GroupSettings, is_function
from truestep.pipelines.training.run import Run


def make_player(run: Run, config: GroupSettings, name: str, spaces: Spaces) -> Any:
    """What a group's `played_by` or the run's `self_play` asks for, or else None."""
    if name in config.self_play.values():
        return OpponentPool(spaces).to(run.device)  # The pipeline fills it.
    members = [
        fixed_player(config.replace(played_by=player), spaces)
        if is_function(player)
        else open_opponent(player, name, spaces)
        for player in config.players
    ]
    if not members or (len(members) == 1 and isinstance(members[0], FixedPolicy)):
        return members[0] if members else None
    return OpponentPool(spaces, filter(None, members)).to(run.device)
