"""Off-policy experience: one buffer for all groups, replayed at a fixed ratio to the frames."""

import contextlib
import math
from collections.abc import Mapping
from fractions import Fraction
from functools import cached_property
from typing import Any, Protocol, cast

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torchrl.objectives import LossModule

from truestep.components import torchrl_internals
from truestep.components.data.priorities import PrioritySampler
from truestep.components.envs.reset_rows import MASK, frames_in, without_reset_rows
from truestep.components.envs.spaces import Spaces
from truestep.components.errors import SetupError
from truestep.components.notices import notice
from truestep.components.optim.copied_networks import CopiedNetworks
from truestep.components.optim.hook_state import schedule_hooks
from truestep.components.optim.passes import priority_key
from truestep.components.optim.stepper import Stepper
from truestep.components.optim.window_hooks import PriorityUpdate
from truestep.components.stages.n_step import NStep
from truestep.components.stages.sequences import StreamedSequences
from truestep.components.state.parts import GeneratorState, unused_name
from truestep.components.state.seeding import RandomStream
from truestep.pipelines.capacity import transition_bytes
from truestep.pipelines.groups import JointState, prefixed
from truestep.pipelines.settings.loops import OffPolicyLoopSettings
from truestep.pipelines.stages import Stage, through
from truestep.pipelines.training import buffers, joint_rows
from truestep.pipelines.training.learner import Learner, stateful_stages, steppers_of
from truestep.pipelines.training.run import Run
from truestep.pipelines.training.run_state import Parts


class Exploring(Protocol):
    """A policy that acts at random while it is `warming_up`, and draws from its own generator."""

    warming_up: bool
    generator: np.random.Generator


