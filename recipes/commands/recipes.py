"""Finding the recipe that a command names."""

from collections.abc import Sequence

from truestep.components.errors import SetupError, suggest
from truestep.pipelines.runs.origin import load_recipe
from truestep.pipelines.settings.base import RunSettings
from truestep.recipes.catalog import RECIPES, settings_of


def config_class_of(name: str, commands: Sequence[str] = ()) -> type[RunSettings]:
    if name.endswith(".py"):
        config_class: type[RunSettings] = load_recipe(name).Config
        return config_class
    if name.replace("_", "-") not in RECIPES:
        hint = suggest(name, [*RECIPES, *commands]) or "; see truestep --help"
        kind = "recipe or command" if commands else "recipe"
        raise SetupError(f"there is no {kind} {name!r}{hint}")
    return settings_of(name)
