"""`truestep eval`."""

from collections.abc import Sequence

from truestep.components.errors import SetupError
from truestep.pipelines.cli.flags import Parser
from truestep.pipelines.settings.files import parse


def main(argv: Sequence[str]) -> None:
    """Play a run's policy and print its mean return."""
    parser = Parser("truestep eval", main.__doc__)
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
    parser.add_argument("--video", metavar="FILE", help="record an episode as a .gif or .mp4")
    options = vars(parser.parse_args(argv))
    options["env_kwargs"] = parse(options["env_kwargs"], "--env-kwargs")
    if not isinstance(options["env_kwargs"], dict):
        raise SetupError("--env-kwargs takes a mapping, as in '{g: 5}'")

    options["groups"] = _by_group(options.pop("group"))

    from truestep.pipelines import evaluate
    from truestep.pipelines.experiments.reports.statistics import estimate

    for group, returns in evaluate(options.pop("run"), **options).items():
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
