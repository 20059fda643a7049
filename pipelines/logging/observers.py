"""Observers receive a run's rows of metrics: the console, TensorBoard, plots, and users' own."""

import contextlib
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from truestep.components.optim.stepper import Stepper
from truestep.pipelines.runs.metrics_log import Row
from truestep.pipelines.runs.origin import Origin
from truestep.pipelines.settings.base import RunSettings

_logger = logging.getLogger("truestep")


@dataclass
class Progress:
    """What is complete, over all ranks and the whole life of the run."""

    iterations: int = 0
    frames: int = 0
    episodes: int = 0
    seconds: float = 0.0
    best_score: float | None = None
    ended_early: bool = False  # By `finish` or a callback. A resumed run goes on regardless.

    def has_reached(self, config: RunSettings) -> bool:
        """Whether this is the end of a run with these settings."""
        limits = (
            (config.total_frames, self.frames),
            (config.total_episodes, self.episodes),
            (config.stop_at_return, self.best_score),
        )
        return self.ended_early or any(
            limit is not None and value is not None and value >= limit for limit, value in limits
        )


@dataclass(frozen=True)
class RunStatus:
    """What an observer can read about its run. `progress` and `learners` stay up to date."""

    config: RunSettings
    origin: Origin
    run_dir: Path
    ranks: int
    progress: Progress
    learners: Mapping[str, Any]

    @property
    def finished(self) -> bool:
        return self.progress.has_reached(self.config)

    @property
    def steppers(self) -> dict[str, Stepper]:
        """Those of the groups that learn."""
        return {name: one.stepper for name, one in self.learners.items() if one.stepper is not None}


class Observer:
    """Watches a run without changing it. Subclass it, and pass it to `pipeline.add_observer`.

    Only the first rank calls it. If it raises, it is dropped with a warning and training goes on.
    """

    def begin(self, status: RunStatus) -> None:
        """Called before the first row that this observer gets, also in a resumed run."""

    def observe(self, row: Row) -> None:
        """Called with each iteration's metrics, once they and any checkpoint are on disk."""

    def end(self, status: RunStatus) -> None:
        """Called when the run has finished or a signal has stopped it, after the export."""

    def close(self) -> None:
        """Called last, also if the run has failed."""


@dataclass
class Observers:
    """Passes each call on to several observers, so that none of them can end the run."""

    _members: list[Observer] = field(default_factory=list)
    _status: RunStatus | None = None

    def add(self, observer: Observer) -> None:
        self._members.append(observer)
        if (status := self._status) is not None:
            self._call(lambda one: one.begin(status), [observer])

    def begin(self, status: RunStatus) -> None:
        self._status = status
        self._call(lambda one: one.begin(status), self._members)

    def observe(self, row: Row) -> None:
        self._call(lambda one: one.observe(dict(row)), self._members)

    def end(self) -> None:
        if (status := self._status) is not None:
            self._call(lambda one: one.end(status), self._members)

    def close(self) -> None:
        self._call(_close, self._members)

    def _call(self, action: Callable[[Observer], None], observers: list[Observer]) -> None:
        if self._status is None:  # Not begun, or not the first rank.
            return
        for observer in list(observers):
            try:
                action(observer)
            except Exception as error:
                self._members.remove(observer)
                _logger.warning(
                    f"{type(observer).__name__} raised {type(error).__name__}: {error}. "
                    "The run goes on without it."
                )
                if action is not _close:
                    with contextlib.suppress(Exception):
                        observer.close()


def _close(observer: Observer) -> None:
    observer.close()
