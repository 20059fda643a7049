"""The `truestep` command. Torch is imported only once the arguments are known to be good."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from truestep.components.errors import SetupError, suggest
from truestep.pipelines.launch import exit_on_error, parse_runs, train
from truestep.pipelines.records.origin import load_recipe
from truestep.pipelines.records.run_folder import RunFolder
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.settings.files import parse, read_settings
from truestep.pipelines.settings.flags import EPILOG, Parser, parse_settings
from truestep.pipelines.sweep.space import SearchSpace
from truestep.pipelines.sweep.tuner import SEARCHERS, Sweep
from truestep.recipes.catalog import RECIPES, settings_of, source_to_copy
from truestep.recipes.settings import Settings


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    with exit_on_error():
        if not words or words[0] in ("-h", "--help"):
            print(_help())
        elif words[0] in _COMMANDS:
            _COMMANDS[words[0]](words[1:])
        else:
            _train(words[0], words[1:])


def _train(name: str, argv: Sequence[str]) -> None:
    parse_runs(f"truestep {name}", _config_class(name, commands=list(_COMMANDS)), argv)
    recipe = load_recipe(name)
    train(parse_runs(f"truestep {name}", recipe.Config, argv), recipe.build)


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


def _config_class(name: str, commands: Sequence[str] = ()) -> type[RunSettings]:
    if name.endswith(".py"):
        config_class: type[RunSettings] = load_recipe(name).Config
        return config_class
    if name.replace("_", "-") not in RECIPES:
        hint = suggest(name, [*RECIPES, *commands]) or "; see truestep --help"
        kind = "recipe or command" if commands else "recipe"
        raise SetupError(f"there is no {kind} {name!r}{hint}")
    return settings_of(name)


def _copy(argv: Sequence[str]) -> None:
    """Write a recipe to a file of your own, to edit and run."""
    parser = Parser("truestep copy", _copy.__doc__)
    parser.add_argument("recipe")
    parser.add_argument("file", type=Path)
    options = parser.parse_args(argv)
    name, file = options.recipe.replace("_", "-"), options.file.expanduser()
    if name not in RECIPES:
        raise SetupError(f"there is no bundled recipe {name!r}{suggest(name, RECIPES)}")
    if file.suffix != ".py":
        raise SetupError(f"the file's name must end in .py, but is {file}")
    if file.stem in {*sys.stdlib_module_names, "torch", "torchrl", "truestep", "gymnasium", "vmas"}:
        raise SetupError(f"{file} would hide the module {file.stem!r}; choose another name")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as copy:
            copy.write(source_to_copy(name))
    except OSError as error:
        raise SetupError(f"cannot write {file}: {error.strerror}") from None
    print(f"Wrote {file}. Run it with: truestep {file} --help")


def _resume(argv: Sequence[str]) -> None:
    """Go on with a run from its last good checkpoint. Settings given here win."""
    parser = Parser("truestep resume", _resume.__doc__, EPILOG)
    parser.add_argument("run", help="the run's folder, before any settings")
    recipe = RunFolder(argv[0]).origin().recipe if argv and argv[0][:1] != "-" else None
    options, changes = parse_settings(parser, _config_class(recipe) if recipe else Settings, argv)

    from truestep.pipelines import resume

    resume(options.run, **changes).run()


def _eval(argv: Sequence[str]) -> None:
    """Play a run's policy and print its mean return."""
    parser = Parser("truestep eval", _eval.__doc__)
    parser.add_argument("run", help="the run's folder")
    parser.add_argument("--episodes", type=int, default=100, help="how many to play [100]")
    parser.add_argument("--best", action="store_true", help="the best checkpoint, not the latest")
    parser.add_argument(
        "--env-kwargs",
        "--env_kwargs",
        default="{}",
        metavar="YAML",
        help="changes to the run's, as in '{g: 5}'",
    )
    parser.add_argument("--seed", type=int, help="for the starting states")
    parser.add_argument("--video", metavar="FILE", help="record an episode as a .gif or .mp4")
    options = vars(parser.parse_args(argv))
    options["env_kwargs"] = parse(options["env_kwargs"], "--env-kwargs")
    if not isinstance(options["env_kwargs"], dict):
        raise SetupError("--env-kwargs takes a mapping, as in '{g: 5}'")

    from truestep.pipelines import evaluate
    from truestep.pipelines.records.compare import estimate

    for group, returns in evaluate(options.pop("run"), **options).items():
        mean, low, high = estimate(returns, "mean")
        outcome = f"mean return {mean:.5g}"
        if len(returns) > 1:
            outcome += f", 95% interval [{low:.5g}, {high:.5g}]"
        outcome += f", over {len(returns)} episodes"
        print(f"{group}: {outcome}" if group else outcome)
    if options["video"]:
        print(f"Wrote {options['video']}")


def _compare(argv: Sequence[str]) -> None:
    """Plot runs against each other, with seeds taken together."""
    parser = Parser("truestep compare", _compare.__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="runs, or folders that hold runs")
    parser.add_argument("--metric", default="train/return", help="what to draw [train/return]")
    parser.add_argument("--plot", type=Path, default=Path("compare.png"), help="[compare.png]")
    options = parser.parse_args(argv)
    if options.plot.suffix.lower() != ".png":
        raise SetupError(f"--plot must end in .png, but is {options.plot}")

    from truestep.pipelines.records.compare import compare

    print(compare(options.runs, options.plot, options.metric))
    print(f"Last logged returns: interquartile mean [95% bootstrap interval]. Wrote {options.plot}")


def _tune(argv: Sequence[str]) -> None:
    """Search a recipe's settings with Ray Tune. The same command goes on with a stopped sweep."""
    parser = Parser("truestep tune", _tune.__doc__, EPILOG)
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
    config_class = _config_class(argv[0]) if argv and argv[0][:1] != "-" else Settings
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


_COMMANDS: dict[str, Callable[[Sequence[str]], None]] = {
    "resume": _resume,
    "eval": _eval,
    "compare": _compare,
    "tune": _tune,
    "copy": _copy,
}
