"""Writing what a run cannot do without: its record, its log, its checkpoints and its policy."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from truestep.pipelines.logging.observers import Progress
from truestep.pipelines.runs.checkpoints import Checkpoints
from truestep.pipelines.runs.metrics_log import Row
from truestep.pipelines.runs.origin import Origin
from truestep.pipelines.runs.run_folder import (
    RunFolder,
    new_run_path,
    policy_file,
    refuse_existing_run,
)
from truestep.pipelines.settings.stored import implied_settings
from truestep.pipelines.training.run import Run


class Recorder:
    """Every rank makes the same calls, and the first one writes.

    Attributes:
        path: The run's folder as the user named it. A default one is chosen by `start`.
        folder: On the first rank, from `start` on.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._config = run, run.config
        self.path: Path | None = run.config.run_dir
        self.folder: RunFolder | None = None

    def adopt(self, folder: RunFolder) -> None:
        """Go on writing to a folder that has been claimed already."""
        if self._run.ranks.rank == 0:
            self.folder = folder

    def start(self, origin: Origin, progress: Progress) -> None:
        self.path = self._run.on_first_rank(lambda: self._open(origin, progress))

    def _open(self, origin: Origin, progress: Progress) -> Path:
        config, predated = self._config, []
        if self.folder is None:
            self.folder = self._claim_new_folder(origin)
        else:
            stored = self.folder.settings()
            predated = self.folder.implied_settings("earlier")
            predated += [name for name in config.earlier_values if name not in stored]
        # Settings under which nothing is trained must not label the run.
        settings = self.folder.settings() if progress.has_reached(config) else config.to_data()
        implied = implied_settings(config, predated)
        self.folder.begin(origin, settings, progress.iterations, progress.frames, implied)
        Checkpoints(self.folder.path).set_aside_after(progress.iterations)
        return self.path or self.folder.path

    def _claim_new_folder(self, origin: Origin) -> RunFolder:
        if self.path is None:
            env = "custom" if "env" in origin.swapped else self._config.env.rpartition(":")[2]
            self.path = new_run_path(origin.name, env, f"seed{self._config.seed}")
        refuse_existing_run(self.path)
        self.folder = RunFolder(self.path)  # Assigned now, so that `close` releases its lock.
        self.folder.claim()
        refuse_existing_run(self.path)  # Another process may have begun and ended since.
        self.folder.discard_failed_start()
        return self.folder

    def record(self, row: Row, state: Mapping[str, Any] | None, is_best: bool) -> None:
        """The row comes first, so that no checkpoint is ever ahead of the log."""
        if self.folder is None:
            return
        self.folder.log(row, durable=state is not None)
        if state is not None:
            if is_best:
                Checkpoints(self.folder.path).save_best(state)
            self.save(state, row["iteration"])

    def save(self, state: Mapping[str, Any], iteration: int) -> None:
        if self.folder is not None:
            Checkpoints(self.folder.path).save(state, iteration, self._config.keep_checkpoints)

    def end(self, export: Callable[[], Mapping[str, bytes | None]], finished: bool) -> None:
        """Write the policies, and then record that the run has finished or was stopped.

        Args:
            export: Gives each group's file, or None for one that cannot be exported.
        """

        def write() -> None:
            assert self.folder is not None
            archives = export()
            for group, archive in archives.items():
                if archive is None:  # One from before a resume would pass for the present policy.
                    (self.folder.path / policy_file(group)).unlink(missing_ok=True)
                else:
                    self.folder.write(policy_file(group), archive)
            exported = [] if None in archives.values() else list(archives)
            self.folder.set_status("finished" if finished else "stopped", exported)

        self._run.on_first_rank(write)

    def close(self) -> None:
        if self.folder is not None:
            self.folder.close()
