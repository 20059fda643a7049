"""Settings that differ between agent groups."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from truestep.components.errors import SetupError, suggest
from truestep.components.user_code import split_reference
from truestep.pipelines.settings import usage
from truestep.pipelines.settings.base import RunSettings


class GroupSettings(RunSettings):
    """Lets each agent group be frozen, or change the settings that are in `group_settings`."""

    fixed_settings = frozenset({"frozen", "members", "inactive_rewards"})
    group_settings = frozenset({"frozen", "played_by", "members", "inactive_rewards"})
    earlier_values: ClassVar = {"played_by": None, "members": None, "inactive_rewards": "ignore"}

    frozen: bool = False
    """Act without learning. Meant for single groups, as in groups: {adversary: {frozen: true}}."""
    played_by: str | None = None
    """A function or a VMAS heuristic, as module:name, that plays a group, or else all agents."""
    members: tuple[str, ...] | None = Field(default=None, min_length=1)
    """For a group of your own: its agents, as in groups: {helpers: {members: [agent_0]}}."""
    inactive_rewards: Literal["count", "ignore"] = "count"
    """Whether the rewards that an agent gets while it is inactive go into its return."""
    groups: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Settings that differ for a group, by its name."""

    _group: str | None = PrivateAttr(default=None)

    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            if usage.is_recording() and name in type(self).group_settings:
                usage.note_read(f"groups.{self._group}.{name}")
            return super().__getattribute__(name)

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        for group, changes in self.groups.items():
            for name in changes:
                if name not in self.group_settings:
                    hint = suggest(name, self.group_settings)
                    raise SetupError(f"groups.{group}: {name!r} cannot be set for a group{hint}")
            try:
                own = self.for_group(group)
            except SetupError as error:
                raise SetupError(f"groups.{group}.{error}") from None
            if own.played_by is not None:
                _refuse_settings_for_played_group(group, changes)
        return self

    def require_trainable(self) -> None:
        super().require_trainable()
        if self.members is not None:
            raise SetupError(
                "members belongs to one group, as in groups: {helpers: {members: [agent_0]}}"
            )

    def account_for(self, reads: set[str]) -> None:
        super().account_for(reads)
        for group, changes in self.groups.items():
            # What no group reads has been reported for the whole run.
            read_by_others = changes.keys() & {*reads, *self._loop_settings}
            unread = {name for name in read_by_others if f"groups.{group}.{name}" not in reads}
            usage.report_unread(type(self), unread, user=f"the group {group!r}")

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
        return own if own.played_by is None else own.replace(frozen=True, init_from=None)

    def replace(self, **changes: Any) -> Self:
        changed = super().replace(**changes)
        changed.credit_reads_to(self._group)
        return changed

    def credit_reads_to(self, group: str | None) -> None:
        """Whose settings these are, so that those which the group never reads can be reported."""
        self._group = group

    def _derived(self) -> dict[str, Any]:
        derived = super()._derived()
        if self.played_by is not None and (reference := split_reference(self.played_by)):
            derived["played_by"] = f"{reference[0]}:{reference[1]}"
        return derived

    def resolved(self) -> Self:
        groups = {}
        for group, changes in self.groups.items():
            own = self.for_group(group).resolved().to_data()
            groups[group] = {name: own[name] for name in changes}
        return super(GroupSettings, self.replace(groups=groups)).resolved()


def _refuse_settings_for_played_group(group: str, changes: Mapping[str, Any]) -> None:
    for name, value in changes.items():
        is_implied = (name, value) in (("frozen", True), ("init_from", None))
        if name not in ("played_by", "members", "inactive_rewards") and not is_implied:
            raise SetupError(
                f"groups.{group}.{name} can have no effect, since a function plays this group "
                "(played_by). It has no networks and learns nothing."
            )
