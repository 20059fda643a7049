"""Evaluating a policy, on environments and a random stream of its own."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torchrl.envs import EnvBase

from truestep.components.compile.acting import make_collector
from truestep.components.envs import any_env
from truestep.components.envs.info import FinalInfo, InfoSums, final_key
from truestep.components.envs.reset_rows import mask_reset_rows
from truestep.components.envs.torchrl.envs import add_final_info, picture_under, time_limit_under
from truestep.components.envs.torchrl.transforms import EnvTransforms, in_this_process
from truestep.components.errors import SetupError, TruestepError
from truestep.components.networks.network_call import in_eval_mode
from truestep.components.state.seeding import RandomStream, derive_seed, seed_everything
from truestep.pipelines import context
from truestep.pipelines.evaluation.episodes import EpisodeTracker

_logger = logging.getLogger("truestep")
_STEPS_PER_BATCH = 25


class Evaluator:
    """Plays episodes with deterministic actions, from the same starting states each time.

    Each environment plays a fixed number of episodes. Taking the first to finish would favour the
    short ones. Each evaluation has new environments, so that none inherits from the one before.

    Args:
        make_envs: Makes the environments.
        groups: The names of the agent groups.
        seed: For the starting states.
        max_steps: Where an episode without a time limit is given up. Its return is then NaN.
        transforms: Those of the training environments, whose statistics evaluation borrows.
        count_inactive: The groups whose returns include the rewards of inactive agents.

    Attributes:
        final_info: By metric key, the means over the latest call's episodes.
    """

    def __init__(
        self,
        make_envs: Callable[[], EnvBase],
        groups: Sequence[str],
        seed: int,
        max_steps: int,
        transforms: EnvTransforms | None = None,
        count_inactive: Sequence[str] = (),
    ) -> None:
        self._make_envs, self._groups, self._seed = make_envs, groups, seed
        self._max_steps, self._transforms = max_steps, transforms
        self._without_inactive = [i for i, name in enumerate(groups) if name not in count_inactive]
        self._envs: EnvBase | None = None
        self._own_transforms: EnvTransforms
        self._has_warned = False
        self.final_info: dict[str, float] = {}

    def check(self) -> None:
        """Make the environments now, so that a run does not fail for want of them later."""
        try:
            self.open()
        except TruestepError as error:
            raise SetupError(
                f"the environments for evaluation cannot be made: {error}. With eval_episodes=0 "
                "none are needed."
            ) from error

    def open(self) -> EnvBase:
        """Unused environments, whose transforms have training's statistics and leave them alone."""
        if self._envs is None:
            with context.setting(context.evaluating), RandomStream(self._seed).active():
                self._envs = in_this_process(self._make_envs())
                self._own_transforms = any_env.transforms_of(self._envs)
        if self._transforms is not None:
            if not self._own_transforms:
                raise SetupError(
                    "they lack the transforms that training has. Add those inside the source that "
                    "run.open_envs is given"
                )
            self._own_transforms.load_state_dict(self._transforms.state_dict())
            self._own_transforms.freeze()
        return self._envs

    def __call__(
        self, policy: Any, episodes: int, on_frame: Callable[[Any], object] | None = None
    ) -> dict[str, NDArray[np.float64]]:
        """The episodes' returns for each group. `on_frame` gets pictures of the first episode."""
        rounds: list[tuple[NDArray[np.float64], dict[str, float]]] = []
        with self, in_eval_mode(policy.modules()), torch.no_grad():
            envs = self.open()
            with RandomStream(self._seed).active():
                envs.set_seed(self._seed)
                for index in range(math.ceil(episodes / envs.batch_size.numel())):
                    if index > 0:  # Or its starts would depend on how the round before it went.
                        seed_everything(derive_seed(self._seed, index))
                        envs.set_seed(derive_seed(self._seed, index))
                    rounds += self._play_round(envs, policy.eval(), None if index else on_frame)
        totals, sums = np.stack([own for own, _ in rounds[:episodes]]), InfoSums()
        if not np.isnan(totals).any():  # Or the rate would be that of the short episodes.
            for _, info in rounds[:episodes]:
                sums.merge({final_key(key, "eval"): (value, 1) for key, value in info.items()})
        self.final_info = {key: total / count for key, (total, count) in sums.pop().items()}
        return {group: totals[:, column] for column, group in enumerate(self._groups)}

    def _play_round(
        self, envs: EnvBase, policy: Any, on_frame: Callable[[Any], object] | None
    ) -> list[tuple[NDArray[np.float64], dict[str, float]]]:
        """The totals and the final info of one episode in each environment."""
        final, own = FinalInfo(), any_env.own_env(envs)
        count = envs.batch_size.numel()
        limit = time_limit_under(self._own_transforms) or self._max_steps
        steps = 1 if on_frame else max(n for n in range(1, _STEPS_PER_BATCH + 1) if limit % n == 0)
        collector = make_collector(envs, policy, count * steps, deterministic=True)
        batches = iter(collector)
        tracker, finished = (
            EpisodeTracker(self._groups, self._without_inactive),
            dict[int, NDArray[np.float64]](),
        )
        most_steps = max(limit, self._max_steps)
        for _ in range(math.ceil(most_steps / steps)):
            batch = mask_reset_rows(next(batches).reshape(count, steps))
            add_final_info(final, batch.get("next"), self._groups)
            for env, totals in zip(*tracker.update(batch), strict=True):
                finished.setdefault(int(env), totals)
            if on_frame and 0 not in finished:
                on_frame(picture_under(self._own_transforms.base, "the environment"))
            if len(finished) == count:
                break
        collector.shutdown(close_env=False)
        if len(finished) < count and not self._has_warned:
            self._has_warned = True
            _logger.warning(
                f"Evaluation episodes had not ended after {most_steps:,} steps, so "
                "they have no return. Raise eval_max_steps, or if they never end, set "
                "max_episode_steps."
            )
        unknown = np.full(len(self._groups) + 1, np.nan)
        if own is not None:
            final.merge(own.pop_final_info())
        return [(finished.get(env, unknown), final.first.get(env, {})) for env in range(count)]

    def close(self) -> None:
        envs, self._envs = self._envs, None
        if envs is not None:
            envs.close(raise_if_closed=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
