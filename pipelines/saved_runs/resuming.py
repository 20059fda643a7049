"""Going on with a run from its last good checkpoint."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from truestep.components.errors import SetupError
from truestep.components.notices import notice
from truestep.components.optim.hooks import ScheduleHook
from truestep.pipelines.runs.checkpoints import Checkpoints
from truestep.pipelines.runs.run_folder import RunFolder
from truestep.pipelines.saved_runs.rebuilding import Build, needs_python, rebuild, saved_config
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.settings.stored import changed_on_resume
from truestep.pipelines.training.learner import steppers_of
from truestep.pipelines.training.pipeline import Pipeline


def resume(
    run_dir: str | Path,
    /,
    *,
    build: Build | None = None,
    config_class: type[RunSettings] | None = None,
    **changes: Any,
) -> Pipeline:
    """The pipeline of a run, as it was at its last good checkpoint.

    Args:
        run_dir: The run's folder, to which the pipeline goes on writing.
        build: Makes the pipeline from the settings. Needed if the run was given parts in Python.
        config_class: Needed only if no recipe file made the run.
        changes: Settings that replace the saved ones.
    """
    folder = RunFolder(run_dir)
    if build is None and folder.origin().swapped:
        raise needs_python(folder, "resume")
    if "run_dir" in changes:
        raise SetupError(
            "run_dir: a resumed run stays in its folder; copy the folder to branch off"
        )
    saved = saved_config(folder, config_class)
    config = changed_on_resume(saved, changes | {"run_dir": folder.path})

    with ExitStack() as on_failure:
        on_failure.callback(folder.close)
        if os.environ.get("RANK", "0") == "0":
            folder.claim()
        latest = Checkpoints(folder.path).latest_good()
        if latest is None and folder.status() != "running":
            raise SetupError(f"the checkpoints of {folder.path} are gone, so it cannot be resumed")
        pipeline = rebuild(folder, config, build, resuming=latest is not None)
        on_failure.callback(pipeline.close)
        pipeline.continue_in(folder)
        if latest is None:
            notice(
                f"{folder.path} has no checkpoint yet, so the run starts again from its beginning."
            )
        else:
            pipeline.load_state_dict(latest[1])
            notice(_describe_resuming(pipeline, latest[0]))
        on_failure.pop_all()
    return pipeline


def _describe_resuming(pipeline: Pipeline, checkpoint: Path) -> str:
    text = f"Resuming from {checkpoint}, at {pipeline.progress.frames:,} frames."
    if pipeline.finished:
        return f"{text} The run is complete; raise total_frames to train further."
    if _rate_has_run_out(pipeline):
        return f"{text} The schedule of lr has reached 0, so nothing is learnt without a new lr."
    return text


def _rate_has_run_out(pipeline: Pipeline) -> bool:
    for stepper in steppers_of(pipeline.learners).values():
        hook = stepper.hooks.get("lr")
        if isinstance(hook, ScheduleHook) and callable(hook.schedule):
            return hook.present_value() == hook.schedule(10**15) == 0
    return False
