"""The `truestep` command. Torch is imported only once the arguments are known to be good."""

import sys
from collections.abc import Callable, Sequence

from truestep import __version__
from truestep.pipelines.cli import compare
from truestep.pipelines.cli.commands import check, crossplay, evaluate, export
from truestep.pipelines.cli.launch import exit_on_error
from truestep.recipes.catalog import RECIPES, settings_of
from truestep.recipes.commands import copy, grid, resume, train, tune


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    with exit_on_error():
        if not words or words[0] in ("-h", "--help"):
            print(_help())
        elif words[0] == "--version":
            print(f"truestep {__version__}")
        elif words[0] in _COMMANDS:
            _COMMANDS[words[0]](words[1:])
        else:
            train(words[0], words[1:], list(_COMMANDS))


def _help() -> str:
    def listed(entries: dict[str, str | None]) -> str:
        return "\n".join(f"  {name:22}{text}" for name, text in entries.items())

    recipes = {name: settings_of(name).__doc__ for name in RECIPES}
    return (
        "usage: truestep RECIPE [--SETTING VALUE ...]\n       truestep COMMAND ...\n\n"
        f"recipes:\n{listed(recipes | {'FILE.py': 'A recipe of your own.'})}\n\n"
        f"commands:\n{listed({name: command.__doc__ for name, command in _COMMANDS.items()})}\n\n"
        "Add --help to any of them for its options."
    )


_COMMANDS: dict[str, Callable[[Sequence[str]], None]] = {
    "grid": grid,
    "resume": resume,
    "eval": evaluate,
    "export": export,
    "crossplay": crossplay,
    "compare": compare.main,
    "check": check,
    "tune": tune,
    "copy": copy,
}
