"""The learning curves in a run's folder."""

from truestep.pipelines.logging.observers import Observer, RunStatus
from truestep.pipelines.runs import metrics_log
from truestep.pipelines.runs.run_folder import RunFolder

_POINTS = 2000


class Curves(Observer):
    """Draws curves.png from the whole log, when the run ends."""

    def end(self, status: RunStatus) -> None:
        from truestep.pipelines.logging.plots import learning_curves  # Matplotlib is slow to load.

        rows = metrics_log.sampled_rows(status.run_dir / metrics_log.NAME, _POINTS, "eval/return")
        RunFolder(status.run_dir).write("curves.png", learning_curves(rows))
