"""The course of a run: one loop that collects, hands the batch to each learner, and reports."""

import itertools
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from tensordict import TensorDictBase

from truestep.components.envs.spaces import Spaces
from truestep.components.errors import SetupError
from truestep.components.optim.schedules import Clocks
from truestep.components.state.parts import Stateful, with_state
from truestep.components.state.seeding import RandomStream, torch_stream
from truestep.pipelines.env_sources.source import follow_curriculum
from truestep.pipelines.evaluation.evaluator import Evaluator
from truestep.pipelines.exporting.archive import Exports
from truestep.pipelines.groups import by_name, prefixed
from truestep.pipelines.logging.console import Console
from truestep.pipelines.logging.files import Curves, TensorBoardEvents
from truestep.pipelines.logging.loggers import make_loggers
from truestep.pipelines.logging.observers import Observer, Observers, Progress, RunStatus
from truestep.pipelines.runs.metrics_log import Row
from truestep.pipelines.runs.origin import Origin
from truestep.pipelines.runs.run_folder import RunFolder
from truestep.pipelines.settings.groups import GroupSettings
from truestep.pipelines.training.collection import Collection
from truestep.pipelines.training.edits import Edits
from truestep.pipelines.training.evaluations import Evaluations
from truestep.pipelines.training.init_from import take_initial_weights
from truestep.pipelines.training.learner import (
    Learner,
    complete_on_policy,
    stateful_stages,
    steppers_of,
)
from truestep.pipelines.training.recorder import Recorder
from truestep.pipelines.training.replay import Replay
from truestep.pipelines.training.run import Run
from truestep.pipelines.training.run_state import Parts, RunState
from truestep.pipelines.training.stopping import Callback, Callbacks, Stopping
from truestep.pipelines.training.tally import Tally
from truestep.pipelines.training.teams import SelfPlay, Teams


