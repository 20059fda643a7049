"""`truestep tune`."""

import os
from collections.abc import Sequence
from pathlib import Path

from truestep.components.errors import SetupError
from truestep.pipelines.cli.flags import EPILOG, Parser, parse_settings
from truestep.pipelines.experiments.tune.space import SearchSpace
from truestep.pipelines.experiments.tune.tuner import SEARCHERS, Sweep
from truestep.pipelines.settings.files import read_settings
from truestep.recipes.commands.recipes import config_class_of
from truestep.recipes.settings import Settings


def main(argv: Sequence[str]) -> None:
    """Search a recipe's settings with Ray Tune. The same command goes on with a stopped sweep."""
    parser = Parser("truestep tune", main.__doc__, EPILOG)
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

    bundled = Path(__file__).parents[1] / "spaces" / f"{options.space}.yaml"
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
