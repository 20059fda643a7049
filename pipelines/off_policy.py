"""The off-policy loop: store each step, and update at a fixed ratio to the frames collected."""

import contextlib
import logging
import math
import shutil
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import LazyMemmapStorage, RandomSampler, TensorStorage

from truestep.components.errors import SetupError
from truestep.components.losses.n_step import NStep
from truestep.components.networks.off_policy import Explorer
from truestep.components.optim.hooks import PriorityUpdate
from truestep.components.seeding import RandomStream
from truestep.pipelines.buffer_state import load_buffer_state, save_buffer_state, stored_rows
from truestep.pipelines.demonstrations import checked_transitions
from truestep.pipelines.learner import Learner
from truestep.pipelines.loop_settings import OffPolicySettings
from truestep.pipelines.memory import require_memory, transition_bytes
from truestep.pipelines.pipeline import Pipeline
from truestep.pipelines.run import Run
from truestep.pipelines.tally import Tally

_logger = logging.getLogger("truestep")

_STORED = (
    "observation",
    "action",
    *(("next", key) for key in ("observation", "reward", "done", "terminated")),
)


class OffPolicyPipeline(Pipeline):
    """Every rank keeps the same buffer and draws the same samples, of which it takes a slice.

    Args:
        run: Its settings give the replay ratio, the warm-up and the n-step returns.
        collector: Any TorchRL collector. With one step per batch, the policy is never stale.
        learner: Its stepper must have `replicated=True` if there are several ranks.
        explorer: The collector's policy, if it should act at random during the warm-up.
    """

    config: OffPolicySettings

    def __init__(
        self, run: Run, collector: Any, learner: Learner, explorer: Explorer | None = None
    ) -> None:
        super().__init__(run, collector, learner)
        assert learner.stepper is not None
        if self.ranks.size > 1 and not learner.stepper.replicated:
            raise SetupError(
                "every rank draws the same sample, so the stepper needs replicated=True"
            )
        self._stepper, self._explorer = learner.stepper, explorer
        self._n_step = NStep(self.config.n_step, self.config.gamma)
        self._updates_owed = Fraction(0)
        if learner.buffer._rng is None:
            learner.buffer.set_rng(torch.Generator().manual_seed(run.seed("buffer")))
        self._priorities = PriorityUpdate(self._stepper, learner.buffer)
        self._stepper.after_update.append(self._update_priorities)
        self._require_room()
        if len(learner.buffer):
            earlier = stored_rows(learner.buffer).clone()
            learner.buffer.empty()
            self.add_demonstrations(earlier)
        if (
            self.config.warmup_frames >= (self.config.total_frames or math.inf)
            and not self.ranks.rank
        ):
            _logger.warning("Nothing will be learnt: the run ends within its warmup_frames.")

    def _require_room(self) -> None:
        storage, config = self.learner.buffer.storage, self.config
        # A list grows as it is filled, and has no limit by default.
        rows = storage.max_size if isinstance(storage, TensorStorage) else 0
        row_bytes = transition_bytes(self._collection.groups.values())
        require_memory(
            config.minibatch_size * row_bytes, f"minibatch_size: {config.minibatch_size:,} rows"
        )
        what = f"buffer_size: {rows:,} transitions"
        if not isinstance(storage, LazyMemmapStorage):
            advice = "Lower buffer_size, or set buffer_dir to keep the buffer on disk."
            require_memory(rows * row_bytes, what, advice)
        elif config.buffer_dir and rows * row_bytes > shutil.disk_usage(config.buffer_dir).free:
            size = rows * row_bytes / 2**30
            raise SetupError(
                f"{what} need {size:,.1f} GiB, more than is free in {config.buffer_dir}"
            )

    def add_demonstrations(self, transitions: TensorDictBase) -> None:
        """Put transitions in the buffer. Every rank must add the same ones.

        They need "observation", "action" (in the environment's units), and "observation",
        "reward" and "terminated" under "next".
        """
        stored = checked_transitions(transitions, self._collection.groups[""])
        room = self.learner.buffer.storage.max_size - len(self.learner.buffer)
        if len(stored) > room:
            raise SetupError(
                f"buffer_size leaves room for {room:,} of the {len(stored):,} demonstrations"
            )
        self.learner.update_normalizers(stored.to(self._run.device))
        self.learner.buffer.extend(self._n_step.single(stored))

    def _iterate(self, tally: Tally) -> None:
        config, frames, samples = self.config, self.progress.frames, 0
        ratio = Fraction(config.updates_per_frame).limit_denominator(10**6)
        while frames < self.progress.frames + config.iteration_frames:
            if self._explorer is not None:
                self._explorer.warming_up = frames < config.warmup_frames
            collected = self._store(self._collect(tally))
            frames += collected
            self._updates_owed += ratio * min(collected, max(frames - config.warmup_frames, 0))
            while self._updates_owed >= 1 and len(self.learner.buffer):
                self._updates_owed -= 1
                samples += self._update(tally)
        tally.add("samples_per_frame", samples, frames - self.progress.frames)

    def _store(self, batch: TensorDictBase) -> int:
        """Add every rank's new rows to the buffer, and return how many frames they are."""
        batch = batch.select(*_STORED).cpu().clone(False)
        batch.names = None
        if self.ranks.size > 1:
            parts = self.ranks.gather((batch.numpy(), batch.shape))
            batch = torch.cat([TensorDict(*part) for part in parts if part[1][0]])
        if self.config.normalize_observations:
            self.learner.update_normalizers(batch.to(self._run.device))
        for step in batch.unbind(1):
            if len(rows := self._n_step(step)):
                self.learner.buffer.extend(rows)
        return int(batch.shape.numel())

    def _update(self, tally: Tally) -> int:
        """Fill one window, and return how many rows that took."""
        learner, stepper, samples = self.learner, self._stepper, 0
        # Another sampler may draw from the global generators, which differ between ranks.
        shared = None
        if type(learner.buffer.sampler) is not RandomSampler:
            shared = RandomStream(
                self._run.seed("sample", stepper.updates, stepper.skipped_updates)
            )
        while True:
            with shared.active() if shared else contextlib.nullcontext():
                minibatch = learner.buffer.sample(learner.minibatch_size).to(self._run.device)
            samples += len(minibatch)
            tally.add_update("", stepper.step(minibatch))
            if not stepper.window:
                return samples

    def _update_priorities(self) -> None:
        if self._stepper.window[0].get("priority_weight", None) is not None:
            self._priorities()

    def _shared_state(self) -> dict[str, Any]:
        return {
            "buffer": save_buffer_state(self.learner.buffer),
            "n_step": self._n_step.state_dict(),
            "updates_owed": self._updates_owed.as_integer_ratio(),
        }

    def _local_state(self) -> dict[str, Any]:
        return {} if self._explorer is None else dict(self._explorer.generator.bit_generator.state)

    def _load_loop_state(
        self, shared: Mapping[str, Any], local: Mapping[str, Any], same_ranks: bool, continues: bool
    ) -> None:
        load_buffer_state(self.learner.buffer, shared["buffer"])
        self._n_step.load_state_dict(shared["n_step"])
        if not continues:
            self._n_step.forget_open_episodes()
        self._updates_owed = Fraction(*shared["updates_owed"])
        if self._explorer is not None and same_ranks:
            self._explorer.generator.bit_generator.state = local
