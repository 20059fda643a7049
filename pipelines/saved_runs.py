"""Resuming and evaluating a run from its folder."""

import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.components.errors import SetupError
from truestep.components.networks.actor import GroupPolicy
from truestep.pipelines.checkpoints import BEST, Checkpoints, find_checkpoint
from truestep.pipelines.export import ExportedPolicy, policy_file
from truestep.pipelines.origin import Origin, load_recipe, recipe
from truestep.pipelines.pipeline import Pipeline
from truestep.pipelines.run import Run
from truestep.pipelines.run_folder import RunFolder
from truestep.pipelines.settings import Settings
from truestep.pipelines.video import VideoWriter

_logger = logging.getLogger("truestep")

Build = Callable[[Any], Pipeline]


def resume(
    run_dir: str | Path,
    /,
    *,
    build: Build | None = None,
    config_class: type[Settings] | None = None,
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
    origin = folder.origin()
    if build is None and origin.swapped:
        raise _needs_python(folder, origin, "resume")
    saved = _saved_config(folder, config_class)
    if "run_dir" in changes:
        raise SetupError(
            "run_dir: a resumed run stays in its folder; copy the folder to branch off"
        )
    if changes.get("total_episodes") is not None:
        changes.setdefault("total_frames", None)
    for name in changes.keys() & {"env_kwargs", "groups"}:
        changes[name] = _merged(
            getattr(saved, name, {}), changes[name], 2 if name == "groups" else 1
        )
    config = saved.replace(**changes, run_dir=folder.path).resolved()
    _refuse_fixed_changes(saved, config)

    if os.environ.get("RANK", "0") == "0":
        folder.claim()
    try:
        pipeline = _rebuild(folder, config, build)
        pipeline._recorder.adopt(folder)
    except BaseException:
        folder.close()
        raise
    try:
        pipeline.origin = origin
        _load_latest(pipeline, folder)
    except BaseException:
        pipeline.close()
        raise
    return pipeline


def _merged(saved: Any, changes: Any, depth: int) -> Any:
    if not (depth and isinstance(saved, dict) and isinstance(changes, dict)):
        return changes
    return saved | {key: _merged(saved.get(key), new, depth - 1) for key, new in changes.items()}


def _load_latest(pipeline: Pipeline, folder: RunFolder) -> None:
    latest = Checkpoints(folder.path).latest_good()
    if latest is None and (folder.path / "curves.png").exists():
        raise SetupError(f"the checkpoints of {folder.path} are gone, so it cannot be resumed")
    if latest is None:
        pipeline._start_from_other_runs()
        note = f"{folder.path} has no checkpoint yet, so the run starts again from its beginning."
    else:
        pipeline.load_state_dict(latest[1])
        note = f"Resuming from {latest[0]}, at {pipeline.progress.frames:,} frames."
        if pipeline.finished:
            note += " The run is complete; raise total_frames to train further."
        elif _rate_has_run_out(pipeline):
            note += " The schedule of lr has reached 0, so nothing is learnt without a new lr."
    if pipeline.ranks.rank == 0:
        _logger.warning(note)


def _rate_has_run_out(pipeline: Pipeline) -> bool:
    rate = pipeline.config.lr
    stepper = next(one.stepper for one in pipeline.learners.values() if one.stepper)
    return callable(rate) and stepper.clocks.evaluate(rate) == rate(10**15) == 0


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
    config_class: type[Settings] | None = None,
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
    origin = folder.origin()
    exported = build is None and bool({"actor", "encoder"} & set(origin.swapped))
    if build is None and ("env" in origin.swapped or (exported and best)):
        raise _needs_python(folder, origin, "evaluate")
    writer = None if video is None else VideoWriter(Path(video).expanduser())
    saved = _saved_config(folder, config_class)
    config = saved.replace(
        env_kwargs=saved.env_kwargs | dict(env_kwargs or {}),
        seed=saved.seed if seed is None else seed,
        num_envs=1,
        compile=False,
        device="cpu" if exported else "auto",
    )
    with _rebuild(folder, config, build) as pipeline:
        policy = (
            _exported_policy(pipeline, folder)
            if exported
            else _saved_policy(pipeline, folder, best)
        )
        if writer is not None:
            writer.record(pipeline.make_evaluator(1, render=True), policy)
        evaluator = pipeline.make_evaluator(min(episodes, saved.num_envs))
        try:
            return evaluator(policy, episodes)
        finally:
            evaluator.close()


def _saved_policy(pipeline: Pipeline, folder: RunFolder, best: bool) -> Any:
    file = Checkpoints(folder.path).path / BEST
    if best and not file.exists():
        raise SetupError(f"{folder.path} has no best checkpoint, because it was never evaluated")
    saved = find_checkpoint(file if best else folder.path)["learners"]
    for name, learner in pipeline.learners.items():
        if name not in saved:
            raise SetupError(f"the run has the groups {list(saved)}, but not {name!r}")
        learner.load_actor(saved[name])
    return pipeline.policy


def _exported_policy(pipeline: Pipeline, folder: RunFolder) -> Any:
    policies = {}
    for name, spaces in pipeline._collection.groups.items():
        if not (folder.path / policy_file(name)).exists():
            raise _needs_python(folder, folder.origin(), "evaluate")
        policies[name] = ExportedPolicy(folder.path / policy_file(name), spaces)
    return policies[""] if "" in policies else GroupPolicy(policies)


def _saved_config(folder: RunFolder, config_class: type[Settings] | None) -> Settings:
    config_class = config_class or _recipe_module(folder).Config
    return config_class(**folder.settings())


def _recipe_module(folder: RunFolder) -> Any:
    name = folder.origin().recipe
    if name is None:
        raise SetupError(
            f"no recipe file made {folder.path}, so it can be opened only from Python, by giving "
            "truestep.pipelines.resume or evaluate both build= and config_class="
        )
    return load_recipe(name)


def _rebuild(folder: RunFolder, config: Settings, build: Build | None) -> Pipeline:
    token = Run.resuming.set(True)
    try:
        return build(config) if build else recipe(_recipe_module(folder).build)(config)
    finally:
        Run.resuming.reset(token)


def _needs_python(folder: RunFolder, origin: Origin, function: str) -> SetupError:
    parts = ", ".join(f"{name}=..." for name in origin.swapped)
    return SetupError(
        f"{folder.path} was given its {' and '.join(origin.swapped)} in Python, which its record "
        f"cannot rebuild. Call truestep.pipelines.{function}({str(folder.path)!r}, "
        f"build=lambda config: {origin.name}.build(config, {parts}))"
    )


def _refuse_fixed_changes(saved: Any, changed: Any, prefix: str = "") -> None:
    if (saved.inverse_dynamics_weight == 0) != (changed.inverse_dynamics_weight == 0):
        raise SetupError(
            f"{prefix}inverse_dynamics_weight: 0 leaves the loss out, and a resumed run cannot "
            "gain or lose one. Use a schedule that is 0, or start a new run with init_from."
        )
    for name in sorted(saved.fixed_settings):
        before, after = getattr(saved, name), getattr(changed, name)
        if name == "env":  # Its file may have moved.
            before, after = (Path(env).name if ".py:" in env else env for env in (before, after))
        if before != after:
            raise SetupError(
                f"{prefix}{name} cannot change on resume (the run has {before}, not {after})"
            )
    for group in {*getattr(saved, "groups", ()), *getattr(changed, "groups", ())}:
        _refuse_fixed_changes(saved.for_group(group), changed.for_group(group), f"groups.{group}.")
