"""The first release's comparison. `truestep.pipelines.compare_runs` gives the numbers too."""

from collections.abc import Iterable
from pathlib import Path

from truestep.pipelines.reports.compare import compare_runs
from truestep.pipelines.reports.figures import draw
from truestep.pipelines.reports.paper import save_figure
from truestep.pipelines.reports.statistics import estimate as estimate


def compare(paths: Iterable[str | Path], plot: Path, metric: str = "train/return") -> str:
    """Draw `metric` for the runs in or under `paths`, and return the table of final returns."""
    comparison = compare_runs(paths, metric)
    save_figure(draw(comparison)["curves"], plot)
    return str(comparison.task_table())
