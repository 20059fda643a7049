"""`truestep RECIPE`."""

from collections.abc import Sequence

from truestep.pipelines.launch import parse_runs, train
from truestep.pipelines.records.origin import load_recipe
from truestep.recipes.commands.recipes import config_class_of


def main(name: str, argv: Sequence[str], commands: Sequence[str]) -> None:
    parse_runs(f"truestep {name}", config_class_of(name, commands), argv)
    recipe = load_recipe(name)
    train(parse_runs(f"truestep {name}", recipe.Config, argv), recipe.build)
