"""Settings that differ between agent groups."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, PrivateAttr, model_validator

from truestep.components.errors import SetupError, suggest
from truestep.components.user_code import split_reference
from truestep.pipelines.settings import usage
from truestep.pipelines.settings.base import RunSettings


class GroupSettings(RunSettings):
    """Lets each agent group be frozen, or change the settings that are in `group_settings`."""

    fixed_settings = frozenset(
        {"frozen", "members", "inactive_rewards", "teams", "self_play", "pool_size"}
    )
    group_settings = frozenset({"frozen", "played_by", "members", "inactive_rewards"})
    earlier_values: ClassVar = {
        "played_by": None,
        "members": None,
        "inactive_rewards": "ignore",
        "teams": {},
        "self_play": {},
        "pool_size": 8,
        "pool_every": None,
    }

    frozen: bool = False
    """Act without learning. Meant for single groups, as in groups: {adversary: {frozen: true}}."""
    played_by: str | Annotated[tuple[str, ...], Field(min_length=1, max_length=100)] | None = None
    """Who plays a group: a function or VMAS heuristic as module:name, a run, or a list of those."""
    members: tuple[str, ...] | None = Field(default=None, min_length=1)
    """For a group of your own: its agents, as in groups: {helpers: {members: [agent_0]}}."""
    inactive_rewards: Literal["count", "ignore"] = "count"
    """Whether the rewards that an agent gets while it is inactive go into its return."""
    groups: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Settings that differ for a group, by its name."""
    teams: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """Groups that cooperate, with one return and one mixer, as in {pair: [speaker, listener]}."""
    self_play: dict[str, str] = Field(default_factory=dict)
    """As {GROUP: OPPONENT}: earlier copies of the group play the opponent."""
    pool_size: PositiveInt = Field(default=8, le=100)
    """With self_play, how many of the latest copies are kept."""
    pool_every: PositiveInt | None = None
    """With self_play, frames between copies; by default a twentieth of the run."""

    _group: str | None = PrivateAttr(default=None)

    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            if usage.is_recording() and name in type(self).group_settings:
                usage.note_read(f"groups.{self._group}.{name}")
            return super().__getattribute__(name)

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        _check_teams(self.teams)
        _check_self_play(self.self_play)
        for group, changes in self.groups.items():
            allowed = self._allowed_for(group)
            for name in changes:
                if name not in allowed:
                    is_known = name in type(self).model_fields
                    hint = ", only for the whole run" if is_known else suggest(name, allowed)
                    raise SetupError(f"groups.{group}: {name!r} cannot be set for a group{hint}")
            try:
                own = self.for_group(group)
            except SetupError as error:
                raise SetupError(f"groups.{group}.{error}") from None
            if own.played_by is not None or group in self.self_play.values():
                _refuse_settings_for_played_group(group, changes)
        return self

    def _allowed_for(self, group: str) -> frozenset[str]:
        return self.group_settings

    def require_groups(self, names: Iterable[str]) -> None:
        """Refuse `teams` and `self_play` that do not fit the environment's groups."""
        names = list(names)
        wanted = {f"teams.{team}": members for team, members in self.teams.items()}
        wanted["self_play"] = (*self.self_play, *self.self_play.values())
        for setting, groups in wanted.items():
            for group in groups:
                if group not in names:
                    hint = suggest(group, names)
                    raise SetupError(f"{setting}: there is no group {group!r}, only {names}{hint}")
        for team in self.teams.keys() & names:
            raise SetupError(f"teams: {team!r} is the name of a group, so the team needs another")
        for group, opponent in self.self_play.items():
            if self.for_group(group).frozen or self.for_group(opponent).played_by is not None:
                raise SetupError(
                    f"self_play: {group!r} must learn, and {opponent!r} can have no played_by"
                )

    def team_of(self, group: str) -> tuple[str, ...]:
        """The groups that cooperate with it, itself among them."""
        return next((members for members in self.teams.values() if group in members), (group,))

    @property
    def players(self) -> tuple[str, ...]:
        """Each entry of `played_by`."""
        return (self.played_by,) if isinstance(self.played_by, str) else self.played_by or ()

    def is_played(self, group: str) -> bool:
        """Whether others play the group, so that it has no policy of its own."""
        return self.for_group(group).played_by is not None or group in self.self_play.values()

    def require_same_parts_as(self, saved: Self) -> None:
        super().require_same_parts_as(saved)
        before, now = ([x for x in own.players if not is_function(x)] for own in (saved, self))
        has_moved = len(before) == len(now) and all(
            old == new or not Path(old).exists() for old, new in zip(before, now, strict=True)
        )
        if not has_moved or len(saved.players) != len(self.players):
            raise SetupError(
                "played_by: checkpoints hold the opponents' weights, so they cannot change on "
                "resume. Start a new run with init_from."
            )

    def require_trainable(self) -> None:
        super().require_trainable()
        if self.members is not None:
            raise SetupError(
                "members belongs to one group, as in groups: {helpers: {members: [agent_0]}}"
            )

    def account_for(self, reads: set[str]) -> None:
        super().account_for(reads)
        for group, changes in self._own_groups().items():
            # What no group reads has been reported for the whole run.
            read_by_others = changes.keys() & {*reads, *self._loop_settings}
            unread = {name for name in read_by_others if f"groups.{group}.{name}" not in reads}
            usage.report_unread(type(self), unread, user=f"the group {group!r}")

    def _own_groups(self) -> dict[str, dict[str, Any]]:
        """Those of `groups` that this recipe's settings apply to."""
        return self.groups

    def _chosen_for_groups(self) -> list[str]:
        return [name for changes in self._own_groups().values() for name in changes]

    @property
    def chosen_members(self) -> dict[str, tuple[str, ...]]:
        """The agents of each group that has `members`."""
        by_group = {group: self.for_group(group).members for group in self.groups}
        return {group: members for group, members in by_group.items() if members is not None}

    @property
    def group_changes(self) -> dict[str, dict[str, Any]]:
        return self.groups

    def for_group(self, group: str) -> Self:
        own = self.replace(groups={}, **self.groups.get(group, {}))
        own.credit_reads_to(group)
        is_played = own.played_by is not None or group in self.self_play.values()
        return own.replace(frozen=True, init_from=None) if is_played else own

    def replace(self, **changes: Any) -> Self:
        changed = super().replace(**changes)
        changed.credit_reads_to(self._group)
        return changed

    def credit_reads_to(self, group: str | None) -> None:
        """Whose settings these are, so that those which the group never reads can be reported."""
        self._group = group

    def _derived(self) -> dict[str, Any]:
        derived = super()._derived()
        if players := tuple(map(_with_full_path, self.players)):
            derived["played_by"] = players[0] if isinstance(self.played_by, str) else players
        if self.self_play and self.pool_every is None:
            derived["pool_every"] = math.ceil((self.total_frames or 200_000) / 20)
        return derived

    def resolved(self) -> Self:
        groups = {group: self._resolved_changes(group) for group in self.groups}
        return super(GroupSettings, self.replace(groups=groups)).resolved()

    def _resolved_changes(self, group: str) -> dict[str, Any]:
        own = self.for_group(group).resolved().to_data()
        return {name: own[name] for name in self.groups[group]}


