"""Groups that another recipe trains, as in `groups: {predators: {recipe: maddpg}}`."""

from typing import Any, Self, cast

from truestep.components.errors import SetupError, suggest
from truestep.pipelines.runs.origin import bundled_module
from truestep.pipelines.settings import usage
from truestep.pipelines.settings.envs import TeamEnvSettings
from truestep.pipelines.settings.groups import GroupSettings
from truestep.pipelines.settings.loops import OnPolicyLoopSettings

_OF_THE_RUN = TeamEnvSettings.model_fields.keys() - {"init_from"}
_OF_THE_RUN |= {"teams", "self_play", "pool_size", "pool_every"}
_OF_COLLECTION = {"groups", "frames_per_batch", "frames_per_iteration", "collection_steps"}


class RecipePerGroup(GroupSettings):
    """A group with a `recipe` starts from that recipe's defaults and preset.

    It then takes the run's environment and length, any other setting that was given for the run and
    that its recipe has too, and last its own.
    """

    def recipe_of(self, group: str) -> str | None:
        """None if the run's own recipe trains the group."""
        return self.groups.get(group, {}).get("recipe")

    @property
    def has_other_recipes(self) -> bool:
        return any(map(self.recipe_of, self.groups))

    def _settings_class(self, group: str) -> type["RecipePerGroup"]:
        recipes = bundled_module("catalog").RECIPES  # By name, since it is made of these settings.
        name = str(self.recipe_of(group))
        for_teams: dict[str, type[RecipePerGroup]] = {
            key: own for key, own in recipes.items() if issubclass(own, RecipePerGroup)
        }
        if name not in for_teams:
            hint = suggest(name, for_teams) or f"; there are {list(for_teams)}"
            raise SetupError(f"groups.{group}.recipe: {name!r} is no recipe for teams{hint}")
        return for_teams[name]

    def _allowed_for(self, group: str) -> frozenset[str]:
        if "recipe" not in self.groups[group]:
            return self.group_settings | {"recipe"}
        names = self._settings_class(group).model_fields.keys()
        return frozenset(names - _OF_THE_RUN - _OF_COLLECTION) | {"recipe"}

    def for_group(self, group: str) -> Self:
        if self.recipe_of(group) is None:
            return super().for_group(group)
        kind = self._settings_class(group)
        values = {
            name: value
            for name, value in self
            if name in kind.model_fields.keys() - _OF_COLLECTION
            and (name in _OF_THE_RUN or (value is not None and self.was_given(name)))
        }
        if issubclass(kind, OnPolicyLoopSettings):
            values["frames_per_batch"] = self.iteration_frames
        else:
            values |= {"frames_per_iteration": self.iteration_frames, "collection_steps": 1}
        changes = {name: value for name, value in self.groups[group].items() if name != "recipe"}
        return cast(Self, kind(**values | changes).for_group(group))

    def _resolved_changes(self, group: str) -> dict[str, Any]:
        if self.recipe_of(group) is None:
            return super()._resolved_changes(group)
        # All but those that it shares with the run, so that a stored run outlives changes to the
        # recipe's defaults, and a change to a shared setting still reaches the group.
        own = self.for_group(group).resolved().to_data()
        of_the_run = self.replace(groups={}).resolved().to_data()
        shared = {name for name, x in of_the_run.items() if x is not None and own.get(name) == x}
        kept = (self._allowed_for(group) - shared) | self.groups[group].keys()
        return {"recipe": self.recipe_of(group)} | {k: v for k, v in own.items() if k in kept}

    def _own_groups(self) -> dict[str, dict[str, Any]]:
        return {group: own for group, own in self.groups.items() if not self.recipe_of(group)}

    def account_for(self, reads: set[str]) -> None:
        for group in filter(self.recipe_of, self.groups):
            own = self.for_group(group)
            reads = reads | set(own._loop_settings)
            unread = (set(own.chosen()) & self._allowed_for(group)) - reads
            usage.report_unread(type(own), unread - {"init_from"}, user=f"the group {group!r}")
        super().account_for(reads)

    def require_same_parts_as(self, saved: Self) -> None:
        for group in {*self.groups, *saved.groups}:
            if self.recipe_of(group) != saved.recipe_of(group):
                raise SetupError(f"groups.{group}.recipe cannot change on resume")
        super().require_same_parts_as(saved)
