"""`truestep compare`."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truestep.components.errors import SetupError
from truestep.components.tables import printable
from truestep.pipelines.cli.flags import Parser
from truestep.pipelines.experiments.reports.tables import Table, require_table_file

if TYPE_CHECKING:
    from truestep.pipelines.experiments.reports.comparison import Comparison

_EPILOG = """--plot, --table, --label and --range may each be given several times. With several
methods, three more figures are written beside the plot: NAME-iqm, -profiles and -improvement."""


def main(argv: Sequence[str]) -> None:
    """Make a paper's figures and table from runs, with seeds taken together."""
    options = _parser().parse_args(argv)

    # Not at the top, since NumPy and Matplotlib take a second.
    from truestep.pipelines.experiments.reports.compare import compare_runs
    from truestep.pipelines.experiments.reports.figures import draw, save_figures
    from truestep.pipelines.experiments.reports.marl_eval import is_json, write_marl_eval
    from truestep.pipelines.experiments.reports.paper import require_figure_file

    plots = options.plot or [Path("compare.png")]
    for file in plots:
        require_figure_file(file)
    for file in itertools.filterfalse(is_json, options.table):
        require_table_file(file)
    comparison = compare_runs(
        options.runs,
        options.metric or ("eval/return" if any(map(is_json, options.table)) else None),
        against=options.against,
        at=options.at,
        minimize=options.minimize,
        ranges={task: (_number(worst), _number(best)) for task, worst, best in options.range},
        labels=dict(options.label),
        math_labels=dict(options.math_label),
        reference=options.reference,
        processes=os.cpu_count() or 1,
    )
    figures = draw(comparison, options.width)
    written = [path for file in plots for path in save_figures(figures, file)]
    for file in options.table:
        if is_json(file):
            write_marl_eval(comparison, file)
        else:
            comparison.table().save(file)
    _show(comparison)
    files = ", ".join(map(str, [*written, *options.table]))
    print(f"Interquartile means [95% bootstrap interval]. Wrote {files}")


def _parser() -> Parser:
    parser = Parser("truestep compare", main.__doc__, _EPILOG)
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="runs, folders of runs, or marl-eval's .json files")
    add("--metric", help="what to compare [train/return; with JSON or --reference eval/return]")
    add("--reference", action="store_true", help="add the presets' results on the same VMAS tasks")
    add("--minimize", action="store_true", help="a lower metric is better")
    add("--against", choices=("frames", "seconds"), default="frames", help="[frames]")
    add("--at", type=float, metavar="X", help="where to compare [the end of the shortest run]")
    add("--plot", type=Path, action="append", metavar="FILE", help=".png, .pdf, .svg [compare.png]")
    add(
        "--table",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help=".csv, .tex, .md, or marl-eval's .json",
    )
    add("--width", type=float, metavar="INCHES", help="of the figures [3.25, a paper's column]")
    several: dict[str, Any] = {"action": "append", "default": []}
    add("--label", nargs=2, metavar=("OLD", "NEW"), help="rename a method or a task", **several)
    add(
        "--math-label", nargs=2, metavar=("OLD", "NEW"), help="the same, with $formulas$", **several
    )
    add("--range", nargs=3, metavar=("TASK", "WORST", "BEST"), help="normalise by these", **several)
    return parser


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise SetupError(f"--range takes a task and two numbers, but got {text!r}") from None


def _show(comparison: "Comparison") -> None:
    print(comparison.task_table())
    if len(comparison.methods) > 1 and comparison.iqm:
        best = max(comparison.iqm, key=lambda method: comparison.iqm[method].value)
        rows = [
            [m, iqm, comparison.improvement.get((m, best))] for m, iqm in comparison.iqm.items()
        ]
        print(f"\n{Table(['', 'normalised IQM', f'P(beats {best})'], rows)}\n")
    for method, words in comparison.notes.items():
        print(printable(f"{method} also has {', '.join(words)}"))
