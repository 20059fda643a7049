"""A saved run, opened to be looked at and played."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from tensordict import TensorDictBase
from torch import Tensor, nn

from truestep.components.compile.cache import has_compiler
from truestep.components.errors import SetupError, suggest
from truestep.components.networks.actor import joint_policy
from truestep.components.state.parts import load_parts
from truestep.components.state.seeding import RandomStream
from truestep.pipelines.evaluation.trajectories import play_episodes
from truestep.pipelines.runs.checkpoints import choose_checkpoint, find_checkpoint
from truestep.pipelines.saved_runs.rebuilding import Build, needs_python, rebuild, saved_config
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.settings.envs import CurriculumSettings
from truestep.pipelines.training.learner import Learner
from truestep.pipelines.training.pipeline import Pipeline


class SavedRun:
    """A run's networks as one checkpoint has them. Its folder is only read.

    Attributes:
        config: Its settings, with one environment.
        actors: By group. A single agent is the group "".
    """

    def __init__(self, pipeline: Pipeline, state: Mapping[str, Any]) -> None:
        pipeline.load_policy_state(state)
        self.pipeline, self.config, self._state = pipeline, pipeline.config, state
        self.actors = {name: learner.actor.eval() for name, learner in pipeline.learners.items()}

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
            env = evaluator.prepared()
            env.set_seed(seed)
            policy = joint_policy(self.actors)
            return play_episodes(env, policy, episodes, self.config.eval_max_steps, deterministic)

    def values(self, episode: TensorDictBase, group: str | None = None) -> Tensor:
        """An on-policy critic's value at each step of an episode, in its scaled rewards' units."""
        self.critic(group)
        _, learner = self._learner(group)
        if learner.advantage is None:
            raise SetupError("this run has no state values; call its critic() on the episode")
        batch = episode.exclude(("next", "info")).unsqueeze(0)
        for stage in learner.stages_to_run():
            if hasattr(stage, "forget_open_episodes"):
                stage.forget_open_episodes()
            batch = stage(batch)
            if stage is learner.advantage:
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
    build: Build | None = None,
    config_class: type[RunSettings] | None = None,
) -> SavedRun:
    """Open a run, to call its networks and collect episodes. The arguments are `evaluate`'s."""
    folder, file = choose_checkpoint(run_dir, best, checkpoint)
    if build is None and folder.origin().swapped:
        raise needs_python(folder, "load_run")
    config = for_playing(saved_config(folder, config_class), env_kwargs)
    with ExitStack() as on_failure:
        pipeline = rebuild(folder, config, build, resuming=True, playing=True)
        on_failure.callback(pipeline.close)
        opened = SavedRun(pipeline, find_checkpoint(file or folder.path))
        on_failure.pop_all()
    return opened


def for_playing(saved: RunSettings, env_kwargs: Mapping[str, Any] | None) -> RunSettings:
    """One environment is enough, since nothing is collected for training."""
    changes = dict(env_kwargs or {})
    if isinstance(saved, CurriculumSettings):  # Its last values would undo the changes.
        saved = saved.replace(
            curriculum={k: v for k, v in saved.curriculum.items() if k not in changes}
        )
    return saved.replace(
        env_kwargs=saved.env_kwargs | changes,
        num_envs=1,
        compile=saved.compile and has_compiler(),
        device="auto",
    )
