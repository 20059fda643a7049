"""`truestep grid`."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from truestep.pipelines.cli.flags import Parser, parse_own_flags, parse_settings
from truestep.pipelines.experiments.grid.folders import train_grid
from truestep.pipelines.experiments.grid.plan import expand
from truestep.pipelines.experiments.grid.runner import Options
from truestep.pipelines.settings.files import read_settings
from truestep.recipes.commands.recipes import config_class_of

_EPILOG = """A grid file is a settings file with one more key, as in `grid: {recipe: [mappo, ippo],
seed: [0, 1, 2]}`. Any other flag is a setting for every run, and beats the file."""


def main(argv: Sequence[str]) -> None:
    """Train every combination in a file. The same command goes on with a stopped grid."""
    parser = Parser("truestep grid", main.__doc__, _EPILOG)
    parser.add_argument("file", type=Path, help="the grid file, before any settings")
    parser.add_argument("--run-dir", type=Path, help="the folder for its runs [runs/FILE]")
    Options.add_flags(parser)
    flags, rest = parse_own_flags(parser, argv)
    options = Options.from_flags(flags)

    @functools.cache
    def flags_for(recipe: str) -> dict[str, Any]:
        settings_parser = Parser(f"truestep grid, for {recipe},", None)
        Options.add_flags(settings_parser)  # So that a misspelt one is recognised.
        return parse_settings(settings_parser, config_class_of(recipe), rest)[1]

    runs = expand(read_settings(flags.file), config_class_of, flags_for)
    train_grid(runs, flags.run_dir or Path("runs", flags.file.stem), config_class_of, options)