class Replay:
    """Stores each collected batch, and gives the learners their samples.

    Every rank keeps the same buffer and draws the same samples, of which its stepper takes a slice.

    Args:
        run: Its settings give the replay ratio, the warm-up and the n-step returns.
        learners: By group. Those that learn all have the same buffer. One without stages gets its
            group's `ReplayView`, and then `NStep`.
        explorers: By group, the collector's policies that act at random during the warm-up.
        name: If groups have replays of their own, the group whose settings this one has.

    Attributes:
        frames: Collected so far, over all ranks.
        samples: The frames that have been drawn since the iteration began.
    """

    def __init__(
        self,
        run: Run,
        learners: Mapping[str, Learner],
        explorers: Mapping[str, Exploring],
        name: str = "",
    ) -> None:
        self._run, self.name = run, name
        self._config = cast(
            OffPolicyLoopSettings, run.config.for_group(name) if name else run.config
        )
        self.learners, self._explorers = dict(learners), dict(explorers)
        self._groups = {learner: name for name, learner in learners.items()}
        self._buffer = self._shared_buffer()
        self._updates_owed = _UpdatesOwed()
        self._ratio = Fraction(self._config.updates_per_frame).limit_denominator(10**6)
        self._latest: tuple[TensorDictBase | None, int] = None, 0
        self._dtypes: dict[NestedKey, torch.dtype] | None = None
        self._shared_draws: RandomStream | None = None
        self._only_plays = Run.playing.get()
        self.frames = self.samples = 0

    def _shared_buffer(self) -> Any:
        if not steppers_of(self.learners):
            raise SetupError("no group learns, so nothing is replayed. Score played_by with mappo.")
        first, *others = (self.learners[name].buffer for name in steppers_of(self.learners))
        if first is None or any(other is not first for other in others):
            raise SetupError("off-policy learners need a buffer, and must all have the same one")
        return first

    def connect(self, spaces: Mapping[str, Spaces]) -> None:
        """Give the learners their stages and their hooks, and check that the buffer fits."""
        self._spaces = spaces
        for name, learner in self.learners.items():
            learner.stages, learner.replay = learner.stages or self._usual_stages(name), self
        for name, stepper in steppers_of(self.learners).items():
            self._add_hooks(stepper)
            if self._config.sequence_steps is not None:
                buffers.require_loss_for_sequences(stepper)
            for loss in (term.loss for term in stepper.terms.values()):
                if isinstance(loss, LossModule) and torchrl_internals.lacks_value_estimator(loss):
                    loss.make_value_estimator(gamma=self._config.for_group(name).gamma)
        buffers.require_single_rows(self._buffer)
        buffers.give_generator(self._buffer, self._run.seed(prefixed(self.name, "buffer")))
        if self._only_plays:
            return
        if not Run.resuming.get():
            buffers.require_fitting_settings(self._config, self._buffer)
        row_bytes = transition_bytes(spaces.values(), with_state=bool(self._state_readers()))
        buffers.require_room(self._buffer.storage, self._config, row_bytes)
        if self._config.warmup_frames >= (self._config.total_frames or math.inf):
            whose = f" by {self.name}" if self.name else ""
            notice(f"Nothing will be learnt{whose}: the run ends within its warmup_frames.")

    def _usual_stages(self, group: str) -> list[Stage]:
        own, stepper = self._config.for_group(group), self.learners[group].stepper
        steps = self._config.sequence_steps
        to_rows = (
            NStep(self._config.n_step, own.gamma) if steps is None else StreamedSequences(steps)
        )
        if not group:
            return [to_rows]
        counts: bool | None = getattr(own, "inactive_rewards", "count") == "count"
        if counts and stepper is not None:
            losses = [term.loss for term in stepper.terms.values() if priority_key(term)]
            # A loss that skips inactive agents has no values for them to bootstrap from.
            counts = any(getattr(x, "loss_mask_key", "auto") is None for x in losses) or None
        return [joint_rows.ReplayView(group, self.learners, counts, steps is not None), to_rows]

    def _add_hooks(self, stepper: Stepper) -> None:
        if self._run.ranks.size > 1 and not stepper.replicated:
            raise SetupError(
                "every rank draws the same sample, so the stepper needs replicated=True"
            )
        copies = CopiedNetworks(term.loss for term in stepper.terms.values())
        if copies.pairs:
            stepper.add_hook(unused_name("copied_networks", stepper.hooks), copies, before=True)
        give_errors = PriorityUpdate(stepper, self._buffer)

        def update_priorities() -> None:
            if stepper.window[0].get("priority_weight", None) is not None:
                give_errors()

        stepper.add_hook(unused_name("priorities", stepper.hooks), update_priorities)

    def adopt_stored_rows(self) -> None:
        """Rows that a user's buffer came with are demonstrations."""
        if len(self._buffer) and not self._only_plays:
            earlier = buffers.stored_rows(self._buffer).clone()
            self._buffer.empty()
            try:
                self.add_demonstrations(earlier)
            except SetupError as error:
                raise SetupError(
                    f"buffer: its {type(self._buffer.storage).__name__} has rows already, which "
                    f"count as demonstrations, but {error}"
                ) from None

    def add_demonstrations(self, transitions: TensorDictBase) -> None:
        if self._only_plays:
            return
        if "" not in self._spaces:
            raise SetupError("demonstrations need a single agent whose spaces are known")
        checked = buffers.checked_transitions(transitions, self._spaces[""])
        room = self._buffer.storage.max_size - len(self._buffer)
        if len(checked) > room:
            raise SetupError(
                f"buffer_size leaves room for {room:,} of the {len(checked):,} demonstrations"
            )
        self.learners[""].update_normalizers(checked.to(self._run.device))
        self._buffer.extend(buffers.rows_from_transitions(checked, self.learners[""].stages))

    def begin_iteration(self, frames: int) -> None:
        self.frames, self.samples = frames, 0
        # A stepper sets these only before an update, and a new or resumed run acts before that.
        for stepper in steppers_of(self.learners).values():
            for hook in schedule_hooks(stepper.hooks).values():
                if any(hook.target is explorer for explorer in self._explorers.values()):
                    hook()
        self._follow_warmup()

    def _follow_warmup(self) -> None:
        for name, explorer in self._explorers.items():
            learns = self.learners[name].learns
            explorer.warming_up = learns and self.frames < self._config.warmup_frames

    def take(self, batch: TensorDictBase) -> int:
        """Store the batch unless it has been stored, and say how many updates it has earned."""
        if batch is not self._latest[0]:
            collected, owed = self._store(batch), self._updates_owed
            self.frames += collected
            self._follow_warmup()
            owed.count += self._ratio * min(
                collected, max(self.frames - self._config.warmup_frames, 0)
            )
            updates = int(owed.count) if len(self._buffer) else 0
            owed.count -= updates
            self._latest = batch, updates
        return self._latest[1]

    # These are worked out at the first step, so that stages and losses can be added until then.
    @cached_property
    def _kept_keys(self) -> list[NestedKey]:
        keys = (joint_rows.keys_read_by(one, name) for name, one in self.learners.items())
        return list(dict.fromkeys(key for own in keys for key in own))

    @cached_property
    def _states(self) -> dict[str, JointState]:
        return {name: JointState(self._spaces, self._run.device) for name in self._state_readers()}

    @cached_property
    def _normalizing(self) -> dict[str, Learner]:
        return {
            name: learner
            for name, learner in self.learners.items()
            if learner.learns and any(each.normalizer for each in learner.preprocessors())
        }

    def _state_readers(self) -> list[str]:
        learners = self.learners.items()
        return [
            name for name, one in learners if name and "state" in joint_rows.keys_read_by(one, name)
        ]

    def _store(self, batch: TensorDictBase) -> int:
        """Add every rank's new rows to the buffer, and return how many frames they are."""
        mask = [MASK] if MASK in batch else []
        batch = batch.select(*self._kept_keys, *mask, strict=False).cpu().clone(False)
        batch.names = None
        if self._run.ranks.size > 1:
            parts = self._run.ranks.gather((batch.numpy(), batch.shape))
            batch = torch.cat([TensorDict(data, shape) for data, shape in parts if shape[0]])
        by_group = {name: through(one.stages, batch) for name, one in self.learners.items()}
        rows = without_reset_rows(joint_rows.join(by_group))
        for name, learner in self._normalizing.items():
            if len(rows) or not name:
                learner.update_normalizers(self._seen_by(name, rows if name else batch))
        if len(rows):
            if self._dtypes is None:
                self._dtypes = buffers.dtypes_to_store(self._buffer, rows)
            for key, dtype in self._dtypes.items():
                rows.set(key, rows.get(key).to(dtype))
            self._buffer.extend(rows)
        return frames_in(batch)

    def _seen_by(self, group: str, rows: TensorDictBase) -> TensorDictBase:
        return joint_rows.as_seen_by(group, rows.to(self._run.device), self._states.get(group))

    def sample(self, learner: Learner) -> TensorDictBase:
        """A minibatch as that learner sees it, the same on every rank."""
        group, stepper = self._groups[learner], cast(Stepper, learner.stepper)
        if isinstance(self._buffer.sampler, PrioritySampler):
            self._buffer.sampler.serve(group, stepper.clocks)
        if not stepper.window and not buffers.draws_from_own_generator(self._buffer):
            purpose = prefixed(group, "sample"), stepper.updates, stepper.skipped_updates
            self._shared_draws = RandomStream(self._run.seed(*purpose))
        with self._shared_draws.active() if self._shared_draws else contextlib.nullcontext():
            sample = self._buffer.sample(learner.minibatch_size)
        self.samples += len(sample) * (self._config.sequence_steps or 1)
        return self._seen_by(group, sample)

    def parts(self) -> Parts:
        shared = stateful_stages(self.learners)
        shared |= {"buffer": buffers.BufferState(self._buffer), "updates_owed": self._updates_owed}
        if self.name:
            shared = {f"{self.name}/replay/{key}": part for key, part in shared.items()}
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
