"""A run's evaluations, and the entries that they add to its rows."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from numpy.typing import NDArray

from truestep.components.envs.torchrl.transforms import EnvTransforms
from truestep.components.errors import SetupError
from truestep.components.networks.actor import joint_policy
from truestep.pipelines.evaluation.evaluator import Evaluator
from truestep.pipelines.groups import prefixed
from truestep.pipelines.logging.observers import Progress
from truestep.pipelines.runs.metrics_log import Row
from truestep.pipelines.settings.fields import require_at_most
from truestep.pipelines.training.learner import Learner, counting_inactive, steppers_of
from truestep.pipelines.training.run import Run
from truestep.pipelines.training.teams import Teams


class Evaluations:
    """Plays the learners' actors on the first rank, and tells the others."""

    def __init__(
        self,
        run: Run,
        learners: Mapping[str, Learner],
        transforms: EnvTransforms | None,
        teams: Teams,
    ) -> None:
        self._run, self._learners, self._transforms, self._teams = run, learners, transforms, teams
        self.policy = joint_policy({name: one.actor for name, one in learners.items()})
        self._own = self.make_evaluator() if run.config.eval_episodes else None

    def make_evaluator(self, num_envs: int | None = None, render: bool = False) -> Evaluator:
        config, source, seed = self._run.config, self._run.source, self._run.seed("evaluation")
        if source is None:
            raise SetupError("evaluation needs environments: use run.open_envs, or eval_episodes=0")
        members = range(num_envs or min(config.eval_episodes or config.num_envs, config.num_envs))
        make_envs = partial(source, members, seed, self._run.device, render)
        groups, counting = list(self._learners), counting_inactive(self._learners)
        return Evaluator(make_envs, groups, seed, config.eval_max_steps, self._transforms, counting)

    def check(self) -> None:
        """Fail before training if the environments cannot be made."""
        if self._own is not None:
            self._run.on_first_rank(self._own.check)

    def returns(self, episodes: int | None = None) -> dict[str, NDArray[np.float64]]:
        episodes = episodes or self._run.config.eval_episodes or 10
        require_at_most("episodes", episodes)
        return self._teams.with_returns((self._own or self.make_evaluator())(self.policy, episodes))

    def before_training(self) -> Row:
        """The untrained policy's returns, at which a curve begins."""
        if self._own is None or not self._run.config.eval_every:
            return {}
        return _means(self._run.on_first_rank(self.returns), "eval/initial_return")

    def add_to(self, row: Row, progress: Progress) -> bool:
        """Add the returns and the final info, and say whether they are the best so far."""
        if (own := self._own) is None:
            return False
        returns, final_info = self._run.on_first_rank(lambda: (self.returns(), own.final_info))
        row |= _means(returns, "eval/return") | final_info
        # Of one group or team, since the returns of rivals would cancel.
        group = next(iter(steppers_of(self._learners) or self._learners))
        score, best = (
            row[prefixed(self._teams.scored_as(group), "eval/return")],
            progress.best_score,
        )
        if score is None or (best is not None and score < best):
            return False
        progress.best_score = score
        return True

    def close(self) -> None:
        if self._own is not None:
            self._own.close()


def _means(returns: Mapping[str, NDArray[np.float64]], key: str) -> Row:
    """None where an episode did not end, and so has no return."""
    return {
        prefixed(name, key): None if np.isnan(own).any() else float(own.mean())
        for name, own in returns.items()
    }
