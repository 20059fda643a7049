"""The on-policy loop: collect, estimate advantages, learn for some epochs, forget."""

import itertools
import logging
import math
from collections.abc import Mapping
from typing import Any

from tensordict import TensorDictBase

from truestep.components.errors import SetupError
from truestep.pipelines.groups import group_view
from truestep.pipelines.learner import Learner
from truestep.pipelines.memory import require_memory, transition_bytes
from truestep.pipelines.pipeline import Pipeline
from truestep.pipelines.run import Run
from truestep.pipelines.tally import Tally

_logger = logging.getLogger("truestep")

# The flags at the root are always false, and every key costs time in every minibatch.
_NOT_LEARNT_FROM = ("done", "terminated", "truncated", ("next", "state"))


class OnPolicyPipeline(Pipeline):
    """Each learner learns from its group's part of every collected batch, and only from that."""

    def __init__(self, run: Run, collector: Any, learners: Learner | Mapping[str, Learner]) -> None:
        super().__init__(run, collector, learners)
        frames = run.local_frames(run.config.iteration_frames)
        # The collected batch, the buffer, and an epoch's shuffled sample of it.
        size = 3 * frames * transition_bytes(self._collection.groups.values())
        require_memory(size, f"frames_per_batch: {frames:,} frames")
        for learner in self.learners.values() if self.ranks.rank == 0 else ():
            minibatches = math.ceil(run.config.iteration_frames / learner.minibatch_size)
            accumulate = learner.stepper.accumulate if learner.stepper else 1
            if isinstance(accumulate, int) and accumulate > minibatches:
                _logger.warning(
                    f"accumulate is {accumulate}, but an epoch has only {minibatches} minibatches "
                    "and ends with an update. For larger updates, raise frames_per_batch."
                )

    def _iterate(self, tally: Tally) -> None:
        batch = self._collect(tally)
        for name, learner in self.learners.items():
            if learner.stepper is None:
                continue
            reads_state = "state" in getattr(learner.critic, "in_keys", ())
            view = group_view(batch, name, state_of=self.learners if reads_state else ())
            if learner.advantage is not None:
                view = learner.advantage(view)
            rows = view.exclude(*_NOT_LEARNT_FROM).reshape(view.shape.numel())
            self._learn(name, learner, rows, tally)
            # Only now, so that the updates saw observations as the collecting policy did.
            learner.update_normalizers(rows, self.ranks)

    def _learn(self, name: str, learner: Learner, rows: TensorDictBase, tally: Tally) -> None:
        stepper, buffer = learner.stepper, learner.buffer
        assert stepper is not None
        sizes = self._minibatch_sizes(len(rows), learner.minibatch_size)
        if len(rows):
            buffer.extend(rows)
        if len(buffer) != len(rows):
            raise SetupError(
                f"the buffer holds {len(buffer):,} rows, but the batch has {len(rows):,}: "
                "an on-policy buffer must start empty and have room for a whole batch"
            )
        stepper.stop_requested = False
        for _ in range(learner.epochs):
            shuffled = buffer.sample(len(rows)).to(rows.device) if len(rows) else rows
            for minibatch in shuffled.split(sizes) if len(rows) else [rows] * len(sizes):
                tally.add_update(name, stepper.step(minibatch))
                if stepper.stop_requested:
                    break
            else:
                tally.add_update(name, stepper.flush())
            if stepper.stop_requested:
                break
        buffer.empty()

    def _minibatch_sizes(self, rows: int, minibatch_size: int) -> list[int]:
        """This rank's part of each minibatch. Every rank gets as many parts, some perhaps empty."""
        counts = self.ranks.gather(rows)
        total = sum(counts)
        ends = [*range(minibatch_size, total, minibatch_size), total]
        taken = [_apportion(end, counts)[self.ranks.rank] for end in ends]
        return [after - earlier for earlier, after in itertools.pairwise([0, *taken])]

    def _local_state(self) -> dict[str, Any]:
        return {name: one.state_dict() for name, one in self._stateful_advantages().items()}

    def _load_loop_state(
        self, shared: Mapping[str, Any], local: Mapping[str, Any], same_ranks: bool, continues: bool
    ) -> None:
        for name, advantage in self._stateful_advantages().items():
            if name in local:
                advantage.load_state_dict(local[name])
            if not continues and hasattr(advantage, "forget_open_episodes"):
                advantage.forget_open_episodes()

    def _stateful_advantages(self) -> dict[str, Any]:
        found = {name: learner.advantage for name, learner in self.learners.items()}
        return {name: one for name, one in found.items() if hasattr(one, "state_dict")}


def _apportion(rows: int, counts: list[int]) -> list[int]:
    """Split `rows` in proportion to `counts`, exactly, and so that no share shrinks as it grows."""
    shares, remaining = [], sum(counts)
    for count in counts:
        shares.append(rows * count // remaining if count else 0)
        rows, remaining = rows - shares[-1], remaining - count
    return shares
