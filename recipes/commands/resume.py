"""`truestep resume`."""

from collections.abc import Sequence

from truestep.pipelines.records.run_folder import RunFolder
from truestep.pipelines.settings.flags import EPILOG, Parser, parse_settings
from truestep.recipes.commands.recipes import config_class_of
from truestep.recipes.settings import Settings


def main(argv: Sequence[str]) -> None:
    """Go on with a run from its last good checkpoint. Settings given here win."""
    parser = Parser("truestep resume", main.__doc__, EPILOG)
    parser.add_argument("run", help="the run's folder, before any settings")
    recipe = RunFolder(argv[0]).origin().recipe if argv and argv[0][:1] != "-" else None
    options, changes = parse_settings(parser, config_class_of(recipe) if recipe else Settings, argv)

    from truestep.pipelines import resume

    resume(options.run, **changes).run()
