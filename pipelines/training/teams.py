"""What a run does for groups that cooperate, and for groups that play their earlier selves."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from truestep.components.envs.spaces import Spaces
from truestep.components.errors import SetupError
from truestep.components.policies.pool import OpponentPool
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.settings.groups import GroupSettings
from truestep.pipelines.training.learner import Learner


class Teams:
    """A team's return is the mean over the agents of all its groups."""

    def __init__(self, config: RunSettings, spaces: Mapping[str, Spaces]) -> None:
        teams = config.teams if isinstance(config, GroupSettings) else {}
        self._sizes = {
            team: {group: spaces[group].agents or 1 for group in groups}
            for team, groups in teams.items()
        }

    def scored_as(self, group: str) -> str:
        """Its team if it has one, and else the group itself."""
        return next((team for team, sizes in self._sizes.items() if group in sizes), group)

    def with_returns(self, returns: Mapping[str, Any], key: str = "") -> dict[str, Any]:
        """The groups' returns, under their names followed by `key`, and those of the teams."""
        joined = dict(returns)
        for team, sizes in self._sizes.items():
            own = [(returns[group + key], size) for group, size in sizes.items()]
            is_known = all(value is not None for value, _ in own)
            agents = sum(sizes.values())
            joined[team + key] = sum(x * size for x, size in own) / agents if is_known else None
        return joined


class SelfPlay:
    """Fills the pool of each opponent with copies of the group that it plays against."""

    def __init__(
        self, config: RunSettings, learners: Mapping[str, Learner], spaces: Mapping[str, Spaces]
    ) -> None:
        self._pairs: list[tuple[nn.Module, OpponentPool]] = []
        if not isinstance(config, GroupSettings) or not config.self_play:
            return
        self._every = config.pool_every or 1
        for group, opponent in config.self_play.items():
            actor, pool = learners[group].actor, learners[opponent].actor
            if not isinstance(pool, OpponentPool):
                raise SetupError("self_play: this recipe must call parts.make_player")
            if not spaces[group].fits(spaces[opponent]):
                raise SetupError(
                    f"self_play: {group!r} cannot play {opponent!r}: it has "
                    f"{spaces[group].misfit(spaces[opponent])}"
                )
            pool.make_room(actor, config.pool_size)
            self._pairs.append((actor, pool))

    def advance(self, frames_before: int, frames: int) -> None:
        for actor, pool in self._pairs:
            if frames // self._every > frames_before // self._every:
                pool.add(actor)
