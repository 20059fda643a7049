"""What a reader of a comparison would not suspect from its numbers."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from truestep.pipelines.experiments.reports.comparison import Comparison, Task
from truestep.pipelines.experiments.reports.series import Series
from truestep.pipelines.experiments.reports.sorting import SortedRun, differing
from truestep.pipelines.experiments.reports.tables import format_number
from truestep.pipelines.runs.wording import shortest


def caveats(comparison: Comparison, runs: Sequence[SortedRun]) -> Iterator[str]:
    settings = {run.stored.path: run.settings for run in runs}
    for method in comparison.methods:
        own = (run for task in comparison.tasks.values() for run in task.series.get(method, ()))
        if len({settings[x.run.path]["release"] for x in own if x.run.path in settings}) > 1:
            yield (
                f"The runs of {method} were begun by different releases, whose arithmetic may "
                "differ. They are taken together all the same."
            )
    for name in comparison.tasks:
        yield from _of_a_task(comparison, name, settings)
    aggregated = [s.run.path for t in comparison.shared_tasks for s in _all(comparison.tasks[t])]
    if len(comparison.methods) > 1 and len(set(aggregated)) < len(aggregated):
        yield (
            "The groups of one run count as separate tasks, so the aggregates' intervals are too "
            "narrow, and the returns of opponents cancel in them. Choose one group, as in --metric "
            f"GROUP/{comparison.metric}, or use `truestep crossplay`."
        )


def _of_a_task(
    comparison: Comparison, name: str, settings: Mapping[Path, Mapping[str, object]]
) -> Iterator[str]:
    task = comparison.tasks[name]
    if lacking := [method for method in comparison.methods if method not in task.series]:
        yield f"{name} is left out of the aggregates: it has no run of {lacking[0]}."
    differences = differing([settings[x.run.path] for x in _all(task) if x.run.path in settings])
    if any(setting.startswith("curriculum.") for setting in differences):
        yield (
            f"The runs on {name} have different curricula, so their training returns come from "
            "different stages. Their eval/return is comparable if all end on the same values."
        )
    stalest = min(_all(task), key=lambda series: series.x[-1])
    if stalest.x[-1] < 0.9 * task.at:
        yield (
            f"{shortest(stalest.run.path)} last logged {comparison.metric} at "
            f"{format_number(stalest.x[-1])} {comparison.against}, and that value is its score at "
            f"{format_number(task.at)}."
        )


def _all(task: Task) -> list[Series]:
    return [series for own in task.series.values() for series in own]
