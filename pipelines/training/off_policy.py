"""The off-policy loop: store each step, and update at a fixed ratio to the frames collected."""

import contextlib
import math
from collections.abc import Mapping
from fractions import Fraction
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase

from truestep.components.data.priorities import PrioritySampler
from truestep.components.envs.reset_rows import MASK, frames_in, without_reset_rows
from truestep.components.errors import SetupError
from truestep.components.notices import notice
from truestep.components.optim.hook_state import schedule_hooks
from truestep.components.optim.stepper import Stepper
from truestep.components.optim.window_hooks import PriorityUpdate
from truestep.components.stages.n_step import NStep
from truestep.components.state.parts import GeneratorState, unused_name
from truestep.components.state.seeding import RandomStream
from truestep.pipelines.groups import JointState, prefixed
from truestep.pipelines.settings.loops import OffPolicyLoopSettings
from truestep.pipelines.stages import Stage
from truestep.pipelines.training import joint_rows, replay
from truestep.pipelines.training.capacity import transition_bytes
from truestep.pipelines.training.demonstrations import checked_transitions, rows_from_transitions
from truestep.pipelines.training.learner import Learner, steppers_of
from truestep.pipelines.training.pipeline import Pipeline
from truestep.pipelines.training.run import Run
from truestep.pipelines.training.run_state import Parts
from truestep.pipelines.training.staging import stateful_stages, through_stages
from truestep.pipelines.training.tally import Tally


class Exploring(Protocol):
    """A policy that acts at random while it is `warming_up`, and draws from its own generator."""

    warming_up: bool
    generator: np.random.Generator


