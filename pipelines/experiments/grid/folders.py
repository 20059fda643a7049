"""A grid's folder: training a plan in it, and resuming whatever it holds."""

import contextlib
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from truestep.components.errors import SetupError
from truestep.pipelines.experiments.grid.jobs import Job, Recipe, State, limits_in
from truestep.pipelines.experiments.grid.matching import match, new_job
from truestep.pipelines.experiments.grid.plan import ConfigClassOf, PlannedRun
from truestep.pipelines.experiments.grid.runner import Options, carry_out, is_first_rank
from truestep.pipelines.experiments.grid.view import say
from truestep.pipelines.runs.formats import FORMAT, require_known_format
from truestep.pipelines.runs.run_folder import RunFolder
from truestep.pipelines.runs.stored_run import StoredRun, runs_under
from truestep.pipelines.runs.wording import counted, shortest, write_output
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.settings.files import overlay, read_own_file, to_yaml
from truestep.pipelines.settings.stored import as_stored, changed_on_resume

PLAN = "planned-runs.yaml"
"""The runs that had not begun when the grid last started, so that `resume` can start them."""

ChangesFor = Callable[[type[RunSettings]], dict[str, Any]]
"""Gives the settings to change in the runs of a recipe's `Config`."""


def train_grid(
    runs: Sequence[PlannedRun], folder: Path, recipes: ConfigClassOf | Recipe, options: Options
) -> None:
    """Skip the runs that have finished, resume those that were cut off, and start the rest."""
    folder = folder.expanduser().resolve()
    if (folder / "run.json").exists():
        raise SetupError(f"{shortest(folder)} is one run's folder. Choose another --run-dir.")
    only = options.only
    if only is not None and not 0 <= only < len(runs):
        raise SetupError(f"--only takes a run's number, from 0 to {len(runs) - 1}, but got {only}")
    matched = match(runs, folder, recipes, only)
    jobs = matched.jobs if only is None else [matched.jobs[only]]
    if matched.others and only is None and is_first_rank():
        say(f"{shortest(folder)} also holds {counted(matched.others, 'other run')}, left as is.")

    def prepare() -> Path:
        for path, label in matched.labels.items():
            if any(job.folder == path for job in jobs):
                _relabel(path, label)
        new = [
            asdict(replace(run, name=job.name))
            for run, job in zip(runs, matched.jobs, strict=True)
            if job.state == "new" and run.recipe is not None
        ]
        _write_plan(folder, {"format": FORMAT, "directory": str(Path.cwd()), "runs": new})
        return folder / PLAN

    carry_out(jobs, folder, options, prepare)


def _write_plan(folder: Path, plan: Mapping[str, Any]) -> None:
    draft = folder / f".{PLAN}.{uuid.uuid4().hex}.partial"  # The jobs of an array write at once.
    write_output(draft, to_yaml(plan).encode())
    draft.replace(folder / PLAN)


def _relabel(path: Path, label: str | None) -> None:
    with contextlib.closing(RunFolder(path)) as run:
        run.claim()
        run.write("config.yaml", to_yaml(run.stored_settings() | {"label": label}).encode())


def holds_runs(folder: Path) -> bool:
    """Whether it is a folder of runs, and not one run's."""
    if (folder / "run.json").exists():
        return False
    return any(folder.rglob("run.json")) or any(folder.rglob(PLAN))


def resume_all(
    folder: Path,
    config_class_of: ConfigClassOf,
    changes_for: ChangesFor | None,
    options: Options,
) -> None:
    """Resume every run under a folder, and start those that a grid there had planned."""
    folder = folder.expanduser().resolve()
    if sweep := next(folder.rglob("sweep.yaml"), None):
        raise SetupError(
            f"{shortest(sweep.parent)} holds a sweep, which stops weak trials on purpose. Repeat "
            "its `truestep tune` command to resume it."
        )
    jobs = []
    for run in runs_under(folder):
        job = _resuming(run, folder)
        if changes_for is not None:
            job = _with_changes(job, run, config_class_of, changes_for)
        jobs.append(job)
    begun = {job.folder for job in jobs}
    for file in sorted(folder.rglob(PLAN)):
        planned = _planned(file, folder, begun, config_class_of, changes_for)
        begun |= {job.folder for job in planned}
        jobs += planned
    if not jobs:
        raise SetupError(f"there is no run in or under {shortest(folder)}")
    carry_out(jobs, folder, options, lambda: folder)


def _resuming(run: StoredRun, folder: Path) -> Job:
    state: State = "finished" if run.status == "finished" else "begun"
    name = run.path.relative_to(folder).as_posix()
    return Job(name, run.path, state, None, {}, limits_in(run.settings))


def _with_changes(
    job: Job, run: StoredRun, config_class_of: ConfigClassOf, changes_for: ChangesFor
) -> Job:
    if run.origin.recipe is None:
        raise SetupError(f"{job.name}: no recipe file made it, so only Python can resume it")
    try:
        config_class = config_class_of(run.origin.recipe)
        changes = changes_for(config_class)
        config = changed_on_resume(as_stored(config_class, run.settings), changes)
    except SetupError as error:
        raise SetupError(f"{job.name}: {error}") from None
    return replace(job, state="begun", settings=changes, limits=limits_in(config.to_data()))


def _planned(
    file: Path,
    folder: Path,
    begun: set[Path],
    config_class_of: ConfigClassOf,
    changes_for: ChangesFor | None,
) -> list[Job]:
    plan = read_own_file(file)
    require_known_format(plan.get("format"), file)
    directory = Path(plan["directory"])
    jobs = []
    with contextlib.chdir(directory if directory.is_dir() else "."):
        for run in (PlannedRun(**entry) for entry in plan["runs"]):
            path = file.parent / run.name
            if path not in begun:
                changes = changes_for(config_class_of(str(run.recipe))) if changes_for else {}
                name = path.relative_to(folder).as_posix()
                changed = PlannedRun(name, run.recipe, overlay(run.settings, changes))
                jobs.append(new_job(changed, folder, config_class_of))
    return jobs
