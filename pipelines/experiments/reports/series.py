"""One metric of one run, over frames or seconds."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from truestep.pipelines.experiments.reports.statistics import Array
from truestep.pipelines.runs import metrics_log
from truestep.pipelines.runs.stored_run import StoredRun


@dataclass(frozen=True)
class Series:
    """
    Attributes:
        end: How far its last value holds, which is to the end of a run that has finished.
        is_fixed: Whether it is of a policy that does not learn, and so has one value throughout.
        start: The untrained policy's value, if the log tells it. Only figures show it.
    """

    run: StoredRun
    x: Array
    values: Array
    end: float
    is_fixed: bool = False
    start: float | None = None

    def covers(self, x: float) -> bool:
        return bool(self.x[0] <= x <= self.end)

    def leveled(self, end: float) -> "Series":
        """Its mean, from 0 to `end`."""
        return Series(self.run, np.array([0.0, end]), np.full(2, self.values.mean()), end, True)

    def at(self, x: float) -> float:
        """The logged value, or one on the line between its neighbours."""
        return float(np.interp(x, self.x, self.values))

    def along(self, points: Array) -> Array:
        """At evenly spaced points. Where it has several values near one, their mean is taken."""
        between = np.interp(points, self.x, self.values)
        if len(points) < 2:
            return between
        reach = (points[1] - points[0]) / 2
        first, last = (np.searchsorted(self.x, points + shift) for shift in (-reach, reach))
        sums = np.concatenate([[0], self.values.cumsum()])
        counts = last - first
        return np.where(counts > 1, (sums[last] - sums[first]) / counts.clip(1), between)


def is_metric(key: str, metric: str) -> bool:
    """A metric's name may leave out the group, and the loss, that its key starts with."""
    return key == metric or key.endswith(f"/{metric}")


def read_series(run: StoredRun, metrics: Sequence[str], against: str) -> dict[str, Series]:
    """By key, for each key that is one of the metrics and has a value."""
    log = run.path / metrics_log.NAME
    batches: dict[str, list[Array]] = defaultdict(list)
    for rows in metrics_log.partial_rows(log, metrics, against):
        for key in dict.fromkeys(itertools.chain.from_iterable(rows)):
            if any(is_metric(key, metric) for metric in metrics):
                pairs = [[row[against] for row in rows], [row.get(key) for row in rows]]
                batches[key].append(np.array(pairs, np.float64))
    end = metrics_log.latest_values(log).get(against, 0) if run.status == "finished" else 0
    found, first = {}, next(metrics_log.each_row(log), {})
    for key, own in batches.items():
        points = np.concatenate(own, axis=1)
        x, values = points[:, np.isfinite(points[1])]  # A missing value has become NaN.
        if len(x):
            start = _before_learning(key, first, run.settings)
            is_fixed = run.settings.get("played_by") is not None and not _learns(first)
            found[key] = Series(run, x, values, float(max(end, x[-1])), is_fixed, start)
    return found


def _learns(row: Mapping[str, Any]) -> bool:
    return any(is_metric(key, "lr") for key in row)


def _before_learning(key: str, first: Mapping[str, Any], settings: Mapping[str, Any]) -> Any:
    """The value at frame 0, if the first row of the log tells it."""
    if is_metric(key, "eval/return"):
        return first.get(key.removesuffix("return") + "initial_return")
    # On-policy, the first batch is played before any update.
    is_untrained = "frames_per_batch" in settings or first.get("updates") == 0
    return first.get(key) if is_metric(key, "train/return") and is_untrained else None
