"""`truestep crossplay`."""

from collections.abc import Sequence

from truestep.pipelines.cli.flags import Parser
from truestep.pipelines.experiments.reports.tables import require_table_file


def main(argv: Sequence[str]) -> None:
    """Play every pairing of several runs' groups."""
    parser = Parser("truestep crossplay", main.__doc__)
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
    options = vars(parser.parse_args(argv))
    plot, table_file = options.pop("plot"), options.pop("table")
    if table_file:
        require_table_file(table_file)

    from truestep.pipelines import crossplay
    from truestep.pipelines.experiments.reports.paper import require_figure_file

    require_figure_file(plot)
    pairings = crossplay(**options)
    table = pairings.table()
    print(f"{table}\nMean return [95% interval], over {options['episodes']} episodes.")
    for note in pairings.notes:
        print(note)
    pairings.plot(plot)
    print(f"Wrote {plot}")
    if table_file:
        table.save(table_file)
        print(f"Wrote {table_file}")
