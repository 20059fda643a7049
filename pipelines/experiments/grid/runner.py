"""Carrying out a grid's jobs, several at a time."""

import argparse
import contextlib
import importlib.util
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

from truestep.components.errors import Interrupted, SetupError, TruestepError, missing_extra
from truestep.pipelines.experiments.grid import work
from truestep.pipelines.experiments.grid.jobs import Job
from truestep.pipelines.experiments.grid.on_ray import RayTasks
from truestep.pipelines.experiments.grid.processes import Processes
from truestep.pipelines.experiments.grid.view import View, listing, say, show_warnings, summary
from truestep.pipelines.experiments.grid.work import Outcome, Task
from truestep.pipelines.runs.wording import counted, shortest

_REFRESH_SECONDS = 0.25


@dataclass(frozen=True)
class Options:
    """How a grid is carried out, as the flags of `add_flags` say."""

    parallel: int | None = None
    dry_run: bool = False
    address: str | None = None
    gpus_per_run: float = 0
    only: int | None = None

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser, cluster: bool = True) -> None:
        group = parser.add_argument_group("several runs")
        group.add_argument("--parallel", type=int, metavar="N", help="runs at a time [1]")
        group.add_argument("--dry-run", action="store_true", help="only check and list the runs")
        if cluster:
            group.add_argument("--address", help="of a Ray cluster, which is filled by default")
            group.add_argument("--gpus-per-run", type=float, default=0, help="on a cluster [0]")

    @classmethod
    def from_flags(cls, flags: argparse.Namespace) -> Self:
        return cls(**{k: v for k, v in vars(flags).items() if k in cls.__dataclass_fields__})

    def __post_init__(self) -> None:
        if self.parallel is not None and self.parallel < 1:
            raise SetupError(f"--parallel must be at least 1, but got {self.parallel}")
        if not self.gpus_per_run >= 0 or (self.gpus_per_run and self.address is None):
            raise SetupError("--gpus-per-run takes a number from 0 up, and needs --address")
        if self.address is not None and importlib.util.find_spec("ray") is None:
            raise missing_extra("--address", "tune")
        if has_ranks() and (self.address or (self.parallel or 1) > 1):
            raise SetupError("under torchrun, runs take turns: leave out --parallel and --address")


class Workers(Protocol):
    def start(self, task: Task, job: Job) -> None: ...
    def ended(self, seconds: float) -> list[tuple[Job, Outcome]]: ...
    def stop(self) -> None: ...
    def close(self) -> None: ...


def has_ranks() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def carry_out(
    jobs: Sequence[Job], folder: Path, options: Options, prepare: Callable[[], Path]
) -> None:
    """Rehearse the jobs and train them. Raises if not all of them have finished in the end.

    Args:
        jobs: All of the grid's, also those that have finished.
        prepare: Called once nothing can be refused any more. It gives a file in the folder,
            which every machine of a cluster must see.
    """
    warned: set[str] = set()
    if options.address is None and not has_ranks():  # A cluster may have envs that are not here.
        _rehearse(jobs, options.parallel or 1, warned)
    if options.dry_run:
        say(f"{listing(jobs)}\n{_count(jobs, folder)}")
    elif has_ranks():
        _train_in_turn(jobs, prepare)
    else:
        with _workers(options, prepare()) as (workers, parallel):
            say(f"{_count(jobs, folder)}, {parallel} at a time")
            _train(jobs, folder, workers, parallel, warned)
        if options.only is None:
            say(f"All have finished. Next: truestep compare {shortest(folder, quoted=True)}")


def _count(jobs: Sequence[Job], folder: Path) -> str:
    new, begun = (sum(job.state == state for job in jobs) for state in ("new", "begun"))
    return (
        f"{counted(len(jobs), 'run')} in {shortest(folder)}: {len(jobs) - new - begun} finished, "
        f"{begun} to resume, {new} to start"
    )


