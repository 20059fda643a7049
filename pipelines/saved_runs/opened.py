"""A saved run, opened to be looked at and played."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from tensordict import TensorDictBase
from torch import Tensor, nn

from truestep.components.errors import SetupError, suggest
from truestep.components.networks.actor import joint_policy
from truestep.components.stages.advantages import Advantages
from truestep.components.state.parts import load_parts
from truestep.components.state.seeding import RandomStream
from truestep.pipelines.evaluation.episodes import play_episodes
from truestep.pipelines.evaluation.video import VideoWriter
from truestep.pipelines.exporting.deployed import Deployed
from truestep.pipelines.exporting.loaded_policy import ExportedPolicy, has_weights, loaded_policies
from truestep.pipelines.exporting.saved_program import SavedProgram
from truestep.pipelines.runs.checkpoints import Checkpoints, choose_checkpoint, find_checkpoint
from truestep.pipelines.runs.run_folder import RunFolder, policy_file
from truestep.pipelines.saved_runs.policies import has_own_actors, learner_of
from truestep.pipelines.saved_runs.resuming import Build, needs_python, rebuild, saved_config
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.settings.envs import EnvSettings
from truestep.pipelines.settings.fields import require_at_most
from truestep.pipelines.training.learner import Learner


class SavedRun:
    """A run's networks as one checkpoint has them. Its folder is only read.

    Attributes:
        config: Its settings, with one environment.
        actors: By group. A single agent is the group "".
    """

    def __init__(
        self,
        folder: RunFolder,
        file: Path | None,
        build: Build | None = None,
        config_class: type[RunSettings] | None = None,
        *,
        env_kwargs: Mapping[str, Any] | None = None,
        seed: int | None = None,
        device: str | None = None,
    ) -> None:
        # Without its build, a run that was given networks in Python acts by its exported policy.
        exported = build is None and has_own_actors(folder)
        if build is None and ("env" in folder.origin().swapped or (exported and file is not None)):
            raise needs_python(folder, "evaluate")
        saved = saved_config(folder, config_class)
        config = _for_playing(saved, env_kwargs or {}, "cpu" if exported else device)
        config = config.replace(seed=saved.seed if seed is None else seed)
        self.folder, self.trained_envs = folder, saved.num_envs
        self.pipeline = rebuild(folder, config, build, resuming=True, playing=True)
        self.config = self.pipeline.config
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.actors = {name: one.actor.eval() for name, one in self.pipeline.learners.items()}
            if exported:
                self.actors |= self._exported_actors()
            else:
                self._state = find_checkpoint(file or folder.path)
                self.pipeline.load_policy_state(self._state)
            on_failure.pop_all()

    def _exported_actors(self) -> dict[str, nn.Module]:
        actors: dict[str, nn.Module] = {}
        exports, latest = self.pipeline.exports, Checkpoints(self.folder.path).latest_good()
        for name in exports.groups:
            file = self.folder.path / policy_file(name)
            # The file has the transforms in it, and would apply them a second time.
            if not file.exists() or exports.has_transforms:
                raise needs_python(self.folder, "evaluate")
            actors[name] = ExportedPolicy(file, self.pipeline.spaces[name])
            # A run that was extended and then killed has trained on since it wrote the file.
            if latest and not has_weights(SavedProgram(file), latest[1]["learners"][name]["actor"]):
                raise needs_python(self.folder, "evaluate")
        return actors

    def deployed(self) -> dict[str, Deployed]:
        exports = self.pipeline.exports
        if not exports.groups:
            raise SetupError(
                f"functions play every group of {self.folder.path}, so it has no policy"
            )
        return {group: exports.deployed(group) for group in exports.groups}

    def policy(self) -> Any:
        """What `load_policy` gives."""
        return loaded_policies(self.deployed())

    def play(
        self, actors: Mapping[str, nn.Module], episodes: int
    ) -> dict[str, NDArray[np.float64]]:
        """The returns of these actors in the run's environment."""
        evaluator = self.pipeline.make_evaluator(min(episodes, self.trained_envs))
        return evaluator(joint_policy(actors), episodes)

    def guests(
        self, run: str | Path, groups: Sequence[str], best: bool = False
    ) -> dict[str, nn.Module]:
        """Another run's actors, made for this run's `env_kwargs`, such as its size of team."""
        folder, file = choose_checkpoint(run, best)
        own, theirs = self.config.env, folder.settings()["env"]
        if Path(own).name != Path(theirs).name:
            raise SetupError(f"{self.folder.path} plays {own}, but {folder.path} plays {theirs}")
        with SavedRun(
            folder, file, env_kwargs=self.config.env_kwargs, device=self.config.device
        ) as guest:
            if self.pipeline.exports.has_transforms or guest.pipeline.exports.has_transforms:
                raise SetupError("runs whose environments have transforms cannot play together")
        for group in groups:
            found, wanted = guest.pipeline.spaces.get(group), self.pipeline.spaces[group]
            if found is None or not found.fits(wanted):
                raise SetupError(
                    f"the group {group!r} of {folder.path} does not fit {self.folder.path}: it has "
                    f"{found}, where {wanted} is needed"
                )
        return {group: guest.contestants[group] for group in groups}

    @property
    def contestants(self) -> dict[str, nn.Module]:
        """The actors, but after self-play the group that learnt plays both sides."""
        settings = self.config.to_data()
        return {group: self.actors[learner_of(settings, group)] for group in self.actors}

    def critic(self, group: str | None = None) -> nn.Module:
        """The critic of a group, or of the only one, as a TensorDict module."""
        name, learner = self._learner(group)
        if learner.critic is None:
            raise SetupError(f"{f'the group {name!r}' if name else 'this run'} has no critic")
        load_parts({"critic": learner.critic}, {"critic": self._state["learners"][name]["critic"]})
        return learner.critic.eval()

    def collect(
        self, episodes: int = 1, *, deterministic: bool = True, seed: int = 0
    ) -> list[TensorDictBase]:
        """Play episodes, and give each as a `[steps]` TensorDict in TorchRL's layout.

        The numbers in the environment's info are under `("next", "info")`, for a group as the mean
        over its agents.
        """
        with self.pipeline.make_evaluator(1) as evaluator, RandomStream(seed).active():
            env = evaluator.open()
            env.set_seed(seed)
            policy = joint_policy(self.actors)
            return play_episodes(env, policy, episodes, self.config.eval_max_steps, deterministic)

    def values(self, episode: TensorDictBase, group: str | None = None) -> Tensor:
        """An on-policy critic's value at each step of an episode, in its scaled rewards' units."""
        self.critic(group)
        _, learner = self._learner(group)
        if not any(isinstance(stage, Advantages) for stage in learner.stages):
            raise SetupError("this run has no state values; call its critic() on the episode")
        batch = episode.exclude(("next", "info")).unsqueeze(0)
        for stage in learner.stages:
            if hasattr(stage, "forget_open_episodes"):
                stage.forget_open_episodes()
            batch = stage(batch)
            if isinstance(stage, Advantages):
                break
        values: Tensor = batch.get("state_value")[0, ..., 0]
        return values

    def _learner(self, group: str | None) -> tuple[str, Learner]:
        names = list(self.pipeline.learners)
        name = names[0] if group is None and len(names) == 1 else group
        if name is None or name not in names:
            raise SetupError(f"name one of the groups {names}{suggest(str(name), names)}")
        return name, self.pipeline.learners[name]

    def close(self) -> None:
        """Close its environments. The networks can still be used."""
        self.pipeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def load_run(
    run_dir: str | Path,
    /,
    *,
    best: bool = False,
    checkpoint: int | str | Path | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    device: str | None = None,
    build: Build | None = None,
    config_class: type[RunSettings] | None = None,
) -> SavedRun:
    """Open a run, to call its networks and collect episodes. The arguments are `evaluate`'s."""
    folder, file = choose_checkpoint(run_dir, best, checkpoint)
    if build is None and folder.origin().swapped:
        raise needs_python(folder, "load_run")
    return SavedRun(folder, file, build, config_class, env_kwargs=env_kwargs, device=device)


