"""What a grid's worker does with a job. It has a process to itself, which ends with the job."""

import contextlib
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Literal

from truestep.components.errors import Interrupted, SetupError, TruestepError
from truestep.pipelines.experiments.grid.jobs import Job

if TYPE_CHECKING:
    from truestep.pipelines.training.pipeline import Pipeline

LOG = "output.log"

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass
class Outcome:
    """
    Attributes:
        status: "refused" is a failure whose cause lies in the settings.
        error: One line.
    """

    status: Literal["finished", "stopped", "refused", "failed"]
    error: str = ""
    warnings: list[str] = field(default_factory=list)


Task = Callable[[Job], Outcome]


def train(job: Job) -> Outcome:
    """Train to the end. What the run prints goes to a file in its folder."""

    def to_the_end() -> None:
        job.folder.mkdir(parents=True, exist_ok=True)
        _redirect_output(job.folder / LOG)
        pipeline = job.open()
        _count_only_one_signal(pipeline)
        try:
            pipeline.run()
        except Interrupted:
            if not pipeline.finished:  # Otherwise the signal came in its last iteration.
                raise

    return _attempt(job, to_the_end)


def rehearse(job: Job) -> Outcome:
    """Build a new run and close it, which finds what only its environment and networks show."""

    def build() -> None:
        _redirect_output(Path(os.devnull))
        job.open().close()

    return _attempt(job, build)


def _attempt(job: Job, action: Callable[[], None]) -> Outcome:
    warnings = _KeepsWarnings()
    logging.getLogger("truestep").addHandler(warnings)
    try:
        with job.in_its_directory():
            action()
    except KeyboardInterrupt:
        return Outcome("stopped")
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        kind = "" if isinstance(error, TruestepError) else f"{type(error).__name__}: "
        line = " ".join(f"{kind}{error}".split())
        return Outcome(
            "refused" if isinstance(error, SetupError) else "failed", line, warnings.seen
        )
    return Outcome("finished", warnings=warnings.seen)


class _KeepsWarnings(logging.Handler):
    """For the grid to show, since nobody reads the log of a run that went well."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.seen: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)
        self.seen.append(record.getMessage().strip())


def _redirect_output(file: Path) -> None:
    """Also what simulators and compilers write past Python."""
    log = file.open("a", buffering=1, encoding="utf-8", errors="backslashreplace")
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    sys.stdout = sys.stderr = log
    logging.getLogger("truestep").propagate = False
    logging.lastResort = logging.NullHandler()  # _KeepsWarnings prints them.


def _count_only_one_signal(pipeline: "Pipeline") -> None:
    """A run takes a second signal for an order to stop without saving.

    But a terminal or a scheduler signals the grid and its workers alike, and the grid passes its
    own signal on as well.
    """
    from truestep.pipelines.logging.observers import Observer, RunStatus

    class OneSignal(Observer):
        def begin(self, status: RunStatus) -> None:
            stop = signal.getsignal(signal.SIGTERM)

            def stop_once(number: int, frame: FrameType | None) -> None:
                for each in STOP_SIGNALS:
                    signal.signal(each, signal.SIG_IGN)
                if callable(stop):
                    stop(number, frame)

            with contextlib.suppress(ValueError):  # Only the main thread can handle signals.
                for each in STOP_SIGNALS:
                    signal.signal(each, stop_once)

    pipeline.add_observer(OneSignal())
