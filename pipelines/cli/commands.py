"""The commands of `truestep` that need no recipe. A function's docstring is its line of help."""

import math
import sys
import textwrap
from collections.abc import Sequence

from truestep import pipelines
from truestep.components.errors import SetupError
from truestep.pipelines.cli.flags import Parser
from truestep.pipelines.experiments.reports.tables import require_table_file
from truestep.pipelines.settings.files import parse


def check(argv: Sequence[str]) -> None:
    """Say what is wrong with a scenario or an environment."""
    parser = Parser("truestep check", check.__doc__)
    parser.add_argument("env", help="as the setting env: for VMAS, PettingZoo or Gymnasium")
    parser.add_argument(
        "--env-kwargs", "--env_kwargs", default="{}", metavar="YAML", help="as in '{n_agents: 3}'"
    )
    parser.add_argument("--steps", type=int, default=50, help="the length of each trial [50]")
    parser.add_argument("--discrete", action="store_true", help="give a scenario discrete actions")
    parser.add_argument("--no-compile", action="store_true", help="do not try to compile its step")
    options = parser.parse_args(argv)
    kwargs = parse(options.env_kwargs, "--env-kwargs")
    if not isinstance(kwargs, dict):
        raise SetupError("--env-kwargs takes a mapping, as in '{n_agents: 3}'")

    from truestep.components.compile.check import check_env
    from truestep.components.envs.checks.player import Verdict

    findings = check_env(
        options.env,
        kwargs,
        steps=options.steps,
        continuous_actions=not options.discrete,
        compile=not options.no_compile,
    )
    problems = 0
    for found in findings:
        problems += found.verdict is Verdict.PROBLEM
        # Paths stay whole, so that a terminal can open them.
        lines = textwrap.wrap(found.text, 90, break_long_words=False, break_on_hyphens=False)
        print(f"{found.verdict:9}" + f"\n{'':9}".join(lines), flush=True)
    if problems:
        print(f"{options.env} has {problems} problem{'s' if problems > 1 else ''}.")
        sys.exit(1)
    print(f"No problem was found in {options.env}.")


def evaluate(argv: Sequence[str]) -> None:
    """Play a run's policy and print its mean return."""
    parser = Parser("truestep eval", evaluate.__doc__)
    parser.add_argument("run", help="the run's folder, or one of its checkpoint files")
    parser.add_argument("--episodes", type=int, default=100, help="how many to play [100]")
    parser.add_argument("--best", action="store_true", help="the best checkpoint, not the latest")
    parser.add_argument("--checkpoint", help="another checkpoint: its iteration, or its file")
    parser.add_argument(
        "--group",
        action="append",
        default=[],
        metavar="NAME=RUN",
        help="let another run or checkpoint file play this group; may be repeated",
    )
    parser.add_argument(
        "--env-kwargs",
        "--env_kwargs",
        default="{}",
        metavar="YAML",
        help="changes to the run's, as in '{g: 5}'",
    )
    parser.add_argument("--seed", type=int, help="for the starting states")
    parser.add_argument("--device", help="[cpu if the run was set to that, and otherwise auto]")
    parser.add_argument("--video", metavar="FILE", help="record an episode as a .gif or .mp4")
    options = vars(parser.parse_args(argv))
    options["env_kwargs"] = parse(options["env_kwargs"], "--env-kwargs")
    if not isinstance(options["env_kwargs"], dict):
        raise SetupError("--env-kwargs takes a mapping, as in '{g: 5}'")

    options["groups"] = _by_group(options.pop("group"))

    from truestep.pipelines.experiments.reports.statistics import estimate

    for group, returns in pipelines.evaluate(options.pop("run"), **options).items():
        if any(map(math.isnan, returns)):
            raise SetupError("some episodes did not end, so there is no mean return")
        mean, low, high = estimate(returns, "mean")
        outcome = f"mean return {mean:.5g}"
        if len(returns) > 1:
            outcome += f", 95% interval [{low:.5g}, {high:.5g}]"
        outcome += f", over {len(returns)} episodes"
        print(f"{group}: {outcome}" if group else outcome)
    if options["video"]:
        print(f"Wrote {options['video']}")


def _by_group(pairs: Sequence[str]) -> dict[str, str]:
    runs = {}
    for pair in pairs:
        group, _, run = pair.partition("=")
        if not run or group in runs:
            raise SetupError(f"--group takes NAME=RUN, once for each group, but got {pair!r}")
        runs[group] = run
    return runs


def export(argv: Sequence[str]) -> None:
    """Write a checkpoint's policy as a file that needs only torch, or as ONNX."""
    parser = Parser("truestep export", export.__doc__)
    parser.add_argument("run", help="the run's folder, or one of its checkpoint files")
    parser.add_argument("--best", action="store_true", help="the best checkpoint, not the latest")
    parser.add_argument("--checkpoint", help="another checkpoint: its iteration, or its file")
    parser.add_argument("--onnx", action="store_true", help="ONNX, checked against onnxruntime")
    parser.add_argument("--out", metavar="FOLDER", help="where to write [the run's folder]")
    options = vars(parser.parse_args(argv))

    for file in pipelines.export(options.pop("run"), **options):
        print(f"Wrote {file}")


def crossplay(argv: Sequence[str]) -> None:
    """Play every pairing of several runs' groups."""
    parser = Parser("truestep crossplay", crossplay.__doc__)
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="runs, folders that hold runs, or checkpoint files"
    )
    parser.add_argument("--episodes", type=int, default=100, help="for each pairing [100]")
    parser.add_argument("--group", help="the group that the rows stand for [the first]")
    parser.add_argument("--best", action="store_true", help="the best checkpoints, not the latest")
    parser.add_argument("--seed", type=int, help="for the starting states")
    parser.add_argument(
        "--plot", default="crossplay.png", help=".png, .pdf or .svg [crossplay.png]"
    )
    parser.add_argument("--table", metavar="FILE", help=".csv, .tex or .md")
    parser.add_argument("--ratings", action="store_true", help="rate each run, and save that table")
    options = vars(parser.parse_args(argv))
    plot, table_file, ratings = map(options.pop, ("plot", "table", "ratings"))
    if table_file:
        require_table_file(table_file)

    from truestep.pipelines.experiments.reports.paper import require_figure_file

    require_figure_file(plot)
    pairings = pipelines.crossplay(**options)
    table = pairings.table()
    print(f"{table}\nMean return [95% interval], over {options['episodes']} episodes.")
    if ratings:
        table = pairings.ratings_table()
        print(f"\n{table}\nOn the Elo scale [95% interval]: 400 more means odds of 10 to 1.")
    for note in pairings.notes:
        print(note)
    pairings.plot(plot)
    print(f"Wrote {plot}")
    if table_file:
        table.save(table_file)
        print(f"Wrote {table_file}")
