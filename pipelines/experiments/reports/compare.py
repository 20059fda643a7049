"""From folders of runs to a comparison."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from truestep.components.errors import SetupError, suggest
from truestep.pipelines.experiments.reports.caveats import caveats
from truestep.pipelines.experiments.reports.comparison import Comparison, Task
from truestep.pipelines.experiments.reports.marl_eval import is_json, read_marl_eval
from truestep.pipelines.experiments.reports.naming import (
    method_names,
    task_names,
    unsaid_differences,
)
from truestep.pipelines.experiments.reports.reference import (
    explain_lack,
    read_references,
    references_for,
    require_comparable,
)
from truestep.pipelines.experiments.reports.series import Series, is_metric, read_series
from truestep.pipelines.experiments.reports.sorting import (
    SortedRun,
    grouped,
    sort_runs,
    without_repeats,
)
from truestep.pipelines.experiments.reports.statistics import Array
from truestep.pipelines.experiments.reports.tables import Formula, format_number
from truestep.pipelines.runs import metrics_log
from truestep.pipelines.runs.stored_run import StoredRun, run_paths_under
from truestep.pipelines.runs.wording import counted, shortest

_logger = logging.getLogger("truestep")

_RETURNS = ("train/return", "eval/return")
_RUNS_PER_PROCESS = 8  # For fewer, starting a process does not pay.

_Logs = dict[Path, dict[str, Series]]
_ByMethod = dict[str, list[Series]]


def compare_runs(
    paths: str | Path | Iterable[str | Path],
    metric: str | None = None,
    *,
    against: Literal["frames", "seconds"] = "frames",
    at: float | None = None,
    minimize: bool = False,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    labels: Mapping[str, str] | None = None,
    math_labels: Mapping[str, str] | None = None,
    reference: bool = False,
    processes: int = 1,
) -> Comparison:
    """Sort runs into tasks and methods, and compare the methods. It does not import torch.

    Args:
        paths: Runs, folders that hold runs, or files of marl-eval's JSON.
        metric: A key of the runs' rows, which may leave out the group. Where several groups have
            it, each counts as a task. By default "train/return", or with JSON or the reference
            "eval/return".
        against: What the runs' progress is measured in.
        at: Where to compare. By default it is, on each task, where the shortest run ends.
        minimize: Whether lower values are better.
        ranges: By task, the worst and the best value, which are normalised to 0 and 1. By default
            they are the extremes that any run has logged up to the point of comparison.
        labels: New names for methods and tasks, by the names that they would have.
        math_labels: The same, but what stands between dollar signs is set as a formula.
        reference: Whether to add the results that the package ships for the same tasks.
        processes: The most that may read the runs, which is what takes the time.
    """
    if against not in ("frames", "seconds"):
        raise SetupError(f"runs are compared against frames or seconds, and not {against!r}")
    if at is not None and not 0 < at < math.inf:
        raise SetupError(f"the point of comparison must be a positive number, but is {at}")
    given = [Path(x).expanduser() for x in ([paths] if isinstance(paths, str | Path) else paths)]
    if not given:
        raise SetupError("there is no run to compare")
    files = list(dict.fromkeys(filter(is_json, given)))
    metric = metric or ("eval/return" if files or reference else "train/return")
    if reference:
        require_comparable(metric, against)
    folders = _find_runs([path for path in given if not is_json(path)])
    stored, logs = _read_runs(folders, metric, against, processes)
    runs = without_repeats(sort_runs(_having(metric, stored, logs))) if stored else []
    methods, tasks = method_names(runs), task_names(runs)
    panels = _by_task_and_method(runs, tasks, methods, logs, metric)
    imported = [run for file in files for run in read_marl_eval(file, metric, against)]
    added = _add_imported(imported, panels, methods, metric)
    if reference:
        added += _add_references(runs, tasks, panels)
    all_methods = list(dict.fromkeys([*methods, *added]))
    formulas = {name: Formula.checked(label) for name, label in (math_labels or {}).items()}
    names = _renamed(all_methods, list(panels), {**(labels or {}), **formulas})
    limits = _checked_ranges(ranges or {}, {panel: names[panel] for panel in panels})
    found = {}
    for panel, (key, by_method) in panels.items():
        name, series = names[panel], {names[m]: own for m, own in by_method.items()}
        series = _with_fixed_players_level(series, at)
        point = _common_point(name, series, against) if at is None else float(at)
        if series := _covering(point, series, against):
            worst, best = limits.get(name) or _extremes(series, point, minimize)
            found[name] = Task(series, point, worst, best, _returns(key, series, logs, point))
    if not found:
        raise SetupError(f"no run has a value of {metric} at {format_number(point)} {against}")

    present = [names[m] for m in all_methods if any(names[m] in t.series for t in found.values())]
    notes = {names[m]: words for m, words in unsaid_differences(runs, methods, tasks).items()}
    comparison = Comparison(metric, against, list(dict.fromkeys(present)), found, notes)
    for caveat in caveats(comparison, runs):
        _logger.warning(caveat)
    return comparison


def _find_runs(paths: Iterable[str | Path]) -> list[Path]:
    found: dict[Path, Path] = {}
    for path in paths:
        folders = run_paths_under(path)
        if not folders:
            raise SetupError(f"there is no run in or under {path}")
        found |= {folder.resolve(): folder for folder in folders}
    return list(found.values())


def _read_runs(
    folders: Sequence[Path], metric: str, against: str, processes: int
) -> tuple[list[StoredRun], _Logs]:
    read = partial(_read_run, metrics=[metric, *_RETURNS], against=against)
    workers = min(processes, len(folders) // _RUNS_PER_PROCESS)
    if workers < 2:
        found = list(map(read, folders))
    else:
        with ProcessPoolExecutor(workers) as pool:
            found = list(pool.map(read, folders))
    return [run for run, _ in found], {run.path: series for run, series in found}


def _read_run(
    folder: Path, metrics: Sequence[str], against: str
) -> tuple[StoredRun, dict[str, Series]]:
    run = StoredRun.read(folder)
    series = read_series(run, metrics, against)
    for team, groups in run.settings.get("teams", {}).items():
        for key in [key for key in series if key.startswith(f"{team}/")]:
            for group in groups:  # The team's return stands for those of its groups.
                series.pop(group + key.removeprefix(team), None)
    return run, series


def _having(metric: str, runs: Sequence[StoredRun], logs: _Logs) -> list[StoredRun]:
    lacking = [run for run in runs if not any(is_metric(key, metric) for key in logs[run.path])]
    if len(lacking) == len(runs):
        rows = [metrics_log.latest_values(run.path / metrics_log.NAME) for run in runs]
        if not any(rows):
            raise SetupError(f"{shortest(runs[0].path)} has not finished an iteration yet")
        keys = {key for row in rows for key in row}
        hint = suggest(metric, keys | {key.partition("/")[2] for key in keys})
        if "eval/" in metric and not any("eval/" in key for key in keys):
            hint = ". Runs have it only if they are evaluated, with eval_episodes above 0"
        raise SetupError(f"no run has the metric {metric!r}{hint}")
    _leave_out(lacking, f"no value of {metric}")
    return [run for run in runs if run not in lacking]


def _leave_out(runs: Sequence[StoredRun], lack: str) -> None:
    if runs:
        others = f" and {counted(len(runs) - 1, 'other run')}" if len(runs) > 1 else ""
        _logger.warning(f"Left out, with {lack}: {shortest(runs[0].path)}{others}.")


def _by_task_and_method(
    runs: Sequence[SortedRun],
    tasks: Sequence[str],
    methods: Sequence[str],
    logs: _Logs,
    metric: str,
) -> dict[str, tuple[str, _ByMethod]]:
    """With the metric's key. Where one run has several, as its groups do, each is a task."""
    panels: dict[str, tuple[str, _ByMethod]] = {}
    for same in grouped(zip(tasks, methods, runs, strict=True), lambda entry: entry[0]):
        keys = [[k for k in logs[run.stored.path] if is_metric(k, metric)] for *_, run in same]
        is_split = any(len(own) > 1 for own in keys)
        for (task, method, run), own in zip(same, keys, strict=True):
            for key in own:
                prefix = key.removesuffix(metric).rstrip("/")
                name = f"{task} ({prefix})" if is_split and prefix else task
                _, by_method = panels.setdefault(name, (key, defaultdict(list)))
                by_method[method].append(logs[run.stored.path][key])
                by_method[method].sort(key=lambda series: series.run.settings["seed"])
    return panels


