"""The on-policy loop: collect, pass the batch through the stages, learn for some epochs, forget."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from tensordict import TensorDictBase
from torchrl.data import ReplayBuffer, SamplerWithoutReplacement

from truestep.components.data.storage import RowStorage
from truestep.components.errors import SetupError
from truestep.components.notices import notice
from truestep.components.optim.stepper import Stepper
from truestep.components.stages.sequences import Sequences
from truestep.pipelines.groups import pixel_ranges
from truestep.pipelines.stages import GroupView, Stage, flatten_time
from truestep.pipelines.training.capacity import require_memory, transition_bytes
from truestep.pipelines.training.learner import Learner, steppers_of
from truestep.pipelines.training.pipeline import Pipeline
from truestep.pipelines.training.run import Run
from truestep.pipelines.training.run_state import Parts
from truestep.pipelines.training.staging import stateful_stages, through_stages
from truestep.pipelines.training.tally import Tally


class OnPolicyPipeline(Pipeline):
    """Each learner learns from the rows that its stages make of a batch, and only from those.

    A learner without stages gets its group's view, its `advantage`, and `flatten_time`.
    """

    def __init__(self, run: Run, collector: Any, learners: Learner | Mapping[str, Learner]) -> None:
        super().__init__(run, collector, learners)
        frames = run.local_frames(run.config.iteration_frames)
        # The collected batch, the buffer, and an epoch's shuffled sample of it.
        size = 3 * frames * transition_bytes(self.spaces.values())
        require_memory(size, f"frames_per_batch: {frames:,} frames")
        for name, stepper in steppers_of(self.learners).items():
            learner = self.learners[name]
            learner.stages = learner.stages or self._usual_stages(name)
            if learner.buffer is None:
                storage = RowStorage(frames, device=run.device)
                learner.buffer = ReplayBuffer(storage=storage, sampler=SamplerWithoutReplacement())
            minibatches = math.ceil(self._rows_per_batch(learner) / learner.minibatch_size)
            if isinstance(stepper.accumulate, int) and stepper.accumulate > minibatches:
                notice(
                    f"accumulate is {stepper.accumulate}, but an epoch has only {minibatches} "
                    "minibatches and ends with an update. For larger updates, raise "
                    "frames_per_batch."
                )

    def _rows_per_batch(self, learner: Learner) -> int:
        envs, frames = self.config.num_envs, self.config.iteration_frames
        last = learner.stages[-1]
        return envs * last.rows_from(frames // envs) if isinstance(last, Sequences) else frames

    def _usual_stages(self, group: str) -> list[Stage]:
        learner, stages = self.learners[group], list[Stage]()
        if group:
            pixels = pixel_ranges(self.spaces)
            stages.append(GroupView.for_critic(learner.critic, group, self.learners, pixels=pixels))
        if learner.advantage is not None:
            stages.append(learner.advantage)
        return [*stages, flatten_time]

    def _iterate(self, tally: Tally) -> None:
        batch = self._collection.next_batch(tally)
        for name, stepper in steppers_of(self.learners).items():
            learner = self.learners[name]
            rows = through_stages(learner, name, batch, tally)
            for metrics in self._learn(learner, stepper, rows):
                tally.add_update(name, metrics)
            # Only now, so that the updates saw observations as the collecting policy did.
            learner.update_normalizers(rows, self.ranks)

    def _learn(
        self, learner: Learner, stepper: Stepper, rows: TensorDictBase
    ) -> Iterator[dict[str, float]]:
        buffer, sizes = learner.buffer, self._minibatch_sizes(len(rows), learner.minibatch_size)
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
            yield from stepper.step_through(shuffled, sizes)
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

    def _loop_parts(self) -> Parts:
        return Parts(per_rank=stateful_stages(self.learners))


def _apportion(rows: int, counts: list[int]) -> list[int]:
    """Split `rows` in proportion to `counts`, exactly, and so that no share shrinks as it grows."""
    shares, remaining = [], sum(counts)
    for count in counts:
        shares.append(rows * count // remaining if count else 0)
        rows, remaining = rows - shares[-1], remaining - count
    return shares
