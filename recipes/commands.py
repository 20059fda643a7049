"""The commands of `truestep` that need a recipe. A function's docstring is its line of help."""

import functools
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from truestep import pipelines
from truestep.components.errors import SetupError, suggest
from truestep.pipelines.cli.flags import EPILOG, Parser, parse_own_flags, parse_settings
from truestep.pipelines.cli.launch import parse_runs, train_as_told
from truestep.pipelines.experiments.grid.folders import holds_runs, resume_all, train_grid
from truestep.pipelines.experiments.grid.plan import expand
from truestep.pipelines.experiments.grid.runner import Options
from truestep.pipelines.experiments.tune.space import SearchSpace
from truestep.pipelines.experiments.tune.tuner import SEARCHERS, Sweep
from truestep.pipelines.runs.origin import load_recipe
from truestep.pipelines.runs.run_folder import RunFolder
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.settings.files import read_settings
from truestep.recipes.catalog import RECIPES, config_class_of, source_to_copy
from truestep.recipes.settings import Settings


def train(name: str, argv: Sequence[str], commands: Sequence[str]) -> None:
    parse_runs(f"truestep {name}", config_class_of(name, commands), argv)  # Before torch loads.
    recipe = load_recipe(name)
    train_as_told(f"truestep {name}", recipe.Config, recipe.build, argv)


def resume(argv: Sequence[str]) -> None:
    """Resume a run, or a folder of runs. Settings given here win."""
    parser = Parser("truestep resume", resume.__doc__, EPILOG)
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

    pipelines.resume(flags.run, **changes).run()


def _resume_several(folder: Path, parser: Parser, argv: Sequence[str]) -> None:
    flags, rest = parse_own_flags(parser, argv)

    @functools.cache
    def changes_for(config_class: type[RunSettings]) -> dict[str, Any]:
        return parse_settings(Parser(parser.prog, None), config_class, rest)[1]

    resume_all(folder, config_class_of, changes_for if rest else None, Options.from_flags(flags))


_GRID_EPILOG = """A grid file is a settings file with one more key, as in `grid: {recipe:
[mappo, ippo], seed: [0, 1, 2]}`. Any other flag is a setting for every run, and beats the
file."""


def grid(argv: Sequence[str]) -> None:
    """Train every combination in a file. The same command resumes a stopped grid."""
    parser = Parser("truestep grid", grid.__doc__, _GRID_EPILOG)
    parser.add_argument("file", type=Path, help="the grid file, before any settings")
    parser.add_argument("--run-dir", type=Path, help="the folder for its runs [runs/FILE]")
    parser.add_argument("--only", type=int, metavar="N", help="train run number N alone, from 0 up")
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


def tune(argv: Sequence[str]) -> None:
    """Search a recipe's settings with Ray Tune. The same command resumes a stopped sweep."""
    parser = Parser("truestep tune", tune.__doc__, EPILOG)
    parser.add_argument("recipe", help="a recipe's name or file, before any settings")
    parser.add_argument("--space", required=True, help="a file, or the bundled exponential_lr")
    parser.add_argument("--sweep-dir", type=Path, help="[sweeps/RECIPE-SPACE]")
    parser.add_argument("--searcher", choices=SEARCHERS, default="hyperopt", help="[hyperopt]")
    parser.add_argument("--searcher-seed", type=int, default=0, help="[0]")
    parser.add_argument("--trials", type=int, default=20, help="how many, unless it is a grid [20]")
    parser.add_argument("--parallel", type=int, default=os.cpu_count(), help="trials at a time")
    parser.add_argument("--gpus-per-trial", type=float, default=0, help="may be a fraction [0]")
    parser.add_argument("--metric", default="eval/return", help="[eval/return]")
    parser.add_argument("--minimize", action="store_true", help="a lower metric is better")
    parser.add_argument("--no-asha", action="store_true", help="never stop a weak trial early")
    parser.add_argument("--address", help="of a Ray cluster, instead of this machine alone")
    config_class = config_class_of(argv[0]) if argv and argv[0][:1] != "-" else Settings
    options, given = parse_settings(parser, config_class, argv)
    if options.parallel < 1:
        raise SetupError(f"--parallel must be at least 1, but got {options.parallel}")

    bundled = Path(__file__).parent / "spaces" / f"{options.space}.yaml"
    entries = read_settings(bundled if bundled.is_file() else options.space)
    recipe = Path(options.recipe).expanduser()
    sweep = Sweep(
        str(recipe.resolve()) if recipe.suffix else options.recipe,
        SearchSpace.parse(config_class, entries, given),
        searcher=options.searcher,
        trials=options.trials,
        metric=options.metric,
        minimize=options.minimize,
        asha=not options.no_asha,
        seed=options.searcher_seed,
    )
    folder = options.sweep_dir or Path("sweeps", f"{recipe.stem}-{Path(options.space).stem}")
    print(sweep.run(folder, options.parallel, options.address, options.gpus_per_trial))


_EXAMPLES = {
    "scenario": ("scenario.py", "Check it with: truestep check {}:Meet"),
    "study": ("study.yaml", "Run it with: truestep grid {}"),
    "loss": ("loss.py", "Run it with: truestep {} --help"),
    "notebook": ("notebook.ipynb", "Open it with: jupyter lab {}"),
}


def copy(argv: Sequence[str]) -> None:
    """Write a recipe or an example to a file of your own, to edit and run."""
    parser = Parser("truestep copy", copy.__doc__)
    parser.add_argument("name", help=f"a recipe, or one of the examples: {', '.join(_EXAMPLES)}")
    parser.add_argument("file", type=Path, help="a new file")
    options = parser.parse_args(argv)
    name, file = options.name.replace("_", "-"), options.file.expanduser()
    if name not in RECIPES | _EXAMPLES:
        hint = suggest(name, [*RECIPES, *_EXAMPLES])
        raise SetupError(f"there is no bundled recipe {name!r}, and no such example{hint}")
    example, advice = _EXAMPLES.get(name, _EXAMPLES["loss"])
    source = Path(__file__).parent / "examples" / example
    if file.suffix.replace(".yml", ".yaml") != source.suffix:
        raise SetupError(f"the file's name must end in {source.suffix}, but is {file}")
    taken = {*sys.stdlib_module_names, "torch", "torchrl", "truestep", "gymnasium", "vmas"}
    if file.suffix == ".py" and file.stem in taken:
        raise SetupError(f"{file} would hide the module {file.stem!r}; choose another name")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as stream:
            stream.write(source_to_copy(name) if name in RECIPES else source.read_text("utf-8"))
    except OSError as error:
        raise SetupError(f"cannot write {file}: {error.strerror}") from None
    print(f"Wrote {file}. {advice.format(shlex.quote(str(file)))}")
