"""Writing a run to its folder, which the first rank does for all."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from truestep.components.envs.spaces import Spaces
from truestep.components.errors import TruestepError
from truestep.pipelines.checkpoints import Checkpoints
from truestep.pipelines.export import export_policy, policy_file
from truestep.pipelines.learner import Learner
from truestep.pipelines.origin import Origin
from truestep.pipelines.run import Run
from truestep.pipelines.run_folder import Row, RunFolder, new_run_path, refuse_existing_run

T = TypeVar("T")

_logger = logging.getLogger("truestep")


class Recorder:
    def __init__(self, run: Run) -> None:
        self._config, self._ranks = run.config, run.ranks
        self._settings = run.config.to_data()
        self.path: Path | None = run.config.run_dir
        self._folder: RunFolder | None = None
        self._started = False

    def on_first_rank(self, action: Callable[[], T]) -> T:
        """Do something once, and give every rank its result or its error."""
        if self._ranks.size == 1:
            return action()
        try:
            outcome: Any = action() if self._ranks.rank == 0 else None
        except TruestepError as error:
            outcome = error
        outcome = self._ranks.gather(outcome)[0]
        if isinstance(outcome, TruestepError):
            raise outcome
        return outcome  # type: ignore[no-any-return]

    def adopt(self, folder: RunFolder) -> None:
        """Go on writing to a folder that has been claimed already."""
        self._folder = folder if self._ranks.rank == 0 else None

    def start(self, origin: Origin, iterations: int, frames: int, trains: bool) -> None:
        def open_folder() -> Path:
            if self._folder is None:
                env = "custom" if "env" in origin.swapped else self._config.env.rpartition(":")[2]
                path = self.path or new_run_path(origin.name, env, f"seed{self._config.seed}")
                self.path = path
                refuse_existing_run(path)
                self._folder = RunFolder(path)
                self._folder.claim()
                refuse_existing_run(path)  # Another process may have begun and ended since.
            # Settings under which nothing is trained must not label the run.
            settings = self._settings if trains else self._folder.settings()
            self._folder.begin(origin, settings, iterations, frames)
            Checkpoints(self._folder.path).set_aside_after(iterations)
            return self.path or self._folder.path

        if not self._started:
            self.path, self._started = self.on_first_rank(open_folder), True

    def record(self, row: Row, state: Mapping[str, Any] | None, is_best: bool) -> None:
        """The row comes first, so that no checkpoint is ever ahead of the log."""
        if self._folder is not None:
            self._folder.log(row, durable=state is not None)
            checkpoints = Checkpoints(self._folder.path)
            if state is not None and is_best:
                checkpoints.save_best(state)
            if state is not None:
                checkpoints.save(state, row["iteration"], self._config.keep_checkpoints)

    def finish(self, learners: Mapping[str, Learner], groups: Mapping[str, Spaces]) -> None:
        self.on_first_rank(lambda: self._write_results(learners, groups))

    def _write_results(self, learners: Mapping[str, Learner], groups: Mapping[str, Spaces]) -> None:
        from truestep.pipelines.plots import learning_curves

        assert self._folder is not None
        self._folder.write("curves.png", learning_curves(self._folder.rows()))
        for name, learner in learners.items():
            try:
                spaces: Any = groups.get(name) or learner.actor.spaces
                archive = export_policy(learner.actor, spaces)
            except Exception as error:  # A user's network may fail to trace in any way.
                cause = f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
                _logger.warning(
                    f"{policy_file(name)} was not written, because the policy cannot be exported "
                    f"({cause}). Its weights are in the checkpoint."
                )
            else:
                self._folder.write(policy_file(name), archive)

    def close(self) -> None:
        if self._folder is not None:
            self._folder.close()