def _rehearse(jobs: Sequence[Job], parallel: int, warned: set[str]) -> None:
    distinct: dict[str, Job] = {}
    for job in jobs:
        if job.state == "new":
            distinct.setdefault(repr((job.recipe, job.settings | {"seed": None})), job)
    with contextlib.closing(Processes(parallel)) as workers:
        queue = _Queue(workers, work.rehearse, list(distinct.values()), parallel)
        while queue.waiting or queue.running:
            queue.fill()
            for job, outcome in queue.ended():
                if outcome.status == "refused":
                    raise SetupError(f"{job.name}: {outcome.error}")
                show_warnings(job, outcome, warned)


@contextlib.contextmanager
def _workers(options: Options, shared_file: Path) -> Iterator[tuple[Workers, int]]:
    """The workers, and how many runs they take at a time."""
    if options.address is None:
        with contextlib.closing(Processes(options.parallel or 1)) as processes:
            yield processes, options.parallel or 1
        return
    from truestep.pipelines.experiments.tune.cluster import started_ray

    with (
        started_ray(options.address, options.parallel or 1),
        contextlib.closing(RayTasks(options.gpus_per_run, shared_file)) as tasks,
    ):
        yield tasks, options.parallel or tasks.room()


def _train_in_turn(jobs: Sequence[Job], prepare: Callable[[], Path]) -> None:
    """The ranks of a job belong to one run at a time, and a failure on one ends them all."""
    if is_first_rank():
        prepare()
    for job in jobs:
        if job.state != "finished":
            with job.in_its_directory():
                job.open().run()


def _train(
    jobs: Sequence[Job], folder: Path, workers: Workers, parallel: int, warned: set[str]
) -> None:
    outcomes: dict[str, Outcome] = {}
    queue = _Queue(workers, work.train, [job for job in jobs if job.state != "finished"], parallel)
    with contextlib.closing(View(jobs, warned)) as view, _noting_signals() as signals:
        has_stopped = False
        while (queue.waiting or queue.running) and len(signals) < 2:
            if signals and not has_stopped:
                has_stopped = True
                say("Saving each run after its iteration. Send the signal again to stop at once.")
                queue.waiting.clear()
                workers.stop()
            for job in queue.fill():
                view.started(job)
            for job, outcome in queue.ended():
                outcomes[job.name] = outcome
                view.ended(job, outcome)
            view.update(queue.running)
    outcomes |= {job.name: Outcome("stopped") for job in queue.running}

    say(f"\n{summary(jobs, outcomes)}\n")
    unfinished = sum(outcome.status != "finished" for outcome in outcomes.values())
    if signals:
        say(f"To resume, repeat the command, or: truestep resume {shortest(folder, quoted=True)}")
        raise Interrupted(signals[0])
    if unfinished:
        raise TruestepError(
            f"{unfinished} of {counted(len(jobs), 'run')} did not finish. Repeat the command to "
            "try again from the last checkpoints."
        )


class _Queue:
    def __init__(self, workers: Workers, task: Task, jobs: Sequence[Job], parallel: int) -> None:
        self._workers, self._task, self._parallel = workers, task, parallel
        self.waiting = deque(jobs)
        self.running: list[Job] = []

    def fill(self) -> list[Job]:
        """Start as many jobs as there is room for, and give them."""
        before = len(self.running)
        while self.waiting and len(self.running) < self._parallel:
            self.running.append(self.waiting.popleft())
            self._workers.start(self._task, self.running[-1])
        return self.running[before:]

    def ended(self) -> list[tuple[Job, Outcome]]:
        ended = self._workers.ended(_REFRESH_SECONDS) if self.running else []
        for job, _ in ended:
            self.running.remove(job)
        return ended


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    received: list[int] = []
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in work.STOP_SIGNALS:
                before = signal.signal(number, lambda number, _: received.append(number))
                restore.callback(signal.signal, number, before)
        yield received
