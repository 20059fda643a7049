"""The numbers of a comparison, and the tables that show them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from truestep.pipelines.experiments.reports import statistics
from truestep.pipelines.experiments.reports.series import Series
from truestep.pipelines.experiments.reports.statistics import Array, Band
from truestep.pipelines.experiments.reports.tables import Best, Cell, Estimate, Table

_POINTS = 100


@dataclass(frozen=True)
class Task:
    """
    Attributes:
        series: By method, the metric of each run.
        at: The frame or second at which the methods are compared.
        worst, best: The values that are normalised to 0 and to 1.
        beside: By name and method, other metrics of the runs at the same point.
    """

    series: dict[str, list[Series]]
    at: float
    worst: float
    best: float
    beside: dict[str, dict[str, Array]]

    def normalize(self, values: Array) -> Array:
        return (values - self.worst) / ((self.best - self.worst) or 1)


@dataclass(frozen=True)
class Comparison:
    """What `compare_runs` has found. An estimate is a named tuple of `value`, `low` and `high`.

    Attributes:
        metric: What is compared.
        against: "frames" or "seconds".
        methods: Their names.
        tasks: By name. Each has `at`, the point of comparison, and `worst` and `best`, the values
            that are normalised to 0 and 1.
        notes: By method, the settings in which it differs from others beyond what its name says.
    """

    metric: str
    against: str
    methods: list[str]
    tasks: dict[str, Task]
    notes: dict[str, list[str]]

    @cached_property
    def scores(self) -> dict[str, dict[str, Array]]:
        """By method and task, each run's value at the point of comparison, in the seeds' order."""
        return {
            method: {
                name: np.array([run.at(task.at) for run in task.series[method]])
                for name, task in self.tasks.items()
                if method in task.series
            }
            for method in self.methods
        }

    @cached_property
    def shared_tasks(self) -> list[str]:
        """The tasks that every method has. All that is aggregated is over these."""
        return [name for name, task in self.tasks.items() if len(task.series) == len(self.methods)]

    @cached_property
    def normalized(self) -> dict[str, dict[str, Array]]:
        """By method and shared task, the scores on a scale from the task's worst to its best."""
        if not self.shared_tasks:
            return {}
        return {
            method: {name: self.tasks[name].normalize(scores[name]) for name in self.shared_tasks}
            for method, scores in self.scores.items()
        }

    @cached_property
    def by_task(self) -> dict[str, dict[str, Estimate]]:
        """By method and task, the interquartile mean of the scores."""
        return {
            method: {name: statistics.interquartile_mean([runs]) for name, runs in scores.items()}
            for method, scores in self.scores.items()
        }

    @cached_property
    def iqm(self) -> dict[str, Estimate]:
        """By method, the interquartile mean of the normalised scores of all its runs."""
        return {m: statistics.interquartile_mean(self._normalized(m)) for m in self.normalized}

    @cached_property
    def profiles(self) -> dict[str, Band]:
        """By method, the fraction of runs whose normalised score is above each threshold `x`."""
        scores = [runs for method in self.normalized for runs in self._normalized(method)]
        everything = np.concatenate([[0, 1], *scores])
        thresholds = np.linspace(everything.min(), everything.max(), 2 * _POINTS + 1)
        return {
            method: statistics.performance_profile(self._normalized(method), thresholds)
            for method in self.normalized
        }

    @cached_property
    def improvement(self) -> dict[tuple[str, str], Estimate]:
        """For each pair of methods, the probability that a run of the first beats the second's."""
        found = {}
        for first, second in itertools.combinations(self.normalized, 2):
            pair = self._normalized(first), self._normalized(second)
            value, low, high = found[first, second] = statistics.probability_of_improvement(*pair)
            found[second, first] = Estimate(1 - value, 1 - high, 1 - low)
        return found

    @cached_property
    def curves(self) -> dict[str, dict[str, Band]]:
        """By task and method, the interquartile mean for as far as all its runs go."""
        return {
            name: {method: _curve(runs) for method, runs in task.series.items()}
            for name, task in self.tasks.items()
        }

    @cached_property
    def overall_curves(self) -> dict[str, Band]:
        """By method, the same for normalised scores, with `x` as a fraction of each task's `at`."""
        tasks, curves = [self.tasks[name] for name in self.shared_tasks], {}
        for method in self.normalized:
            runs = [(task, run) for task in tasks for run in task.series[method]]
            first = max(run.x[0] / task.at for task, run in runs)
            x = _points(first, 1, max(int((run.x <= task.at).sum()) for task, run in runs))
            normalized = [
                task.normalize(np.stack([run.along(x * task.at) for run in task.series[method]]))
                for task in tasks
            ]
            curves[method] = statistics.interquartile_band(x, normalized)
        return curves

    def _normalized(self, method: str) -> list[Array]:
        return list(self.normalized[method].values())

    def table(self) -> Table:
        """For a paper: a column for each method, a row for each task, and then the aggregates.

        Its `save(file)` writes .csv, .tex or .md.
        """
        rows: list[list[Cell]] = [
            [
                name,
                _whole(task.at),
                *_with_best(
                    [self.by_task[method].get(name) for method in self.methods],
                    task.best < task.worst,
                ),
            ]
            for name, task in self.tasks.items()
        ]
        rows += [[title, None, *cells] for title, *cells in self._aggregates()]
        counts = [sorted({len(runs) for runs in self.scores[m].values()}) for m in self.methods]
        rows.append(["Runs per task", None, *(_span(count) for count in counts)])
        return Table([self.metric, self.against, *self.methods], rows)

    def _aggregates(self) -> list[list[Cell]]:
        if not self.shared_tasks or len(self.methods) < 2:
            return []
        rows: list[list[Cell]] = [["Normalised IQM", *_with_best(list(self.iqm.values()))]]
        for other in self.methods:
            probabilities = (self.improvement.get((method, other)) for method in self.methods)
            rows.append([type(other)(f"P(beats {other})"), *probabilities])  # It may be a Formula.
        return rows

    def task_table(self) -> Table:
        """For the terminal: a row for each method on each task."""
        columns = list(dict.fromkeys(key for task in self.tasks.values() for key in task.beside))
        rows: list[list[Cell]] = []
        for name, task in self.tasks.items():
            for method, runs in task.series.items():
                beside = (task.beside.get(key, {}).get(method) for key in columns)
                estimates = (
                    None if v is None else statistics.interquartile_mean([v]) for v in beside
                )
                title = f"{name}: {method}" if len(self.tasks) > 1 else method
                own = self.by_task[method][name]
                rows.append([title, len(runs), _whole(task.at), own, *estimates])
        return Table(["", "runs", self.against, self.metric, *columns], rows)


def _with_best(cells: Sequence[Estimate | None], lowest: bool = False) -> list[Cell]:
    values = [cell.value for cell in cells if cell is not None]
    best = (min if lowest else max)(values) if len(values) > 1 else None
    return [Best(*cell) if cell is not None and cell.value == best else cell for cell in cells]


def _points(first: float, last: float, logged: int) -> Array:
    return np.unique(np.linspace(last, first, min(_POINTS, logged)))


def _curve(runs: list[Series]) -> Band:
    first = max(run.x[0] for run in runs)
    last = max(first, min(run.x[-1] for run in runs))
    x = _points(first, last, max(int((run.x <= last).sum()) for run in runs))
    return statistics.interquartile_band(x, [np.stack([run.along(x) for run in runs])])


def _whole(number: float) -> int | float:
    return round(number) if number >= 100 or number.is_integer() else number


def _span(counts: list[int]) -> Cell:
    return counts[0] if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
