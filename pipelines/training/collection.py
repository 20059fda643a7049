"""A pipeline's side of the collector: batches in one shape, episode totals, and saved episodes."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor
from torch.utils import _pytree as pytree

from truestep.components.data.collector import LeanCollector
from truestep.components.data.torchrl_collectors import TorchRLCollector
from truestep.components.envs import any_env
from truestep.components.envs.batched import NotRestored
from truestep.components.envs.info import LONGEST_VECTOR, FinalInfo, InfoSums, final_key
from truestep.components.envs.reset_rows import frames_in, mask_reset_rows
from truestep.components.envs.torchrl.envs import add_final_info, add_tensordict
from truestep.components.envs.torchrl.transforms import EnvTransforms
from truestep.components.errors import SetupError
from truestep.components.notices import notice
from truestep.components.optim.hook_state import schedule_hooks
from truestep.components.state.parts import Stateful
from truestep.pipelines.evaluation.episodes import EpisodeTracker
from truestep.pipelines.groups import prefixed
from truestep.pipelines.training.learner import Learner, counting_inactive, steppers_of
from truestep.pipelines.training.run import Run
from truestep.pipelines.training.tally import Tally


class Collection:
    """
    Attributes:
        groups: The spaces of each group, where the environment tells them.
        transforms: The environment's, if it has any.
    """

    def __init__(self, run: Run, collector: Any, learners: Mapping[str, Learner]) -> None:
        is_lean = isinstance(collector, LeanCollector)
        self._foreign = None if is_lean else TorchRLCollector(collector)
        groups = list(learners)
        self._run, self._collector, self._names = run, collector, groups
        env = getattr(collector, "env", None)
        self._env = any_env.own_env(env)
        has_workers = env is None
        if has_workers and run.envs is not None:
            env = run.envs  # It tells the spaces, and holds the workers' statistics.
            weakref.finalize(self, env.close, raise_if_closed=False)
        self.env = env
        self.groups = {} if env is None else any_env.spaces_of(env, groups)
        self.transforms = None if env is None else self._shared_transforms(env, has_workers)
        self._info, self._info_left_out = InfoSums(), set[str]()
        self._final_info = FinalInfo()
        self._batches: Iterator[TensorDictBase] | None = None
        self._learners = learners
        self._is_first_batch, self._was_resumed = True, Run.resuming.get()
        self._is_restored = False
        self._empty: TensorDictBase | None = None
        # Where agents can be inactive, the whole episode's return is a column of its own.
        marked = [name for name, own in self.groups.items() if own.marks_active]
        self._episodes = EpisodeTracker(groups + marked)
        self._keys = [prefixed(name, "train/return") for name in groups]
        self._keys += [prefixed(name, "train/episode_return") for name in marked]

    def begin(self) -> None:
        """Call this once the learners have all their stages and losses."""
        counting = counting_inactive(self._learners)
        self._episodes.without_inactive = [
            i for i, x in enumerate(self._names) if x not in counting
        ]
        if self._env is not None and isinstance(self._collector, LeanCollector):
            reads_state = any(map(_may_read_state, self._learners.values()))
            self._env.give_state(reads_state)

    def _shared_transforms(self, env: Any, has_workers: bool) -> EnvTransforms | None:
        transforms = any_env.transforms_of(env)
        if not transforms:
            return None
        if has_workers:
            transforms.share_with(self._collector)
        if self._run.ranks.size > 1:
            state = pytree.tree_map_only(Tensor, Tensor.cpu, transforms.state_dict())
            transforms.load_state_dict(self._run.ranks.gather(state)[0])
        return transforms

    def stateful_transforms(self) -> dict[str, Stateful]:
        return {} if self.transforms is None else {"transforms": self.transforms}

    def next_batch(self, tally: Tally) -> TensorDictBase:
        """This rank's next `[envs, steps]` batch, which on an idle rank has no environments."""
        run = self._run
        batch = None if run.idle else self._from_collector()
        if self.transforms is not None:
            self.transforms.join(run.ranks)
            if self._is_first_batch and not self._was_resumed:
                self.transforms.require_alike()
            self._is_first_batch = False
        if self._empty is None and run.ranks.size > run.config.num_envs:
            self._empty = run.ranks.gather(None if batch is None else batch[:0].clone().cpu())[0]
        if batch is None:
            assert self._empty is not None
            return self._empty.to(run.device).copy()
        tally.frames += frames_in(batch)
        tally.add_episodes(self._keys, self._episodes.update(batch)[1])
        for group in self._names:  # TorchRL's collectors keep the info in the batch.
            info = batch.get(("next", group, "info") if group else ("next", "info"), None)
            if info is not None:
                add_tensordict(self._info, prefixed(group, "info"), info)
        add_final_info(self._final_info, batch.get("next"), self._names)
        return batch

    def _from_collector(self) -> TensorDictBase:
        if self._batches is None:
            if self._foreign is not None and not self._was_resumed:
                self._foreign.seed_envs(self._run.seed("workers", self._run.ranks.rank))
            if self._foreign is not None and self.transforms is not None and not self._is_restored:
                self._collector.reset()  # Its first observations were made with other statistics.
            self._batches = iter(self._collector)
        if self._foreign is not None:
            steppers = steppers_of(self._learners).values()
            self._foreign.before_batch(
                [hook for one in steppers for hook in schedule_hooks(one.hooks).values()]
            )
        self._collector.update_policy_weights_()
        batch = next(self._batches, None)
        if batch is None:
            raise SetupError("the collector ended before the run did: give it total_frames=-1")
        return mask_reset_rows(batch if batch.dim() == 2 else batch.reshape(-1, batch.shape[-1]))

    def add_info(self, tally: Tally) -> None:
        if self._env is not None:
            self._info.merge(self._env.pop_info())
            self._final_info.merge(self._env.pop_final_info())
        for key, (total, count) in self._final_info.pop().sums.pop().items():
            tally.add(final_key(key, "train"), total, count)
        left_out = []
        for key, (total, count) in self._info.pop().items():
            if count:
                tally.add(key, total, count)
            elif key not in self._info_left_out:
                left_out.append(key)
        if left_out:
            self._info_left_out.update(left_out)
            notice(
                f"Left out of the log: {', '.join(left_out)}. Only numbers and arrays of up to "
                f"{LONGEST_VECTOR} numbers are logged."
            )

    def state_dict(self) -> dict[str, Any]:
        collector = self._foreign or self._collector
        return {"collector": collector.state_dict(), "open_episodes": self._episodes.open}

    def restore(self, state: Mapping[str, Any], seed: int, obstacle: str | None) -> bool:
        """Resume the saved episodes if every rank can; otherwise say so and start afresh."""
        self.begin()
        if self._foreign is None and "simulators" not in (state["collector"] or {}):
            obstacle = "they were another collector's"
        if obstacle is None:
            try:
                (self._foreign or self._collector).load_state_dict(state["collector"])
            except NotRestored as reason:
                obstacle = str(reason)
        obstacle = next(filter(None, self._run.ranks.gather(obstacle)), None)
        if obstacle is not None:
            self._episodes.open = None
            if isinstance(self._collector, LeanCollector):
                self._collector.load_variables(state["collector"] or {})
            self._collector.set_seed(seed)
            self._collector.reset()
            notice(f"The environments were not restored ({obstacle}), so fresh episodes begin.")
            return False
        self._episodes.open = self._with_every_column(state["open_episodes"])
        self._report_unrestored()
        self._is_restored = True
        return True

    def _with_every_column(self, totals: Any) -> Any:
        """Format 1 kept no total of the whole episode, so the return so far stands in for it."""
        if totals is None or totals.shape[1] == len(self._keys) + 1:
            return totals
        sources = [self._keys.index(key.replace("episode_", "")) for key in self._keys]
        return totals[:, [*sources, -1]]

    def _report_unrestored(self) -> None:
        own = [] if self._env is None else self._env.unrestored
        names = list(dict.fromkeys(name for one in self._run.ranks.gather(own) for name in one))
        if names:
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            notice(
                f"Part of the environments' state was not restored, so the run may differ: "
                f"{', '.join(names[:5])}{more}. A state_dict and load_state_dict can cover it."
            )


def _may_read_state(learner: Learner) -> bool:
    """An actor or a loss says so in its `in_keys`. Of a user's stage, nothing is known."""
    terms = () if learner.stepper is None else learner.stepper.terms.values()
    readers = [learner.actor, learner.critic, *(term.loss for term in terms)]
    return any("state" in getattr(reader, "in_keys", ()) for reader in readers) or any(
        getattr(stage, "state_of", None)
        or not getattr(stage, "__module__", "").startswith("truestep.")
        for stage in learner.stages
    )
