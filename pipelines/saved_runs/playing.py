"""The returns of saved policies, alone or with each other."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from truestep.components.errors import SetupError, suggest
from truestep.components.networks.actor import joint_policy
from truestep.pipelines.evaluation.video import VideoWriter
from truestep.pipelines.exporting.archive import policy_file
from truestep.pipelines.exporting.exported_policy import ExportedPolicy
from truestep.pipelines.runs.checkpoints import Checkpoints, choose_checkpoint, find_checkpoint
from truestep.pipelines.runs.run_folder import RunFolder
from truestep.pipelines.saved_runs.opened import for_playing
from truestep.pipelines.saved_runs.rebuilding import Build, needs_python, rebuild, saved_config
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.training.pipeline import Pipeline

Returns = dict[str, NDArray[np.float64]]


def evaluate(
    run_dir: str | Path,
    /,
    episodes: int = 100,
    *,
    best: bool = False,
    checkpoint: int | str | Path | None = None,
    groups: Mapping[str, str | Path] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    seed: int | None = None,
    video: str | Path | None = None,
    build: Build | None = None,
    config_class: type[RunSettings] | None = None,
) -> Returns:
    """The returns of a saved policy's episodes, by group ("" for a single agent).

    Args:
        run_dir: The run's folder, which is only read, or one of its checkpoint files.
        episodes: How many to play.
        best: Take the checkpoint with the best evaluation, instead of the latest.
        checkpoint: Take this one: its iteration, or its file.
        groups: For some groups, another run or checkpoint file whose actor plays them.
        env_kwargs: Changes to the run's own.
        seed: For the starting states. By default they are those of the run's own evaluations.
        video: A .gif or .mp4 file to record one episode in.
        build: As for `resume`. Without it, a run that was given networks in Python is played
            through its exported policy.
        config_class: As for `resume`.
    """
    if episodes < 1:
        raise SetupError(f"episodes must be at least 1, but got {episodes}")
    writer = None if video is None else VideoWriter(Path(video).expanduser())
    folder, file = choose_checkpoint(run_dir, best, checkpoint)
    with closing(open_players(folder, file, env_kwargs, seed, build, config_class)) as host:
        actors = dict(host.actors)
        for group, other in (groups or {}).items():
            if group not in actors:
                hint = suggest(group, actors)
                raise SetupError(f"there is no group {group!r}, only {list(actors)}{hint}")
            actors[group] = host.guest(other).actor_for(group, host)
        if writer is not None:
            writer.record(host.pipeline.make_evaluator(1, render=True), joint_policy(actors))
        with host.pipeline.make_evaluator(min(episodes, host.num_envs)) as evaluator:
            return evaluator(joint_policy(actors), episodes)


@dataclass
class Players:
    """The actors of one checkpoint, and the pipeline whose environments they can play in."""

    folder: RunFolder
    pipeline: Pipeline
    actors: dict[str, nn.Module]
    num_envs: int

    def guest(self, run: str | Path, best: bool = False) -> "Players":
        """Another run's players, built for this run's `env_kwargs`, such as its size of team."""
        folder, file = choose_checkpoint(run, best)
        own, theirs = self.pipeline.config.env, folder.settings()["env"]
        if Path(own).name != Path(theirs).name:
            raise SetupError(f"{self.folder.path} plays {own}, but {folder.path} plays {theirs}")
        guest = open_players(folder, file, self.pipeline.config.env_kwargs)
        guest.close()
        return guest

    def actor_for(self, group: str, host: "Players") -> nn.Module:
        """This run's actor for a group, if it fits the environments of `host`."""
        if self.pipeline.exports.has_transforms or host.pipeline.exports.has_transforms:
            raise SetupError("runs whose environments have transforms cannot play together")
        own, wanted = self.pipeline.spaces.get(group), host.pipeline.spaces[group]
        if own != wanted:
            raise SetupError(
                f"the group {group!r} of {self.folder.path} does not fit {host.folder.path}: it "
                f"has {own}, where {wanted} is needed"
            )
        return self.actors[group]

    def close(self) -> None:
        self.pipeline.close()


def open_players(
    folder: RunFolder,
    file: Path | None,
    env_kwargs: Mapping[str, Any] | None = None,
    seed: int | None = None,
    build: Build | None = None,
    config_class: type[RunSettings] | None = None,
) -> Players:
    """Those of the checkpoint `file`, or else of the latest."""
    swapped = folder.origin().swapped
    exported = build is None and bool({"actor", "encoder", "memory"} & set(swapped))
    if build is None and ("env" in swapped or (exported and file is not None)):
        raise needs_python(folder, "evaluate")
    saved = saved_config(folder, config_class)
    config = for_playing(saved, env_kwargs).replace(
        seed=saved.seed if seed is None else seed, device="cpu" if exported else "auto"
    )
    with ExitStack() as on_failure:
        pipeline = rebuild(folder, config, build, resuming=True, playing=True)
        on_failure.callback(pipeline.close)
        actors = {name: learner.actor for name, learner in pipeline.learners.items()}
        if exported:
            actors |= _exported_policies(pipeline, folder)
        else:
            pipeline.load_policy_state(find_checkpoint(file or folder.path))
        on_failure.pop_all()
    return Players(folder, pipeline, actors, saved.num_envs)


def _exported_policies(pipeline: Pipeline, folder: RunFolder) -> dict[str, nn.Module]:
    policies: dict[str, nn.Module] = {}
    latest = Checkpoints(folder.path).latest_good()
    for name in pipeline.exports.groups:
        file = folder.path / policy_file(name)
        # The file has the transforms in it, and would apply them a second time.
        if not file.exists() or pipeline.exports.has_transforms:
            raise needs_python(folder, "evaluate")
        policies[name] = policy = ExportedPolicy(file, pipeline.spaces[name])
        # A run that was extended and then killed has trained on since it wrote the file.
        if latest and not policy.has_weights(latest[1]["learners"][name]["actor"]):
            raise needs_python(folder, "evaluate")
    return policies