class OffPolicyPipeline(Pipeline):
    """Every rank keeps the same buffer and draws the same samples, of which it takes a slice.

    A learner without stages gets its group's `ReplayView`, and then `NStep`. The buffer stores each
    group's rows under its name, and a loss finds its own group's at the root. If the loss has
    "state" among its `in_keys`, it also gets the environment's state, or all agents' observations.

    Args:
        run: Its settings give the replay ratio, the warm-up and the n-step returns.
        collector: Any TorchRL collector. With one step per batch, the policy is never stale.
        learner: One, or one for each agent group by its name, all with the same buffer. With
            several ranks, the steppers must have `replicated=True`.
        explorer: The collector's policy, or each group's, if it should act at random during the
            warm-up. A frozen group never does.
    """

    config: OffPolicyLoopSettings

    def __init__(
        self,
        run: Run,
        collector: Any,
        learner: Learner | Mapping[str, Learner],
        explorer: Exploring | Mapping[str, Exploring] | None = None,
    ) -> None:
        super().__init__(run, collector, learner)
        self._explorers = dict(explorer) if isinstance(explorer, Mapping) else {}
        if explorer is not None and not isinstance(explorer, Mapping):
            self._explorers[""] = explorer
        self._rows_fit = False
        self._updates_owed = _UpdatesOwed()
        self._buffer = self._shared_buffer()
        for name, one in self.learners.items():
            one.stages = one.stages or self._usual_stages(name)
        for stepper in steppers_of(self.learners).values():
            self._connect(stepper)
        replay.give_generator(self._buffer, run.seed("buffer"))
        self._only_plays = Run.playing.get()
        if self._only_plays:
            return
        row_bytes = transition_bytes(self.spaces.values(), with_state=bool(self._state_readers()))
        replay.require_room(self._buffer.storage, self.config, row_bytes)
        if len(self._buffer):
            earlier = replay.stored_rows(self._buffer).clone()
            self._buffer.empty()
            self.add_demonstrations(earlier)
        if self.config.warmup_frames >= (self.config.total_frames or math.inf):
            notice("Nothing will be learnt: the run ends within its warmup_frames.")

    def _shared_buffer(self) -> Any:
        if not steppers_of(self.learners):
            raise SetupError("no group learns, so nothing is replayed. Score played_by with mappo.")
        first, *others = (self.learners[name].buffer for name in steppers_of(self.learners))
        if first is None or any(other is not first for other in others):
            raise SetupError("off-policy learners need a buffer, and must all have the same one")
        return first

    def _state_readers(self) -> list[str]:
        learners = self.learners.items()
        return [
            name for name, one in learners if name and "state" in joint_rows.keys_read_by(one, name)
        ]

    def _usual_stages(self, group: str) -> list[Stage]:
        n_step = NStep(self.config.n_step, self.config.for_group(group).gamma)
        if not group:
            return [n_step]
        learns = self.learners[group].stepper is not None
        return [joint_rows.ReplayView(group, self.learners, learns), n_step]

    def _connect(self, stepper: Stepper) -> None:
        if self.ranks.size > 1 and not stepper.replicated:
            raise SetupError(
                "every rank draws the same sample, so the stepper needs replicated=True"
            )
        give_errors = PriorityUpdate(stepper, self._buffer)

        def update_priorities() -> None:
            if stepper.window[0].get("priority_weight", None) is not None:
                give_errors()

        stepper.add_hook(unused_name("priorities", stepper.hooks), update_priorities)

    def add_demonstrations(self, transitions: TensorDictBase) -> None:
        """Put a single agent's transitions in the buffer. Every rank must add the same ones.

        They need "observation", "action" (in the environment's units), and "observation",
        "reward" and "terminated" under "next". With masks, each observation needs its mask.
        """
        if self._only_plays:
            return
        if "" not in self.spaces:
            raise SetupError("demonstrations need a single agent whose spaces are known")
        checked = checked_transitions(transitions, self.spaces[""])
        room = self._buffer.storage.max_size - len(self._buffer)
        if len(checked) > room:
            raise SetupError(
                f"buffer_size leaves room for {room:,} of the {len(checked):,} demonstrations"
            )
        self.learner.update_normalizers(checked.to(self._run.device))
        self._buffer.extend(rows_from_transitions(checked, self.learner.stages_to_run()))

    def _iterate(self, tally: Tally) -> None:
        config, frames, samples = self.config, self.progress.frames, 0
        ratio = Fraction(config.updates_per_frame).limit_denominator(10**6)
        steppers = steppers_of(self.learners)
        self._follow_exploration_schedules()
        while frames < self.progress.frames + config.iteration_frames:
            for name, explorer in self._explorers.items():
                explorer.warming_up = frames < config.warmup_frames and name in steppers
            collected = self._store(self._collection.next_batch(tally), tally)
            frames += collected
            after_warmup = min(collected, max(frames - config.warmup_frames, 0))
            self._updates_owed.count += ratio * after_warmup
            while self._updates_owed.count >= 1 and len(self._buffer):
                self._updates_owed.count -= 1
                for name, stepper in steppers.items():
                    samples += self._update(name, stepper, tally)
        tally.add("samples_per_frame", samples, frames - self.progress.frames)

    def _follow_exploration_schedules(self) -> None:
        """A stepper sets them only before an update, and a new or resumed run acts before that."""
        for stepper in steppers_of(self.learners).values():
            for hook in schedule_hooks(stepper.hooks).values():
                if any(hook.target is explorer for explorer in self._explorers.values()):
                    hook()

    # These are worked out at the first step, so that stages and losses can be added until then.
    @cached_property
    def _kept_keys(self) -> list[NestedKey]:
        keys = (joint_rows.keys_read_by(one, name) for name, one in self.learners.items())
        return list(dict.fromkeys(key for own in keys for key in own))

    @cached_property
    def _states(self) -> dict[str, JointState]:
        return {name: JointState(self.spaces, self._run.device) for name in self._state_readers()}

    @cached_property
    def _normalizing(self) -> dict[str, Learner]:
        return {
            name: self.learners[name]
            for name in steppers_of(self.learners)
            if any(each.normalizer for each in self.learners[name].preprocessors())
        }

    def _store(self, batch: TensorDictBase, tally: Tally) -> int:
        """Add every rank's new rows to the buffer, and return how many frames they are."""
        mask = [MASK] if MASK in batch else []
        batch = batch.select(*self._kept_keys, *mask, strict=False).cpu().clone(False)
        batch.names = None
        if self.ranks.size > 1:
            parts = self.ranks.gather((batch.numpy(), batch.shape))
            batch = torch.cat([TensorDict(data, shape) for data, shape in parts if shape[0]])
        by_group = {
            name: through_stages(one, name, batch, tally) for name, one in self.learners.items()
        }
        rows = without_reset_rows(joint_rows.join(by_group))
        for name, learner in self._normalizing.items():
            learner.update_normalizers(self._seen_by(name, rows if name else batch))
        if len(rows):
            if not self._rows_fit:
                replay.require_same_entries(self._buffer, rows)
                self._rows_fit = True
            self._buffer.extend(rows)
        return frames_in(batch)

    def _seen_by(self, group: str, rows: TensorDictBase) -> TensorDictBase:
        return joint_rows.as_seen_by(group, rows.to(self._run.device), self._states.get(group))

    def _update(self, group: str, stepper: Stepper, tally: Tally) -> int:
        """Fill one window, and return how many rows that took."""
        if isinstance(self._buffer.sampler, PrioritySampler):
            self._buffer.sampler.serve(group, stepper.clocks)
        shared, samples = None, 0
        if not replay.draws_from_own_generator(self._buffer):
            purpose = prefixed(group, "sample")
            shared = RandomStream(self._run.seed(purpose, stepper.updates, stepper.skipped_updates))
        while True:
            with shared.active() if shared else contextlib.nullcontext():
                sample = self._buffer.sample(self.learners[group].minibatch_size)
            minibatch = self._seen_by(group, sample)
            samples += len(minibatch)
            tally.add_update(group, stepper.step(minibatch))
            if not stepper.window:
                return samples

    def _loop_parts(self) -> Parts:
        shared = stateful_stages(self.learners)
        shared |= {"buffer": replay.BufferState(self._buffer), "updates_owed": self._updates_owed}
        explorers = self._explorers.items()
        return Parts(
            shared,
            generators={prefixed(n, "explorer"): GeneratorState(e.generator) for n, e in explorers},
        )


class _UpdatesOwed:
    """An exact fraction, so that the replay ratio does not drift."""

    def __init__(self) -> None:
        self.count = Fraction(0)

    def state_dict(self) -> tuple[int, int]:
        return self.count.as_integer_ratio()

    def load_state_dict(self, state: tuple[int, int]) -> None:
        self.count = Fraction(*state)
