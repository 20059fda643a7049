"""The JSON of marl-eval (Gorsane et al., 2022), which BenchMARL and Mava write.

It nests environment, task, algorithm, run and step. A step has a "step_count" and a list of
numbers for each metric.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from truestep.components.errors import SetupError
from truestep.pipelines.experiments.reports.comparison import Comparison, Task
from truestep.pipelines.experiments.reports.series import Series
from truestep.pipelines.experiments.reports.statistics import Array
from truestep.pipelines.runs.origin import Origin
from truestep.pipelines.runs.stored_run import StoredRun
from truestep.pipelines.runs.wording import write_output

_LEVELS = ("environment", "task", "algorithm", "run")
_OTHER_NAMES = {"return": ("episode_return", "mean_episode_return")}  # Mava's.
_COUNTERS = {"frames": "step_count", "seconds": "elapsed_time"}
_MOST_BYTES = 10**9


def is_json(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".json"


def name_in_json(metric: str) -> str:
    """Its metrics are those of evaluations, so "eval/return" is "return" there."""
    return metric.replace("eval/final_info/", "").replace("eval/", "").replace("/", "_")


def read_marl_eval(file: Path, metric: str, against: str) -> list[Series]:
    """A series for each run. Its settings are the run's names at the four levels, and a seed."""
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise SetupError(f"{file} has more than {_MOST_BYTES:,} bytes")
        content = json.loads(file.read_bytes())
    except OSError as error:
        raise SetupError(f"cannot read {file}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{file} is not JSON: {error}") from None
    found = []
    for seed, (names, steps) in enumerate(_runs_in(content, (str(file),))):
        points = [
            _point(step, (*names, name), name_in_json(metric), _COUNTERS[against])
            for name, step in steps.items()
            if "absolute" not in name
        ]
        if not points:
            raise _malformed(names, "has no steps")
        x, values = np.array(sorted(points)).T
        settings = dict(zip(_LEVELS, names[1:], strict=True)) | {"seed": seed}
        run = StoredRun(file.resolve().joinpath(*names[1:]), Origin(), "finished", settings, [], [])
        found.append(Series(run, x, values, float(x[-1])))
    return found


def _runs_in(
    entry: Any, where: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    level = (*_LEVELS, "step")[len(where) - 1]
    if not isinstance(entry, dict) or not entry:
        raise _malformed(where, f"must be a mapping with an entry for each {level}")
    if level == "step":
        yield where, entry
        return
    for name, inner in entry.items():
        yield from _runs_in(inner, (*where, name))


def _point(step: Any, where: tuple[str, ...], metric: str, counter: str) -> tuple[float, float]:
    if not isinstance(step, dict):
        raise _malformed(where, "must be a mapping of step_count and metrics")
    name = next((x for x in (metric, *_OTHER_NAMES.get(metric, ())) if x in step), metric)
    means = []
    for key in (counter, name):
        if key not in step:
            raise _malformed(where, f"has no {key!r}, only {list(step)}")
        numbers = step[key] if isinstance(step[key], list) else [step[key]]
        if not numbers or not all(isinstance(x, int | float) and abs(x) < 1e300 for x in numbers):
            raise _malformed((*where, key), "must be a finite number, or a list of them")
        means.append(float(np.mean(numbers)))
    return means[0], means[1]


def _malformed(where: tuple[str, ...], fault: str) -> SetupError:
    return SetupError(f"{where[0]}: {' > '.join(where[1:]) or 'its content'} {fault}")


def write_marl_eval(comparison: Comparison, file: str | Path) -> None:
    """Every run at equally many points, as marl-eval demands, up to where they are compared."""
    if comparison.against != "frames":
        raise SetupError("marl-eval counts frames, so its table cannot go with --against seconds")
    metric, content = name_in_json(comparison.metric), dict[str, Any]()
    logged = {name: _points_of(task) for name, task in comparison.tasks.items()}
    count = min(map(len, logged.values()))
    for name, task in comparison.tasks.items():
        points = logged[name][np.linspace(len(logged[name]) - 1, 0, count).round().astype(int)][
            ::-1
        ]
        content.setdefault(_environment_of(task.series), {})[name] = {
            method.replace(",", ";"): {  # It refuses commas.
                f"run_{number}": _steps(run, points, metric, task)
                for number, run in enumerate(runs)
            }
            for method, runs in task.series.items()
        }
    write_output(file, json.dumps(content, indent=1).encode())


def _points_of(task: Task) -> Array:
    """Those of the run that logged least often, which every run covers."""
    runs = [run for own in task.series.values() for run in own]
    learning = [run for run in runs if not run.is_fixed] or runs
    x, first = min((run.x for run in learning), key=len), max(run.x[0] for run in runs)
    return np.append(x[(first <= x) & (x < task.at)], task.at)


def _steps(run: Series, points: Array, metric: str, task: Task) -> dict[str, Any]:
    values = [run.at(x) for x in points]
    steps: dict[str, Any] = {
        f"step_{number}": {"step_count": round(x), metric: [value]}
        for number, (x, value) in enumerate(zip(points.tolist(), values, strict=True), start=1)
    }
    return steps | {
        "absolute_metrics": {metric: [(min if task.best < task.worst else max)(values)]}
    }


def _environment_of(series: Mapping[str, list[Series]]) -> str:
    settings = [run.run.settings for runs in series.values() for run in runs]
    named = [own["environment"] for own in settings if "env" not in own]
    is_vmas = all("continuous_actions" in own and own["env"].isidentifier() for own in settings)
    return str(named[0]) if named else "vmas" if is_vmas else "other"