def _for_playing(saved: RunSettings, changes: Mapping[str, Any], device: str | None) -> RunSettings:
    """One environment is enough, since nothing is collected for training."""
    if isinstance(saved, EnvSettings):  # Its last values would undo the changes.
        kept = {path: value for path, value in saved.curriculum.items() if path not in changes}
        saved = saved.replace(curriculum=kept)
    # The run's own device may be one that this machine lacks.
    device = device or ("cpu" if saved.device == "cpu" else "auto")
    return saved.replace(
        env_kwargs=saved.env_kwargs | dict(changes), num_envs=1, compile=False, device=device
    )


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
    device: str | None = None,
    build: Build | None = None,
    config_class: type[RunSettings] | None = None,
) -> Returns:
    """The returns of a saved policy's episodes, by group ("" for a single agent) and by team.

    Args:
        run_dir: The run's folder, which is only read, or one of its checkpoint files.
        episodes: How many to play.
        best: Take the checkpoint with the best evaluation, instead of the latest.
        checkpoint: Take this one: its iteration, or its file.
        groups: For some groups, another run or checkpoint file whose actor plays them.
        env_kwargs: Changes to the run's own.
        seed: For the starting states. By default they are those of the run's own evaluations.
        video: A .gif or .mp4 file to record one episode in.
        device: By default the CPU if the run was set to that, and otherwise auto.
        build: As for `resume`. Without it, a run that was given networks in Python is played
            through its exported policy.
        config_class: As for `resume`.
    """
    if episodes < 1:
        raise SetupError(f"episodes must be at least 1, but got {episodes}")
    require_at_most("episodes", episodes)
    writer = None if video is None else VideoWriter(Path(video).expanduser())
    folder, file = choose_checkpoint(run_dir, best, checkpoint)
    options: dict[str, Any] = {"env_kwargs": env_kwargs, "seed": seed, "device": device}
    with SavedRun(folder, file, build, config_class, **options) as host:
        actors = dict(host.actors)
        for group, other in (groups or {}).items():
            if group not in actors:
                hint = suggest(group, actors)
                raise SetupError(f"there is no group {group!r}, only {list(actors)}{hint}")
            actors[group] = host.guests(other, [group])[group]
        if writer is not None:
            writer.record(host.pipeline.make_evaluator(1, render=True), joint_policy(actors))
        return host.pipeline.teams.with_returns(host.play(actors, episodes))
