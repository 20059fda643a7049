"""Resuming and evaluating a run from its folder."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.components.compiling.cache import has_compiler
from truestep.components.errors import SetupError
from truestep.components.networks.actor import joint_policy
from truestep.components.notices import notice
from truestep.components.optim.hooks import ScheduleHook
from truestep.pipelines.evaluation.export import ExportedPolicy, policy_file
from truestep.pipelines.evaluation.video import VideoWriter
from truestep.pipelines.learner import steppers_of
from truestep.pipelines.loops.pipeline import Pipeline
from truestep.pipelines.records.checkpoints import BEST, Checkpoints, find_checkpoint
from truestep.pipelines.records.origin import load_recipe, recipe
from truestep.pipelines.records.run_folder import RunFolder
from truestep.pipelines.run import Run
from truestep.pipelines.settings import usage
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.settings.stored import as_stored, changed_on_resume

Build = Callable[[Any], Pipeline]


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
        raise _needs_python(folder, "resume")
    if "run_dir" in changes:
        raise SetupError(
            "run_dir: a resumed run stays in its folder; copy the folder to branch off"
        )
    saved = _saved_config(folder, config_class)
    config = changed_on_resume(saved, changes | {"run_dir": folder.path})

    with ExitStack() as on_failure:
        on_failure.callback(folder.close)
        if os.environ.get("RANK", "0") == "0":
            folder.claim()
        latest = Checkpoints(folder.path).latest_good()
        if latest is None and folder.status() != "running":
            raise SetupError(f"the checkpoints of {folder.path} are gone, so it cannot be resumed")
        pipeline = _rebuild(folder, config, build, resuming=latest is not None)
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


def evaluate(
    run_dir: str | Path,
    /,
    episodes: int = 100,
    *,
    best: bool = False,
    env_kwargs: Mapping[str, Any] | None = None,
    seed: int | None = None,
    video: str | Path | None = None,
    build: Build | None = None,
    config_class: type[RunSettings] | None = None,
) -> dict[str, NDArray[np.float64]]:
    """The returns of a saved policy's episodes, by group ("" for a single agent).

    Args:
        run_dir: The run's folder, which is only read.
        episodes: How many to play.
        best: Take the checkpoint with the best evaluation, instead of the latest.
        env_kwargs: Changes to the run's own.
        seed: For the starting states. By default they are those of the run's own evaluations.
        video: A .gif or .mp4 file to record one episode in.
        build: As for `resume`. Without it, a run that was given networks in Python is played
            through its exported policy.
        config_class: As for `resume`.
    """
    if episodes < 1:
        raise SetupError(f"episodes must be at least 1, but got {episodes}")
    folder = RunFolder(run_dir)
    swapped = folder.origin().swapped
    exported = build is None and ("actor" in swapped or "encoder" in swapped)
    if build is None and ("env" in swapped or (exported and best)):
        raise _needs_python(folder, "evaluate")
    writer = None if video is None else VideoWriter(Path(video).expanduser())
    saved = _saved_config(folder, config_class)
    config = saved.replace(
        env_kwargs=saved.env_kwargs | dict(env_kwargs or {}),
        seed=saved.seed if seed is None else seed,
        num_envs=1,
        compile=saved.compile and has_compiler(),
        device="cpu" if exported else "auto",
    )
    with _rebuild(folder, config, build, resuming=True, playing=True) as pipeline:
        if exported:
            policy = _exported_policy(pipeline, folder)
        else:
            pipeline.load_policy_state(_checkpoint(folder, best))
            policy = pipeline.policy
        if writer is not None:
            writer.record(pipeline.make_evaluator(1, render=True), policy)
        with pipeline.make_evaluator(min(episodes, saved.num_envs)) as evaluator:
            return evaluator(policy, episodes)


def _checkpoint(folder: RunFolder, best: bool) -> dict[str, Any]:
    if not best:
        return find_checkpoint(folder.path)
    file = Checkpoints(folder.path).path / BEST
    if not file.exists():
        raise SetupError(f"{folder.path} has no best checkpoint, because it was never evaluated")
    return find_checkpoint(file)


def _exported_policy(pipeline: Pipeline, folder: RunFolder) -> Any:
    policies, latest = {}, Checkpoints(folder.path).latest_good()
    for name, spaces in pipeline.spaces.items():
        if not (folder.path / policy_file(name)).exists():
            raise _needs_python(folder, "evaluate")
        policies[name] = ExportedPolicy(folder.path / policy_file(name), spaces)
        # A run that was extended and then killed has trained on since it wrote the file.
        if latest and not policies[name].has_weights(latest[1]["learners"][name]["actor"]):
            raise _needs_python(folder, "evaluate")
    return joint_policy(policies)


def _saved_config(folder: RunFolder, config_class: type[RunSettings] | None) -> RunSettings:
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


def _rebuild(
    folder: RunFolder,
    config: RunSettings,
    build: Build | None,
    resuming: bool,
    playing: bool = False,
) -> Pipeline:
    with ExitStack() as stack:
        stack.callback(Run.resuming.reset, Run.resuming.set(resuming))
        stack.callback(Run.playing.reset, Run.playing.set(playing))
        stack.enter_context(usage.recording_reads())  # Its settings were accounted for before.
        return (build or recipe(_recipe_module(folder).build))(config)


def _needs_python(folder: RunFolder, function: str) -> SetupError:
    origin = folder.origin()
    parts = ", ".join(f"{name}=..." for name in origin.swapped)
    return SetupError(
        f"{folder.path} was given its {' and '.join(origin.swapped)} in Python, which its record "
        f"cannot rebuild. Call truestep.pipelines.{function}({str(folder.path)!r}, "
        f"build=lambda config: {origin.name}.build(config, {parts}))"
    )