def is_function(player: str) -> bool:
    """Whether an entry of `played_by` names code, as "module:name" does. Otherwise it is a run."""
    return player.endswith(".py") or (":" in player and player.rpartition(":")[2].isidentifier())


def _with_full_path(player: str) -> str:
    if not is_function(player):
        return str(Path(player).expanduser().resolve())
    reference = split_reference(player)
    return f"{reference[0]}:{reference[1]}" if reference else player


def _check_teams(teams: Mapping[str, Sequence[str]]) -> None:
    members = [group for groups in teams.values() for group in groups]
    for team, groups in teams.items():
        if not groups or not re.fullmatch(r"\w+", team):
            raise SetupError(f"teams: {team!r} needs a name of one word, and at least one group")
    for group in members:
        if members.count(group) > 1:
            raise SetupError(f"teams: the group {group!r} is listed more than once")


def _check_self_play(pairs: Mapping[str, str]) -> None:
    groups = [*pairs, *pairs.values()]
    if len(set(groups)) < len(groups):
        raise SetupError(f"self_play: each group can be named only once, but got {dict(pairs)}")


def _refuse_settings_for_played_group(group: str, changes: Mapping[str, Any]) -> None:
    for name, value in changes.items():
        is_implied = (name, value) in (("frozen", True), ("init_from", None))
        if name not in ("played_by", "members", "inactive_rewards") and not is_implied:
            raise SetupError(
                f"groups.{group}.{name} can have no effect, since others play this group "
                "(played_by or self_play). It has no networks and learns nothing."
            )
