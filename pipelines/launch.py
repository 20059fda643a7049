"""A recipe as a command."""

import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from truestep.components.errors import EnvError, SetupError, TruestepError
from truestep.components.errors import Interrupted as Interrupted
from truestep.pipelines.records.origin import recipe, source_of
from truestep.pipelines.records.run_folder import RunFolder, refuse_existing_run
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.settings.flags import EPILOG, Parser, parse_settings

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
        configs = parse_runs(Path(sys.argv[0]).name, config_class, argv)
        train(configs, build)


def parse_runs(
    prog: str, config_class: type[RunSettings], argv: Sequence[str]
) -> list[RunSettings]:
    """The settings of each run that the command line asks for."""
    parser = Parser(prog, config_class.__doc__, EPILOG)
    parser.add_argument(
        "--seeds", type=int, nargs="+", metavar="N", help="one run for each seed, in RUN_DIR/seed-N"
    )
    options, settings = parse_settings(parser, config_class, argv)
    config = config_class(**settings)
    config.resolved().require_trainable()
    if options.seeds is None:
        return [config]
    if "seed" in vars(options) or len(set(options.seeds)) < len(options.seeds):
        raise SetupError("--seeds takes each seed once, and replaces --seed")
    folder = config.run_dir
    return [config.replace(seed=s, run_dir=folder and folder / f"seed-{s}") for s in options.seeds]


def train(configs: Sequence[RunSettings], build: Callable[[Any], Any]) -> None:
    """Train each run in turn. Where the same job was cut off before, go on with what it left."""
    begun = [config for config in configs if _has_begun(config, build)]
    finished = [c for c in begun if RunFolder(c.run_dir or "").status() == "finished"]
    if len(finished) == len(configs) and not _is_restart():
        begun = finished = []  # Nothing is left to do, so the folders are refused as taken.
    if os.environ.get("RANK", "0") == "0":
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
    folder = RunFolder(config.run_dir)
    if not all((folder.path / name).is_file() for name in ("run.json", "config.yaml")):
        return False
    if folder.origin().recipe != source_of(build):
        return False
    own = folder.settings()
    if own["env"].startswith("<"):  # The recipe gave it an environment in Python.
        config = config.for_own_env(own["env"])
    stored, wanted = config.earlier_values | own, config.resolved().to_data()
    for name in config.earlier_values:
        is_older = name not in own or name in folder.implied_settings("earlier")
        if is_older and name not in config.chosen():
            wanted[name] = stored[name]
    return stored == wanted


@contextmanager
def exit_on_error() -> Iterator[None]:
    """One line for what the user can fix. Bad input exits with 2, and a failed run with 1."""
    try:
        yield
    except TruestepError as error:
        if isinstance(error, EnvError) and error.__cause__ and " raised " in str(error):
            traceback.print_exception(error.__cause__)
        print(f"truestep: error: {' '.join(str(error).split())}", file=sys.stderr)
        sys.exit(2 if isinstance(error, SetupError) else 1)
    except KeyboardInterrupt as stop:
        sys.exit(128 + (stop.signal_number if isinstance(stop, Interrupted) else 2))
