"""What the two loops share: counting, evaluating, logging, saving and stopping."""

import dataclasses
import logging
import signal
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDictBase
from torchrl.checkpoint import StopOnSignal

from truestep.components.envs.batched import BatchedEnv
from truestep.components.errors import SetupError
from truestep.components.networks.actor import GroupPolicy
from truestep.components.seeding import RandomStream
from truestep.pipelines.collection import Collection
from truestep.pipelines.console import Console
from truestep.pipelines.evaluation import Evaluator
from truestep.pipelines.groups import prefixed
from truestep.pipelines.init_from import take_weights
from truestep.pipelines.launch import Interrupted
from truestep.pipelines.learner import Learner
from truestep.pipelines.origin import Origin
from truestep.pipelines.recorder import Recorder
from truestep.pipelines.run import Run
from truestep.pipelines.run_folder import Row
from truestep.pipelines.tally import Tally

_logger = logging.getLogger("truestep")


@dataclass
class Progress:
    """What is complete, over all ranks and the whole life of the run."""

    iterations: int = 0
    frames: int = 0
    episodes: int = 0
    seconds: float = 0.0
    best_score: float | None = None


class Pipeline:
    """A run in progress. Iterate over it for one row of metrics per iteration, or call `run`.

    Iteration can be left and taken up again. The environments are closed when the run ends or
    fails, on `close`, on leaving a `with` block, and when the pipeline is garbage.

    Args:
        run: The settings, device and ranks.
        collector: Any TorchRL collector.
        learners: One learner, or one for each agent group by its name.
    """

    def __init__(self, run: Run, collector: Any, learners: Learner | Mapping[str, Learner]) -> None:
        self.config, self.ranks, self.collector = run.config, run.ranks, collector
        self.learners = dict(learners) if isinstance(learners, Mapping) else {"": learners}
        if not any(learner.stepper for learner in self.learners.values()):
            raise SetupError("every group is frozen, so nothing would learn")
        actors = {name: learner.actor for name, learner in self.learners.items()}
        self.policy = actors[""] if "" in actors else GroupPolicy(actors)
        self.origin, self.progress = Origin(), Progress()
        self._run = run
        self._collection = Collection(run, collector, list(self.learners))
        self._random = RandomStream(run.seed("training", run.ranks.rank))
        self._recorder = Recorder(run)
        self._signals = StopOnSignal(on_request=self._acknowledge_signal)
        self._stop_signal: str | None = None
        self._evaluator = self.make_evaluator() if run.source and run.config.eval_episodes else None
        if run.config.eval_episodes and self._evaluator is None:
            raise SetupError("evaluation needs environments: use run.open_envs, or eval_episodes=0")

        resources = ExitStack()
        resources.callback(self._recorder.close)
        resources.callback(collector.shutdown)
        if self._evaluator is not None:
            resources.callback(self._evaluator.close)
        self._resources, self._close = resources, weakref.finalize(self, resources.close)
        self._start_from_other_runs()
        self._set_clocks()

    def _iterate(self, tally: Tally) -> None:
        """Collect and learn for one iteration."""
        raise NotImplementedError

    @property
    def learner(self) -> Learner:
        """The only learner."""
        if len(self.learners) > 1:
            raise SetupError(f"there are several learners, {list(self.learners)}: use .learners")
        return next(iter(self.learners.values()))

    @property
    def run_dir(self) -> Path | None:
        """Where the run is written. A default folder is chosen when training starts."""
        return self._recorder.path

    @property
    def finished(self) -> bool:
        config, progress = self.config, self.progress
        limits = (config.total_frames, progress.frames), (config.total_episodes, progress.episodes)
        return any(limit is not None and count >= limit for limit, count in limits)

    def run(self) -> Row:
        """Train to the end, showing progress, and return the last row.

        Ctrl-C or SIGTERM lets the iteration finish, saves, and raises `KeyboardInterrupt`.
        """
        row: Row = {}
        with self, ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                stack.enter_context(self._signals)
            self._start()
            console = Console(self, silent=self.ranks.rank > 0)
            try:
                for row in self:
                    console.show(row)
            finally:
                console.close()
            console.summarize()
        if self._stop_signal is not None and not self.finished:
            raise Interrupted(signal.Signals[self._stop_signal])
        return row

    def __iter__(self) -> Iterator[Row]:
        return self

    def __next__(self) -> Row:
        if not self._close.alive:
            if self.finished or self._stop_signal:
                raise StopIteration
            raise SetupError("this pipeline has been closed")
        try:
            self._start()
            row = None if self.finished else self._advance()
            if self.finished or self._stop_signal:
                self._recorder.finish(self.learners, self._collection.groups)
                self.close()
        except BaseException:
            self.close()
            raise
        if row is None:
            raise StopIteration
        return row

    def _start(self) -> None:
        progress = self.progress
        self._recorder.start(self.origin, progress.iterations, progress.frames, not self.finished)

    def _advance(self) -> Row:
        began, progress, tally = time.perf_counter(), self.progress, Tally()
        if torch.get_num_threads() != self._run.threads:
            torch.set_num_threads(self._run.threads)
        with self._random.active():
            self._iterate(tally)
        self._collection.add_info(tally)
        parts, signals = zip(
            *self.ranks.gather((tally.local(), self._signals.signal_name)), strict=True
        )
        tally.combine(parts)
        self._stop_signal = next(filter(None, signals), None)
        progress.iterations += 1
        progress.frames += tally.frames
        progress.episodes += tally.episodes

        row: Row = {"iteration": progress.iterations, "frames": progress.frames}
        row |= {"episodes": progress.episodes, "updates": 0, "seconds": 0.0} | tally.means()
        steppers = {name: one.stepper for name, one in self.learners.items() if one.stepper}
        for name, stepper in steppers.items():
            row |= tally.of_stepper(name, stepper)
        row["updates"] = max(stepper.updates for stepper in steppers.values())
        self._set_clocks()

        def due(every: int | None) -> bool:
            crossed = every and progress.frames // every > (progress.frames - tally.frames) // every
            return self.finished or bool(crossed)

        is_best = False
        if self._evaluator is not None and due(self.config.eval_every):
            returns = self._recorder.on_first_rank(self.evaluate)
            row |= {prefixed(name, "eval/return"): float(r.mean()) for name, r in returns.items()}
            # Of one group, since the returns of competing teams would cancel.
            score = float(returns[next(iter(steppers))].mean())
            is_best = progress.best_score is None or score >= progress.best_score
            progress.best_score = score if is_best else progress.best_score
        row["seconds"] = progress.seconds = progress.seconds + time.perf_counter() - began
        saving = is_best or bool(self._stop_signal) or due(self.config.checkpoint_every)
        self._recorder.record(row, self.state_dict() if saving else None, is_best)
        return row

    def _set_clocks(self) -> None:
        for learner in self.learners.values():
            if learner.stepper is not None:
                clocks, progress = learner.stepper.clocks, self.progress
                clocks.frames, clocks.episodes = progress.frames, progress.episodes
                clocks.iterations = progress.iterations

    def _acknowledge_signal(self, name: str) -> None:
        if self.ranks.rank == 0:
            _logger.warning(
                f"\n{name}: saving after this iteration. Send it again to stop at once."
            )

    def make_evaluator(self, num_envs: int | None = None, render: bool = False) -> Evaluator:
        run, config, seed = self._run, self.config, self._run.seed("evaluation")
        members = range(num_envs or min(config.eval_episodes or config.num_envs, config.num_envs))
        source, device = run.source, run.device

        def make_envs() -> BatchedEnv:
            assert source is not None
            return source(members, seed, device, render)

        return Evaluator(make_envs, list(self.learners), seed, config.eval_max_steps)

    def evaluate(self, episodes: int | None = None) -> dict[str, NDArray[np.float64]]:
        """The returns of episodes with deterministic actions, by group ("" for a single agent)."""
        episodes = episodes or self.config.eval_episodes or 10
        if self._evaluator is not None and self._close.alive:
            return self._evaluator(self.policy, episodes)
        evaluator = self.make_evaluator()
        try:
            return evaluator(self.policy, episodes)
        finally:
            evaluator.close()

    def _start_from_other_runs(self) -> None:
        for name, learner in self.learners.items():
            path = learner.init_from or self.config.init_from
            if path is not None and not Run.resuming.get():
                take_weights(
                    learner, name, path, self.config.to_data(), announce=self.ranks.rank == 0
                )

    def state_dict(self) -> dict[str, Any]:
        """Everything that the run's future depends on. Every rank must call it."""
        return {
            "settings": self.config.to_data(),
            "progress": dataclasses.asdict(self.progress),
            "learners": {name: learner.state_dict() for name, learner in self.learners.items()},
            "loop": self._shared_state(),
            "ranks": self.ranks.gather(
                {
                    "random": self._random.state_dict(),
                    "collection": self._collection.state_dict(),
                    "loop": self._local_state(),
                }
            ),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["learners"].keys() != self.learners.keys():
            saved, here = list(state["learners"]), list(self.learners)
            raise SetupError(f"the saved run has the groups {saved}, but this one has {here}")
        for name, learner in self.learners.items():
            learner.load_state_dict(state["learners"][name])
        self.progress = Progress(**state["progress"])
        self._set_clocks()
        same_ranks = len(state["ranks"]) == self.ranks.size
        own = state["ranks"][self.ranks.rank if same_ranks else 0]
        fresh_seed = self._run.seed("resumed", self.progress.frames, self.ranks.rank)
        same_envs = all(
            state["settings"].get(name) == value
            for name, value in self.config.to_data().items()
            if name in ("env_kwargs", "max_episode_steps")
        )
        if not same_envs:
            self.progress.best_score = None
        obstacle = None if same_envs else "their settings have changed"
        obstacle = obstacle if same_ranks else "the number of ranks has changed"
        self._random = RandomStream(fresh_seed)
        with self._random.active():
            continues = self._collection.load_state_dict(own["collection"], fresh_seed, obstacle)
        if same_ranks:
            self._random.load_state_dict(own["random"])
        self._load_loop_state(state["loop"], own["loop"], same_ranks, continues)

    def _shared_state(self) -> dict[str, Any]:
        """The loop's own state that is the same on all ranks."""
        return {}

    def _local_state(self) -> dict[str, Any]:
        return {}

    def _load_loop_state(
        self, shared: Mapping[str, Any], local: Mapping[str, Any], same_ranks: bool, continues: bool
    ) -> None:
        """`local` is this rank's only if `same_ranks`. Open episodes go on only if `continues`."""

    def _collect(self, tally: Tally) -> TensorDictBase:
        return self._collection.next_batch(tally)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
