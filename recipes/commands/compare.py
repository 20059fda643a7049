"""`truestep compare`."""

from collections.abc import Sequence
from pathlib import Path

from truestep.components.errors import SetupError
from truestep.pipelines.settings.flags import Parser


def main(argv: Sequence[str]) -> None:
    """Plot runs against each other, with seeds taken together."""
    parser = Parser("truestep compare", main.__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="runs, or folders that hold runs")
    parser.add_argument("--metric", default="train/return", help="what to draw [train/return]")
    parser.add_argument("--plot", type=Path, default=Path("compare.png"), help="[compare.png]")
    options = parser.parse_args(argv)
    if options.plot.suffix.lower() != ".png":
        raise SetupError(f"--plot must end in .png, but is {options.plot}")

    from truestep.pipelines.records.compare import compare

    print(compare(options.runs, options.plot, options.metric))
    print(f"Last logged returns: interquartile mean [95% bootstrap interval]. Wrote {options.plot}")
