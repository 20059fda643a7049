"""Evaluating a policy, on environments and a random stream of its own."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torchrl.envs import EnvBase

from truestep.components.data.collector import make_collector
from truestep.components.envs import any_env
from truestep.components.envs.gymnasium.envs import GymEnvs
from truestep.components.envs.reset_rows import mask_reset_rows
from truestep.components.envs.torchrl.envs import picture_under, time_limit_under
from truestep.components.envs.torchrl.transforms import EnvTransforms, in_this_process
from truestep.components.errors import SetupError, TruestepError
from truestep.components.state.checksums import checksum
from truestep.components.state.seeding import RandomStream, derive_seed, seed_everything
from truestep.pipelines.env_sources import evaluating
from truestep.pipelines.evaluation.episodes import EpisodeTracker
from truestep.pipelines.training.learner import Learner, counting_inactive
from truestep.pipelines.training.run import Run

_logger = logging.getLogger("truestep")
_STEPS_PER_BATCH = 25


class Evaluator:
    """Plays episodes with deterministic actions, from the same starting states each time.

    Each environment plays a fixed number of episodes. Taking the first to finish would favour the
    short ones.

    Args:
        make_envs: Makes the environments, which is put off until they are needed.
        groups: The names of the agent groups.
        seed: For the starting states.
        max_steps: Where episodes are cut off if the environment has no time limit.
        transforms: Those of the training environments, whose statistics evaluation borrows.
        count_inactive: The groups whose returns include what inactive agents are paid.
        seeds_each_round: False gives the starting states of the first release.
    """

    def __init__(
        self,
        make_envs: Callable[[], EnvBase],
        groups: Sequence[str],
        seed: int,
        max_steps: int,
        transforms: EnvTransforms | None = None,
        count_inactive: Sequence[str] = (),
        seeds_each_round: bool = True,
    ) -> None:
        self._make_envs, self._groups, self._seed = make_envs, groups, seed
        self._max_steps, self._transforms = max_steps, transforms
        self._envs: EnvBase | None = None
        self._own_transforms: EnvTransforms
        self._first_start: int | None = None
        self._whole = [groups.index(name) for name in count_inactive]
        self._seeds_each_round, self._warned = seeds_each_round, False

    def open(self) -> EnvBase:
        """The environments, which are made at the first call."""
        if self._envs is None:
            token = evaluating.set(True)
            try:
                with RandomStream(self._seed).active():
                    self._envs = in_this_process(self._make_envs())
                    self._own_transforms = any_env.transforms_of(self._envs)
            finally:
                evaluating.reset(token)
        return self._envs

    def check(self) -> None:
        """Make the environments now, so that a run does not fail for want of them later."""
        try:
            self.open()
        except TruestepError as error:
            raise SetupError(
                f"the environments for evaluation cannot be made: {error}. With eval_episodes=0 "
                "none are needed."
            ) from error

    def prepared(self) -> EnvBase:
        """The environments, whose transforms have training's statistics and leave them alone."""
        envs = self._at_the_same_start() if self._seeds_each_round else self.open()
        self._borrow_statistics()
        return envs

    def __call__(
        self, policy: Any, episodes: int, on_frame: Callable[[Any], object] | None = None
    ) -> dict[str, NDArray[np.float64]]:
        """The episodes' returns for each group. `on_frame` gets pictures of the first episode."""
        envs = self.prepared()
        modes = {module: module.training for module in policy.modules()}
        rounds = []
        try:
            with RandomStream(self._seed).active(), torch.no_grad():
                envs.set_seed(self._seed)
                for index in range(math.ceil(episodes / envs.batch_size.numel())):
                    if index > 0 and self._seeds_each_round:
                        # Or its starts would depend on how the round before it went.
                        seed_everything(derive_seed(self._seed, index))
                        envs.set_seed(derive_seed(self._seed, index))
                    rounds.append(
                        self._play_round(envs, policy.eval(), None if index else on_frame)
                    )
        finally:
            for module, training in modes.items():
                module.training = training
        if (own := any_env.own_env(envs)) is not None:
            own.pop_info()
        totals = np.concatenate(rounds)[:episodes]
        return {group: totals[:, column] for column, group in enumerate(self._groups)}

    def _at_the_same_start(self) -> EnvBase:
        """Environments that a seeded reset does not return to one state are made anew each time."""
        start = self._probe()
        if self._first_start is None:
            self._first_start = start
        elif start != self._first_start:
            self.close()
            self._probe()
        return self.open()

    def _probe(self) -> int | None:
        envs = self.open()
        with RandomStream(self._seed).active():
            envs.set_seed(self._seed)
            own = self._own_transforms.base
            seen = checksum(own.reset().to_dict())
        return checksum((seen, own.wrappers_checksums() if isinstance(own, GymEnvs) else None))

    def _borrow_statistics(self) -> None:
        own = self._own_transforms
        if not own and self._transforms is not None and not self._warned:
            self._warned = True
            _logger.warning(
                "Evaluation lacks the transforms that training has. Add them inside the source "
                "that run.open_envs is given."
            )
        if own and self._transforms is not None:
            own.load_state_dict(self._transforms.state_dict())
            own.freeze()

    def _play_round(
        self, envs: EnvBase, policy: Any, on_frame: Callable[[Any], object] | None
    ) -> NDArray[np.float64]:
        """One episode in each environment."""
        count = envs.batch_size.numel()
        limit = time_limit_under(self._own_transforms) or self._max_steps
        steps = 1 if on_frame else max(n for n in range(1, _STEPS_PER_BATCH + 1) if limit % n == 0)
        collector = make_collector(envs, policy, count * steps, deterministic=True)
        batches = iter(collector)
        tracker, finished = (
            EpisodeTracker(self._groups, self._whole),
            dict[int, NDArray[np.float64]](),
        )
        for _ in range(limit // steps):
            batch = mask_reset_rows(next(batches).reshape(count, steps))
            for env, totals in zip(*tracker.update(batch), strict=True):
                finished.setdefault(int(env), totals)
            if on_frame and 0 not in finished:
                on_frame(picture_under(self._own_transforms.base, "the environment"))
            if len(finished) == count:
                break
        collector.shutdown(close_env=False)
        if len(finished) < count and not self._warned:
            self._warned = True
            _logger.warning(
                f"Evaluation episodes did not end and were cut off after {limit:,} steps "
                "(eval_max_steps). Set max_episode_steps to give the environment a time limit."
            )
        assert tracker.open is not None
        return np.stack([finished.get(env, tracker.open[env]) for env in range(count)])

    def close(self) -> None:
        envs, self._envs = self._envs, None
        if envs is not None:
            envs.close(raise_if_closed=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def make_evaluator(
    run: Run,
    learners: Mapping[str, Learner],
    num_envs: int | None,
    render: bool,
    transforms: EnvTransforms | None,
) -> Evaluator:
    """An evaluator on the source of the run's own environments."""
    config, source, seed = run.config, run.source, run.seed("evaluation")
    if source is None:
        raise SetupError("evaluation needs environments: use run.open_envs, or eval_episodes=0")
    members = range(num_envs or min(config.eval_episodes or config.num_envs, config.num_envs))
    make_envs = partial(source, members, seed, run.device, render)
    return Evaluator(
        make_envs,
        list(learners),
        seed,
        config.eval_max_steps,
        transforms,
        counting_inactive(learners),
        seeds_each_round=config.behavior_version > 1,
    )
