"""Building a run again from what its folder records, and resuming it."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from truestep.components.errors import SetupError
from truestep.components.notices import notice
from truestep.components.optim.hook_state import schedule_hooks
from truestep.pipelines import context
from truestep.pipelines.runs.checkpoints import Checkpoints
from truestep.pipelines.runs.origin import load_recipe, recipe
from truestep.pipelines.runs.run_folder import RunFolder
from truestep.pipelines.settings import usage
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.settings.stored import as_stored, changed_on_resume
from truestep.pipelines.training.learner import steppers_of
from truestep.pipelines.training.pipeline import Pipeline

Build = Callable[[Any], Pipeline]


def saved_config(folder: RunFolder, config_class: type[RunSettings] | None) -> RunSettings:
    known, stored = config_class or _recipe_module(folder).Config, folder.settings()
    unknown = [name for name in stored if name not in known.model_fields]
    if unknown:
        raise SetupError(
            f"{folder.path} has the setting {unknown[0]!r}, which its recipe lacks. If the run had "
            "a Config of your own, pass that as config_class= to resume or evaluate."
        )
    return as_stored(known, stored)


def _recipe_module(folder: RunFolder) -> Any:
    name = folder.origin().recipe
    if name is None:
        raise SetupError(
            f"no recipe file made {folder.path}, so it can be opened only from Python, by giving "
            "truestep.pipelines.resume or evaluate both build= and config_class="
        )
    return load_recipe(name)


def rebuild(
    folder: RunFolder,
    config: RunSettings,
    build: Build | None,
    resuming: bool,
    playing: bool = False,
) -> Pipeline:
    # Its settings were accounted for when it began.
    with (
        context.setting(context.resuming, resuming),
        context.setting(context.playing, playing),
        usage.recording_reads(),
    ):
        return (build or recipe(_recipe_module(folder).build))(config)


def needs_python(folder: RunFolder, function: str) -> SetupError:
    origin = folder.origin()
    parts = ", ".join(f"{name}=..." for name in origin.swapped)
    return SetupError(
        f"{folder.path} was given its {' and '.join(origin.swapped)} in Python, which its record "
        f"cannot rebuild. Call truestep.pipelines.{function}({str(folder.path)!r}, "
        f"build=lambda config: {origin.name}.build(config, {parts}))"
    )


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
            if not pipeline.finished and folder.status() == "finished":
                _require_a_rate(pipeline)
            notice(_describe_resuming(pipeline, latest[0]))
        on_failure.pop_all()
    return pipeline


def _describe_resuming(pipeline: Pipeline, checkpoint: Path) -> str:
    text = f"Resuming from {checkpoint}, at {pipeline.progress.frames:,} frames."
    if pipeline.finished:
        return f"{text} The run is complete; raise total_frames to train further."
    return text


def _require_a_rate(pipeline: Pipeline) -> None:
    """Extending a run whose rate has fallen to 0 for good would only seem to train it."""
    for group, stepper in steppers_of(pipeline.learners).items():
        for hook in schedule_hooks(stepper.hooks).values():
            if hook.name not in ("lr", "critic_lr") or not callable(hook.schedule):
                continue
            if hook.present_value() == hook.schedule(10**15) == 0:
                own = hook.name in pipeline.config.group_changes.get(group, ())
                flag = f"groups.{group}.{hook.name}" if own else hook.name.replace("_", "-")
                raise SetupError(
                    f"the schedule of {hook.name} has reached 0, so nothing more would be learnt. "
                    f"Give a new one with --{flag}."
                )
