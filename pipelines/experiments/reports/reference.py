"""The results that the package ships for its presets, as curves to set beside a user's runs."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from truestep.components.errors import SetupError
from truestep.pipelines.experiments.reports.series import Series, is_metric
from truestep.pipelines.experiments.reports.sorting import OF_THE_TASK, SortedRun
from truestep.pipelines.runs.origin import Origin, bundled_module
from truestep.pipelines.runs.stored_run import StoredRun

METRIC = "eval/return"


@dataclass(frozen=True)
class Reference:
    """The evaluations of one method on one task.

    Attributes:
        method: A recipe, or the kind of a fixed player, such as "heuristic".
        frames: Of each evaluation.
        returns: For each seed, at each evaluation.
        starts: For each seed, the untrained policy's return.
        seconds: For each seed, how long its run took.
        settings: Those that the runs had in common.
    """

    method: str
    frames: list[int]
    seeds: list[int]
    returns: list[list[float]]
    starts: list[float | None]
    seconds: list[float]
    settings: dict[str, Any]

    @property
    def is_fixed(self) -> bool:
        return self.settings.get("played_by") is not None

    @property
    def name(self) -> str:
        return self.method if self.is_fixed else f"{self.method} (reference)"

    def is_for(self, run: SortedRun) -> bool:
        is_alike = all(run.stored.settings.get(n) == self.settings[n] for n in OF_THE_TASK)
        return is_alike and "env" not in run.stored.origin.swapped

    def series(self) -> Iterator[Series]:
        x = np.array(self.frames, float)
        for seed, returns, start in zip(self.seeds, self.returns, self.starts, strict=True):
            path = Path("reference", self.settings["env"], self.method, f"seed-{seed}")
            run = StoredRun(path, Origin(), "finished", self.settings | {"seed": seed}, [], [])
            yield Series(run, x, np.array(returns), float(x[-1]), self.is_fixed, start)


def results_file() -> Path:
    return Path(bundled_module("catalog").REFERENCE, "results.jsonl")


def read_references() -> list[Reference]:
    lines = results_file().read_text("utf-8").splitlines()
    return [Reference(**json.loads(line)) for line in lines]


def require_comparable(metric: str, against: str) -> None:
    if not is_metric(metric, METRIC):
        raise SetupError(f"the reference holds only {METRIC}, and not {metric}")
    if against != "frames":
        raise SetupError("the reference was timed on another machine, so compare it against frames")


def references_for(runs: Sequence[SortedRun], known: Iterable[Reference]) -> list[Reference]:
    """For runs of one task: its fixed player, and their recipes, or if it has none of those all."""
    of_task = [reference for reference in known if reference.is_for(runs[0])]
    recipes = {run.settings["recipe"] for run in runs}
    if not any(reference.method in recipes for reference in of_task):
        return of_task
    return [own for own in of_task if own.is_fixed or own.method in recipes]


def explain_lack(run: SortedRun, known: Sequence[Reference]) -> str:
    """Why no reference is for this run's task."""
    settings = run.stored.settings
    near = [own.settings for own in known if own.settings["env"] == settings["env"]]
    if not near or "env" in run.stored.origin.swapped:
        envs = ", ".join(sorted({own.settings["env"] for own in known}))
        return f"there is no reference for {settings['env']}, only for the bundled {envs}"
    tasks = " or ".join(dict.fromkeys(map(_arguments, near)))
    return (
        f"the reference for {settings['env']} has {tasks}, but the run {_arguments(settings)}. "
        "An argument counts even if it is the scenario's default"
    )


def _arguments(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={settings.get(name)}" for name in OF_THE_TASK if name != "env")
