"""A pipeline's side of the collector: batches in one shape, episode totals, and saved episodes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensordict import TensorDictBase

from truestep.components.envs import any_env
from truestep.components.envs.batched import NotRestored
from truestep.components.envs.collector import LeanCollector
from truestep.components.errors import SetupError
from truestep.components.notices import notice
from truestep.pipelines.evaluation.episodes import EpisodeTracker
from truestep.pipelines.loops.tally import Tally
from truestep.pipelines.run import Run


class Collection:
    """
    Attributes:
        groups: The spaces of each group, where the environment tells them.
        transforms: The environment's, if it has any.
    """

    def __init__(self, run: Run, collector: Any, groups: Sequence[str]) -> None:
        self._run, self._collector, self._names = run, collector, groups
        env = getattr(collector, "env", None)
        self._env = any_env.own_env(env)
        self.groups = {} if env is None else any_env.spaces_of(env, groups)
        self.transforms = any_env.transforms_of(env)
        self._batches: Iterator[TensorDictBase] | None = None
        self._episodes = EpisodeTracker(groups)
        self._empty: TensorDictBase | None = None

    def next_batch(self, tally: Tally) -> TensorDictBase:
        """This rank's next `[envs, steps]` batch, which on an idle rank has no environments."""
        run = self._run
        batch = None if run.idle else self._from_collector()
        if self._empty is None and run.ranks.size > run.config.num_envs:
            self._empty = run.ranks.gather(None if batch is None else batch[:0].clone().cpu())[0]
        if batch is None:
            assert self._empty is not None
            return self._empty.to(run.device).copy()
        tally.frames += batch.shape.numel()
        tally.add_episodes(self._names, self._episodes.update(batch)[1])
        tally.add_batch_info(batch, self._names)
        return batch

    def _from_collector(self) -> TensorDictBase:
        if self._batches is None:
            self._batches = iter(self._collector)
        self._collector.update_policy_weights_()
        batch = next(self._batches, None)
        if batch is None:
            raise SetupError("the collector ended before the run did: give it total_frames=-1")
        return batch if batch.dim() == 2 else batch.reshape(-1, batch.shape[-1])

    def add_info(self, tally: Tally) -> None:
        if self._env is not None:
            for key, (total, count) in self._env.pop_info().items():
                tally.add(key, total, count)

    def state_dict(self) -> dict[str, Any]:
        lean = isinstance(self._collector, LeanCollector)
        return {
            "collector": self._collector.state_dict() if lean else None,
            "open_episodes": self._episodes.open,
        }

    def restore(self, state: Mapping[str, Any], seed: int, obstacle: str | None) -> bool:
        """Go on with the saved episodes if every rank can; otherwise say so and start afresh."""
        if state["collector"] is None or not isinstance(self._collector, LeanCollector):
            obstacle = "only a LeanCollector saves them"
        if obstacle is None:
            try:
                self._collector.load_state_dict(state["collector"])
            except NotRestored as reason:
                obstacle = str(reason)
        obstacle = next(filter(None, self._run.ranks.gather(obstacle)), None)
        self._episodes.open = None if obstacle else state["open_episodes"]
        if obstacle is not None:
            self._collector.set_seed(seed)
            notice(f"The environments were not restored ({obstacle}), so fresh episodes begin.")
        return obstacle is None
