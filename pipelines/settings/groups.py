"""Settings that differ between agent groups."""

from typing import Any, Self

from pydantic import Field, model_validator

from truestep.components.errors import SetupError, suggest
from truestep.pipelines.settings.base import RunSettings


class GroupSettings(RunSettings):
    """Lets each agent group be frozen, or change the settings that are in `group_settings`."""

    fixed_settings = frozenset({"frozen"})
    group_settings = frozenset({"frozen"})

    frozen: bool = False
    """Act without learning. Meant for single groups, as in groups: {adversary: {frozen: true}}."""
    groups: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Settings that differ for a group, by its name."""

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        for group, changes in self.groups.items():
            for name in changes:
                if name not in self.group_settings:
                    hint = suggest(name, self.group_settings)
                    raise SetupError(f"groups.{group}: {name!r} cannot be set for a group{hint}")
            try:
                self.for_group(group)
            except SetupError as error:
                raise SetupError(f"groups.{group}.{error}") from None
        return self

    @property
    def group_changes(self) -> dict[str, dict[str, Any]]:
        return self.groups

    def for_group(self, group: str) -> Self:
        return self.replace(groups={}, **self.groups.get(group, {}))

    def resolved(self) -> Self:
        groups = {}
        for group, changes in self.groups.items():
            own = self.for_group(group).resolved().to_data()
            groups[group] = {name: own[name] for name in changes}
        return super(GroupSettings, self.replace(groups=groups)).resolved()
