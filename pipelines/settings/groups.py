"""Settings that differ between agent groups."""

from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from truestep.components.errors import SetupError, suggest
from truestep.components.user_code import split_reference
from truestep.pipelines.settings.base import RunSettings


class GroupSettings(RunSettings):
    """Lets each agent group be frozen, or change the settings that are in `group_settings`."""

    fixed_settings = frozenset({"frozen"})
    group_settings = frozenset({"frozen", "played_by"})
    earlier_values: ClassVar = {"played_by": None}

    frozen: bool = False
    """Act without learning. Meant for single groups, as in groups: {adversary: {frozen: true}}."""
    played_by: str | None = None
    """For single groups: a function or a VMAS heuristic that plays them, as module:name."""
    groups: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Settings that differ for a group, by its name."""

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        for group, changes in self.groups.items():
            for name in changes:
                if name not in self.group_settings:
                    hint = suggest(name, self.group_settings)
                    raise SetupError(f"groups.{group}: {name!r} cannot be set for a group{hint}")
            if changes.get("played_by") and changes.get("init_from"):
                raise SetupError(f"groups.{group}: played_by has no weights to take from init_from")
            try:
                self.for_group(group)
            except SetupError as error:
                raise SetupError(f"groups.{group}.{error}") from None
        return self

    @property
    def group_changes(self) -> dict[str, dict[str, Any]]:
        return self.groups

    def for_group(self, group: str) -> Self:
        own = self.replace(groups={}, **self.groups.get(group, {}))
        return own if own.played_by is None else own.replace(frozen=True, init_from=None)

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