def _add_imported(
    imported: Sequence[Series],
    panels: dict[str, tuple[str, _ByMethod]],
    taken: Sequence[str],
    metric: str,
) -> list[str]:
    """Put each run in the panel of its task's name, and give the names of their methods."""
    methods, seen = [], dict[tuple[str, ...], Series]()
    for series in imported:
        own = series.run.settings
        task, method = own["task"], own["algorithm"]
        if (first := seen.setdefault((task, method, own["run"]), series)) is not series:
            raise SetupError(
                f"{shortest(first.run.path)} and {shortest(series.run.path)} have the same task, "
                "algorithm and run. Leave one out, or rename its algorithm."
            )
        task = next((name for name in panels if name.casefold() == task.casefold()), task)
        methods.append(f"{method} (JSON)" if method in taken else method)
        panels.setdefault(task, (metric, defaultdict(list)))[1][methods[-1]].append(series)
    return methods


def _add_references(
    runs: Sequence[SortedRun], tasks: Sequence[str], panels: dict[str, tuple[str, _ByMethod]]
) -> list[str]:
    """Put the shipped results in the panels of their tasks, and give the names of their methods."""
    known, methods, lacks = read_references(), [], []
    for same in grouped(zip(tasks, runs, strict=True), lambda entry: entry[0]):
        task, own = same[0][0], [run for _, run in same]
        found = references_for(own, known)
        if not found:
            lacks.append(explain_lack(own[0], known))
        elif task not in panels:
            lacks.append(f"the reference for {task} has one group of agents, but the run several")
        elif (first := min(x.frames[0] for x in found if not x.is_fixed)) > _reach(panels[task][1]):
            lacks.append(
                f"the reference for {task} is first evaluated at {first:,} frames, which a run has "
                "not reached. Extend it with truestep resume RUN --total-frames"
            )
        else:
            by_method = panels[task][1]
            for reference in found:
                is_taken = reference.name in by_method  # By a user's label.
                methods.append(f"{reference.name} (shipped)" if is_taken else reference.name)
                by_method[methods[-1]] = list(reference.series())
    if not methods:
        raise SetupError(lacks[0] if lacks else "the reference needs a run, to know the task")
    for lack in lacks:
        _logger.warning(f"{lack[0].upper()}{lack[1:]}.")
    return methods