class Pipeline:
    """A run in progress. Iterate over it for one row of metrics per iteration, or call `run`.

    Iteration can be left and taken up again. Leaving a `with` block without an error calls
    `finish`. The environments are closed when the run ends or fails, on `close`, and when the
    pipeline is garbage.

    Args:
        run: The settings, device and ranks.
        collector: Any TorchRL collector.
        learners: One learner, or one for each agent group by its name.
        replays: What the off-policy learners learn from. The others are on-policy.
    """

    def __init__(
        self,
        run: Run,
        collector: Any,
        learners: Learner | Mapping[str, Learner],
        replays: Sequence[Replay] = (),
    ) -> None:
        self.config, self.ranks, self.collector = run.config, run.ranks, collector
        self.learners, self.replays = by_name(learners), list(replays)
        if isinstance(self.config, GroupSettings):
            self.config.require_groups(self.learners)
        self._collection = Collection(run, collector, self.learners)
        self.exports = Exports(
            self.learners, self.spaces, self._collection.env, self._collection.transforms
        )
        # With a group that a function plays, a run may be there only to score it.
        if not steppers_of(self.learners) and self.exports.groups == list(self.learners):
            raise SetupError("every group is frozen, so nothing would learn")
        self.origin, self.progress = Origin(), Progress()

        self._run, self._started, self._advancing = run, False, False
        self._callbacks = Callbacks(run.ranks)
        self._random = RandomStream(run.seed("training", run.ranks.rank))
        self._added_parts = Parts()
        self._stopping = Stopping()
        self._clocks_without_learning = Clocks()
        self._recorder = Recorder(run)
        self._observers = Observers([TensorBoardEvents(), Curves(), *make_loggers(run.config)])

        resources = ExitStack()
        resources.callback(self._recorder.close)
        resources.callback(self._observers.close)
        resources.callback(collector.shutdown)
        self._close = weakref.finalize(self, resources.close)
        self._complete_learners()
        self.teams = Teams(self.config, self.spaces)
        self._self_play = SelfPlay(self.config, self.learners, self.spaces)
        self._evaluations = Evaluations(run, self.learners, self._collection.transforms, self.teams)
        resources.callback(self._evaluations.close)
        self.policy = self._evaluations.policy
        self._set_clocks()
        self._edits = Edits(self.learners)

    def _complete_learners(self) -> None:
        for replay in self.replays:
            replay.connect(self.spaces)
        for name, learner in self.learners.items():
            if learner.replay is None and learner.stepper is not None:
                complete_on_policy(self._run, name, learner, self.spaces)
        if not Run.resuming.get():
            take_initial_weights(self.learners, self.config, self._collection.transforms)
        for replay in self.replays:
            replay.adopt_stored_rows()

    @property
    def learner(self) -> Learner:
        """The only learner."""
        if len(self.learners) > 1:
            raise SetupError(f"there are several learners, {list(self.learners)}: use .learners")
        return next(iter(self.learners.values()))

    @property
    def spaces(self) -> Mapping[str, Spaces]:
        """The spaces of each group ("" for a single agent), where the environment tells them."""
        return self._collection.groups

    @property
    def run_dir(self) -> Path | None:
        """Where the run is written. A default folder is chosen when training starts."""
        return self._recorder.path

    @property
    def finished(self) -> bool:
        """Whether the run has reached one of its limits, or has been told to finish."""
        return self.progress.has_reached(self.config)

    def add_observer(self, observer: Observer) -> None:
        """Give `observer` every row of metrics from now on."""
        self._observers.add(observer)

    def add_callback(self, callback: Callback) -> None:
        """Call `callback(row)` on every rank after each iteration, before the row is logged.

        Numbers that it adds to the row are logged. If it returns true, the run finishes.
        """
        self._callbacks.add(callback)

    def add_state(self, name: str, part: Stateful, *, per_rank: bool = False) -> None:
        """Checkpoint anything with `state_dict` and `load_state_dict`, under `name`.

        Call this inside `build`, so that a resumed run has the part before its state is loaded.
        Unless it is `per_rank`, the first rank's state is saved and every rank gets it back.
        """
        if not with_state({name: part}):
            raise SetupError(f"the part {name!r} needs a state_dict and a load_state_dict")
        added = Parts(per_rank={name: part}) if per_rank else Parts(shared={name: part})
        if name in {*self._parts().names(), "random", "collection"}:
            raise SetupError(f"the run has a part named {name!r} already")
        self._added_parts |= added

    def run(self) -> Row:
        """Train to the end, showing progress, and return the last row.

        Ctrl-C or SIGTERM lets the iteration finish, saves, and raises `KeyboardInterrupt`.
        """
        self.add_observer(Console())
        last: Row = {}
        with self, self._stopping.listening():
            for row in self:
                last = row
        # Also if the run has finished, so that a script does not go on to its next one.
        self._stopping.agree(self.ranks.gather(self._stopping.received))
        self._stopping.raise_if_stopped()
        return last

    def finish(self) -> None:
        """End the run now: save a checkpoint, export the policy, and plot. Every rank must call it.

        `resume` can take the run further. In a callback, this takes effect after the iteration.
        """
        if not self._close.alive:
            if self.finished:
                return
            raise SetupError("this pipeline has been closed")
        if self._advancing:
            self.progress.ended_early = True
            return
        with closing(self), self._run.own_threads():
            if not self._started:
                self._start()
            self.progress.ended_early = True
            self._state().require_finite()
            self._recorder.save(self.state_dict(), self.progress.iterations)
            self._end()

    def __iter__(self) -> Iterator[Row]:
        return self

    def __next__(self) -> Row:
        if not self._close.alive:
            if self.finished or self._stopping.agreed:
                raise StopIteration
            raise SetupError("this pipeline has been closed")
        try:
            with self._run.own_threads():
                if not self._started:
                    self._start()
                self._advancing = True
                row = None if self.finished else self._advance()
                if self.finished or self._stopping.agreed:
                    self._end()
        except BaseException:
            self.close()
            raise
        finally:
            self._advancing = False
        if row is None:
            raise StopIteration
        return row

    def _start(self) -> None:
        self._parts()  # A part that cannot be saved shows now, and not at the first checkpoint.
        if not self.finished:
            self._evaluations.check()
        self._collection.begin()
        self.exports.foretell_failures()
        self._recorder.start(self.origin, self.progress)
        self._started = True
        if self._recorder.folder is not None:
            folder, size = self._recorder.folder.path, self.ranks.size
            self._observers.begin(
                RunStatus(self.config, self.origin, folder, size, self.progress, self.learners)
            )

    def _advance(self) -> Row:
        began, progress = time.perf_counter(), self.progress
        initial = {} if progress.iterations else self._evaluations.before_training()
        row, frames_before = self._train() | initial, progress.frames
        progress.iterations, progress.frames = row["iteration"], row["frames"]
        progress.episodes = row["episodes"]
        self._self_play.advance(frames_before, progress.frames)
        self._set_clocks()

        def is_due(every: int | None) -> bool:
            if self.finished:
                return True
            return (
                every is not None and every > 0 and row["frames"] // every > frames_before // every
            )

        is_best, evaluates = False, is_due(self.config.eval_every)
        try:
            is_best = evaluates and self._evaluations.add_to(row, progress)
            row["seconds"] = progress.seconds + time.perf_counter() - began
            self._callbacks.call(row, progress)
            if self.finished and not evaluates:  # A callback has just ended the run.
                is_best = self._evaluations.add_to(row, progress)
        except Exception:
            self._record(row, began, True, is_best)  # The training itself went well.
            if self.finished:
                self._end()
            raise
        must_save = self._stopping.agreed or is_due(self.config.checkpoint_every)
        self._record(row, began, bool(must_save or is_best), is_best)
        return row

    def _record(self, row: Row, began: float, save: bool, is_best: bool) -> None:
        self.progress.seconds += time.perf_counter() - began
        row["seconds"] = self.progress.seconds
        if save:
            self._state().require_finite()
        self._recorder.record(row, self.state_dict() if save else None, is_best)
        self._observers.observe(row)

    def _train(self) -> Row:
        """One iteration on every rank, and the row that they agree on."""
        tally = Tally()
        self._edits.report()
        clocks = self._clocks()[0]
        with self._random.active():
            curriculum = follow_curriculum(self.config, self.collector, clocks)
            self._iterate(tally)
        self._collection.add_info(tally)
        reports = self.ranks.gather((tally.local(), self._stopping.received))
        tally.combine(counts for counts, _ in reports)
        self._stopping.agree(signal for _, signal in reports)
        row = tally.row(self.progress, steppers_of(self.learners)) | curriculum
        return self.teams.with_returns(row, "/train/return")

    def _iterate(self, tally: Tally) -> None:
        """Collect and learn: from one batch, or off-policy until the iteration has its frames."""
        start = self.progress.frames
        for replay in self.replays:
            replay.begin_iteration(start)
        self._learn_from(self._collection.next_batch(tally), tally)
        for replay in self.replays:
            while replay.frames < start + self.config.iteration_frames:
                self._learn_from(self._collection.next_batch(tally), tally)
            key = prefixed(replay.name, "samples_per_frame")
            tally.add(key, replay.samples, replay.frames - start)

    def _learn_from(self, batch: TensorDictBase, tally: Tally) -> None:
        updates = {name: learner.learn(batch) for name, learner in self.learners.items()}
        # What off-policy losses draw depends on their split, and must not reach the actors.
        position = self._run.ranks.rank, [replay.frames for replay in self.replays]
        with torch_stream(self._run.seed("replay", *position), self._run.device):
            for turn in itertools.zip_longest(*updates.values()):
                for name, metrics in zip(updates, turn, strict=True):
                    tally.add_update(name, metrics)
        for name, learner in self.learners.items():
            for stage in learner.stages:
                tally.add_stage_metrics(name, getattr(stage, "metrics", {}), batch.shape.numel())

    def _end(self) -> None:
        self._recorder.end(self.exports.files, self.finished)
        self._observers.end()
        self.close()

    def _clocks(self) -> list[Clocks]:
        steppers = steppers_of(self.learners).values()
        return [stepper.clocks for stepper in steppers] or [self._clocks_without_learning]

    def _set_clocks(self) -> None:
        progress = self.progress
        for clocks in self._clocks():
            clocks.frames, clocks.episodes = progress.frames, progress.episodes
            clocks.iterations = progress.iterations

    def make_evaluator(self, num_envs: int | None = None, render: bool = False) -> Evaluator:
        """An evaluator with environments of its own, which the caller must close."""
        return self._evaluations.make_evaluator(num_envs, render)

    def evaluate(self, episodes: int | None = None) -> dict[str, NDArray[np.float64]]:
        """The returns of episodes with deterministic actions, by group ("" if none) and team."""
        return self._evaluations.returns(episodes)

    def _parts(self) -> Parts:
        own = Parts({"edits": self._edits}, self._collection.stateful_transforms())
        on_policy = {name: one for name, one in self.learners.items() if one.replay is None}
        own |= Parts(per_rank=stateful_stages(on_policy))
        for replay in self.replays:
            own |= replay.parts()
        return own | self._added_parts

    def _state(self) -> RunState:
        return RunState(self._run, self.progress, self.learners, self._collection, self._random)

    def state_dict(self) -> dict[str, Any]:
        """Everything that the run's future depends on. Every rank must call it."""
        return self._state().save(self._parts())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a state of any format. Every rank must call it."""
        self._state().restore(self._parts(), state)
        self._set_clocks()

    def load_policy_state(self, state: Mapping[str, Any]) -> None:
        """Take from a saved state only what acting needs: the actors, and the env's transforms."""
        self._state().restore_policy(state)

    def continue_in(self, folder: RunFolder) -> None:
        """Write to the folder of an earlier run, which has been claimed. `resume` calls this."""
        self.origin = folder.origin()
        self._recorder.adopt(folder)

    def close(self) -> None:
        """Close the environments and release the run's folder, without saving."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None and self._started and self._close.alive:
            self.finish()
        self.close()
