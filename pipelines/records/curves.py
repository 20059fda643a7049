"""The learning curves in a run's folder."""

from truestep.pipelines.records.observers import Observer, RunStatus
from truestep.pipelines.records.run_folder import RunFolder


class Curves(Observer):
    """Draws curves.png from the whole log, when the run ends."""

    def end(self, status: RunStatus) -> None:
        from truestep.pipelines.records.plots import learning_curves  # Matplotlib is slow to load.

        folder = RunFolder(status.run_dir)
        folder.write("curves.png", learning_curves(folder.rows()))