def _reach(series: _ByMethod) -> float:
    """Where the shortest run that learns ends."""
    ends = (run.end for own in series.values() for run in own if not run.is_fixed)
    return float(min(ends, default=math.inf))


def _with_fixed_players_level(series: _ByMethod, at: float | None) -> _ByMethod:
    """A fixed player's score holds at any point, however short its run."""
    runs = [run for own in series.values() for run in own]
    end = max(at or 0, *(run.end for run in [x for x in runs if not x.is_fixed] or runs))
    return {m: [x.leveled(end) if x.is_fixed else x for x in own] for m, own in series.items()}


def _renamed(methods: list[str], tasks: list[str], labels: Mapping[str, str]) -> dict[str, str]:
    for name in labels:
        if name not in [*methods, *tasks]:
            hint = suggest(name, [*methods, *tasks]) or f"; there are {[*methods, *tasks]}"
            raise SetupError(f"no method or task is called {name!r}{hint}")
    for kind, names in (("methods", methods), ("tasks", tasks)):
        for same in grouped(names, lambda name: labels.get(name, name)):
            if len(same) > 1:
                raise SetupError(f"the {kind} {same[0]!r} and {same[1]!r} would have one label")
    return {name: labels.get(name, name) for name in [*methods, *tasks]}


def _checked_ranges(
    ranges: Mapping[str, tuple[float, float]], labels: Mapping[str, str]
) -> dict[str, tuple[float, float]]:
    """By label. A task may be given by its label or by the name that this has replaced."""
    for name, (worst, best) in ranges.items():
        if name not in [*labels, *labels.values()]:
            hint = suggest(name, labels) or f"; there are {list(labels)}"
            raise SetupError(f"no task is called {name!r}{hint}")
        if worst == best or not math.isfinite(best - worst):
            raise SetupError(f"the range of {name} needs two different, finite numbers")
    return {labels.get(name, name): ends for name, ends in ranges.items()}


def _common_point(task: str, series: _ByMethod, against: str) -> float:
    runs = [run for own in series.values() for run in own]
    first_to_end, furthest = min(runs, key=lambda run: run.end), max(run.end for run in runs)
    # Runs of one length end up to an iteration apart, which is not worth a warning.
    if first_to_end.end < 0.9 * furthest and (against == "frames" or _is_cut_off(first_to_end)):
        _logger.warning(
            f"{task} is compared at {format_number(first_to_end.end)} {against}, where "
            f"{shortest(first_to_end.run.path)} ends. Others reach {format_number(furthest)}; "
            "--at chooses another point."
        )
    return first_to_end.end


def _is_cut_off(series: Series) -> bool:
    return series.run.status != "finished"


def _covering(point: float, series: _ByMethod, against: str) -> _ByMethod:
    """Nothing is extrapolated."""
    missing = [one.run for runs in series.values() for one in runs if not one.covers(point)]
    _leave_out(missing, f"no value at {format_number(point)} {against}")
    kept = {method: [run for run in runs if run.covers(point)] for method, runs in series.items()}
    return {method: runs for method, runs in kept.items() if runs}


def _extremes(series: _ByMethod, point: float, minimize: bool) -> tuple[float, float]:
    runs = [run for own in series.values() for run in own]
    values = np.concatenate([np.append(run.values[run.x <= point], run.at(point)) for run in runs])
    low, high = float(values.min()), float(values.max())
    return (high, low) if minimize else (low, high)


def _returns(key: str, series: _ByMethod, logs: _Logs, point: float) -> dict[str, dict[str, Array]]:
    """The returns of the group that `key` belongs to, for the methods whose runs all have them."""
    returns: dict[str, dict[str, Array]] = defaultdict(dict)
    for name in _RETURNS:
        for method, runs in series.items():
            others = [
                other
                for run in runs
                for own, other in logs.get(run.run.path, {}).items()
                if own != key and is_metric(own, name) and key.startswith(own.removesuffix(name))
            ]
            if len(others) == len(runs) and all(other.covers(point) for other in others):
                returns[name][method] = np.array([other.at(point) for other in others])
    return dict(returns)
