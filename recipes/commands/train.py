"""`truestep RECIPE`."""

from collections.abc import Sequence

from truestep.pipelines.cli.launch import parse_runs, train_as_told
from truestep.pipelines.runs.origin import load_recipe
from truestep.recipes.commands.recipes import config_class_of


def main(name: str, argv: Sequence[str], commands: Sequence[str]) -> None:
    parse_runs(f"truestep {name}", config_class_of(name, commands), argv)  # Before torch loads.
    recipe = load_recipe(name)
    train_as_told(f"truestep {name}", recipe.Config, recipe.build, argv)
