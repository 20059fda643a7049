"""`truestep resume`."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from truestep.components.errors import SetupError
from truestep.pipelines.cli.flags import EPILOG, Parser, parse_own_flags, parse_settings
from truestep.pipelines.experiments.grid.folders import holds_runs, resume_all
from truestep.pipelines.experiments.grid.runner import Options
from truestep.pipelines.runs.run_folder import RunFolder
from truestep.pipelines.settings.base import RunSettings
from truestep.recipes.commands.recipes import config_class_of
from truestep.recipes.settings import Settings


def main(argv: Sequence[str]) -> None:
    """Go on with a run, or a folder of runs, from the last checkpoints. Settings given here win."""
    parser = Parser("truestep resume", main.__doc__, EPILOG)
    parser.add_argument("run", help="the folder, before any settings")
    Options.add_flags(parser)
    folder = Path(argv[0]).expanduser() if argv and argv[0][:1] != "-" else None
    if folder is not None and holds_runs(folder):
        _resume_several(folder, parser, argv)
        return
    recipe = None if folder is None else RunFolder(folder).origin().recipe
    flags, changes = parse_settings(parser, config_class_of(recipe) if recipe else Settings, argv)
    if Options.from_flags(flags) != Options():
        raise SetupError(
            f"--parallel, --dry-run and --address are for a folder of runs, but {flags.run} is one"
            " run's"
        )

    from truestep.pipelines import resume

    resume(flags.run, **changes).run()


def _resume_several(folder: Path, parser: Parser, argv: Sequence[str]) -> None:
    flags, rest = parse_own_flags(parser, argv)

    @functools.cache
    def changes_for(config_class: type[RunSettings]) -> dict[str, Any]:
        return parse_settings(Parser(parser.prog, None), config_class, rest)[1]

    resume_all(folder, config_class_of, changes_for if rest else None, Options.from_flags(flags))
