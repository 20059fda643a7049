"""A recipe as a command."""

import contextlib
import logging
import os
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO, cast

from truestep.components.errors import EnvError, SetupError, TruestepError
from truestep.components.errors import Interrupted as Interrupted
from truestep.pipelines.cli.flags import EPILOG, Parser, parse_settings
from truestep.pipelines.experiments.grid.folders import train_grid
from truestep.pipelines.experiments.grid.jobs import Recipe
from truestep.pipelines.experiments.grid.matching import Wanted
from truestep.pipelines.experiments.grid.plan import PlannedRun, require_few_runs
from truestep.pipelines.experiments.grid.runner import Options, has_ranks, is_first_rank
from truestep.pipelines.runs.origin import Origin, recipe, source_of
from truestep.pipelines.runs.run_folder import RunFolder, new_run_path, refuse_existing_run
from truestep.pipelines.runs.stored_run import StoredRun
from truestep.pipelines.runs.wording import short_env_name
from truestep.pipelines.settings.base import RunSettings

_logger = logging.getLogger("truestep")

_RESTART_COUNTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")


def main(
    config_class: type[RunSettings],
    build: Callable[[Any], Any],
    argv: Sequence[str] | None = None,
) -> None:
    """Train with the settings on the command line."""
    with exit_on_error():
        argv = sys.argv[1:] if argv is None else argv
        train_as_told(Path(sys.argv[0]).name, config_class, build, argv)


def train_as_told(
    prog: str, config_class: type[RunSettings], build: Callable[[Any], Any], argv: Sequence[str]
) -> None:
    """Train the run that a command line asks for, or with `--seeds` a grid of them."""
    flags, settings = _parse(prog, config_class, argv)
    config = config_class(**settings)
    if flags.seeds is None or (has_ranks() and config.run_dir is None):
        train(parse_runs(prog, config_class, argv), build)
        return
    source = source_of(build)
    settings.pop("run_dir", None)
    runs = [PlannedRun(f"seed-{seed}", source, settings | {"seed": seed}) for seed in flags.seeds]
    folder = config.run_dir or new_run_path(Origin(source).name, short_env_name(config.env))
    try:
        train_grid(runs, folder, Recipe(config_class, build), Options.from_flags(flags))
    finally:
        if config.run_dir is None and not any(folder.iterdir()):
            os.removedirs(folder)


def parse_runs(
    prog: str, config_class: type[RunSettings], argv: Sequence[str]
) -> list[RunSettings]:
    """The settings of each run that the command line asks for."""
    flags, settings = _parse(prog, config_class, argv)
    config = config_class(**settings)
    config.resolved().require_trainable()
    if flags.seeds is None:
        return [config]
    folder = config.run_dir
    return [config.replace(seed=s, run_dir=folder and folder / f"seed-{s}") for s in flags.seeds]


def _parse(
    prog: str, config_class: type[RunSettings], argv: Sequence[str]
) -> tuple[Namespace, dict[str, Any]]:
    parser = Parser(prog, config_class.__doc__, EPILOG)
    parser.add_argument(
        "--seeds", type=int, nargs="+", metavar="N", help="one run for each seed, in RUN_DIR/seed-N"
    )
    Options.add_flags(parser, cluster=False)
    flags, settings = parse_settings(parser, config_class, argv)
    if Options.from_flags(flags) != Options() and flags.seeds is None:
        raise SetupError("--parallel and --dry-run are for several runs, so they need --seeds")
    if flags.seeds is not None:
        if "seed" in vars(flags) or len(set(flags.seeds)) < len(flags.seeds):
            raise SetupError("--seeds takes each seed once, and replaces --seed")
        require_few_runs(len(flags.seeds))
    return flags, settings


def train(configs: Sequence[RunSettings], build: Callable[[Any], Any]) -> None:
    """Train each run in turn. Where the same job was cut off before, resume what it left."""
    begun = [config for config in configs if _has_begun(config, build)]
    finished = [c for c in begun if RunFolder(c.run_dir or "").status() == "finished"]
    if len(finished) == len(configs) and not _is_restart():
        begun = finished = []  # Nothing is left to do, so the folders are refused as taken.
    if is_first_rank():
        for config in configs[1:]:
            if config.run_dir is not None and config not in begun:
                refuse_existing_run(config.run_dir)
    for config in configs:
        if config in finished:
            continue
        if config in begun:
            from truestep.pipelines.saved_runs import resume

            resume(config.run_dir or "", build=recipe(build), config_class=type(config)).run()
        else:
            if config.run_dir is None and _is_restart():
                _logger.warning("The job was restarted, but without a run_dir it starts afresh.")
            recipe(build)(config).run()


def _is_restart() -> bool:
    return any(os.environ.get(name, "0") != "0" for name in _RESTART_COUNTS)


def _has_begun(config: RunSettings, build: Callable[[Any], Any]) -> bool:
    """Whether its folder holds a run of the same recipe, with the same settings."""
    if config.run_dir is None:
        return False
    folder = config.run_dir.expanduser()
    if not all((folder / name).is_file() for name in ("run.json", "config.yaml")):
        return False
    return not Wanted(source_of(build), config).differences_from(StoredRun.read(folder))


@contextmanager
def exit_on_error() -> Iterator[None]:
    """One line for what the user can fix. Bad input exits with 2, and a failed run with 1."""
    try:
        with contextlib.redirect_stdout(cast(TextIO, _Output(sys.stdout))):
            yield
    except TruestepError as error:
        if isinstance(error, EnvError) and error.__cause__ and " raised " in str(error):
            traceback.print_exception(error.__cause__)
        print(f"truestep: error: {' '.join(str(error).split())}", file=sys.stderr)
        sys.exit(2 if isinstance(error, SetupError) else 1)
    except KeyboardInterrupt as stop:
        sys.exit(128 + (stop.signal_number if isinstance(stop, Interrupted) else 2))


class _Output:
    """Once its reader has gone, as `head` does, a command does the rest of its work in silence."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
        return len(text)
