"""The settings of updates, of critics, and of the two kinds of learning."""

import math
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from truestep.components.errors import SetupError
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.settings.fields import (
    Fraction,
    Scheduled,
    ScheduledCount,
    ScheduledFraction,
)


class LearningSettings(RunSettings):
    """The discount, and how minibatches become updates."""

    fixed_settings = frozenset({"optimizer"})
    group_settings = frozenset(
        {"gamma", "optimizer", "lr", "max_grad_norm"}
        | {"minibatch_size", "micro_batch_size", "accumulate"}
    )

    gamma: Fraction = 0.99
    """The discount."""
    optimizer: Literal["adam", "adamw", "rmsprop", "sgd"] = "adam"
    """Others can be passed to build()."""
    lr: Scheduled = 1e-3
    """The learning rate: a number or a schedule."""
    max_grad_norm: PositiveFloat | None = 0.5
    """Clip each optimizer's gradient to this norm."""
    minibatch_size: PositiveInt = 256
    """Frames per minibatch, over all ranks."""
    micro_batch_size: PositiveInt | None = None
    """The most frames in one pass. It changes memory and nothing else."""
    accumulate: ScheduledCount = 1
    """Minibatches per update: a number or a schedule."""


class OnPolicyLoopSettings(LearningSettings):
    """What `OnPolicyPipeline` reads."""

    _loop_settings = ("frames_per_batch",)

    frames_per_batch: PositiveInt = 1024
    """Frames collected per iteration, rounded up to a multiple of num_envs."""

    @property
    def iteration_frames(self) -> int:
        return self._whole_steps(self.frames_per_batch)

    def _derived(self) -> dict[str, Any]:
        return super()._derived() | {"frames_per_batch": self.iteration_frames}

    def rows_learnt_from(self, frames: int) -> float:
        return frames * getattr(self, "epochs", 1)

    def _updates_per_epoch(self) -> int | None:
        if not isinstance(self.accumulate, int):
            return None
        return math.ceil(math.ceil(self.iteration_frames / self.minibatch_size) / self.accumulate)


class EpochSettings(OnPolicyLoopSettings):
    """For an on-policy recipe that learns from each batch several times."""

    group_settings = frozenset({"epochs"})

    epochs: PositiveInt = 10
    """Passes over each collected batch."""

    def _updates_in(self, iterations: int) -> int | None:
        per_epoch = self._updates_per_epoch()
        return None if per_epoch is None else iterations * self.epochs * per_epoch


class OffPolicyLoopSettings(LearningSettings):
    """What `OffPolicyPipeline` reads."""

    # N-step returns in the buffer were discounted with gamma.
    fixed_settings = frozenset(
        {"buffer_size", "n_step", "gamma", "prioritized_replay", "priority_exponent"}
    )
    earlier_values: ClassVar = {
        "collection_steps": 1,
        "prioritized_replay": False,
        "priority_exponent": 0.6,
        "importance_exponent": 0.4,
    }
    _loop_settings = (
        "updates_per_frame",
        "warmup_frames",
        "frames_per_iteration",
        "inactive_rewards",
    )

    updates_per_frame: PositiveFloat = Field(default=1.0, le=10_000)
    """Optimizer updates per collected frame after warm-up, whole or fractional."""
    collection_steps: PositiveInt = 1
    """Steps of all environments between two rounds of updates. More are faster and staler."""
    warmup_frames: NonNegativeInt = 1000
    """Frames of uniformly random actions before learning starts."""
    buffer_size: PositiveInt = 1_000_000
    """Transitions in the replay buffer."""
    buffer_dir: Path | None = None
    """Keep the buffer in memory-mapped files under this folder, for sizes beyond RAM."""
    n_step: PositiveInt = Field(default=1, le=10_000)
    """Steps of reward in each target."""
    prioritized_replay: bool = False
    """Draw transitions with large TD errors more often."""
    priority_exponent: Fraction = 0.6
    """With prioritized_replay: a priority is the TD error to this power (alpha)."""
    importance_exponent: ScheduledFraction = 0.4
    """With prioritized_replay: how much of its bias is undone (beta): a number or a schedule."""
    frames_per_iteration: PositiveInt = 250
    """Frames per row of metrics, rounded up to a multiple of num_envs times collection_steps."""

    @property
    def sequence_steps(self) -> int | None:
        """The frames in each row of the buffer, if rows are sequences."""
        return None

    def in_rows(self, frames: int) -> int:
        """A size that is given in frames, counted in rows of the buffer."""
        return max(1, frames // (self.sequence_steps or 1))

    @property
    def micro_batch_rows(self) -> int | None:
        return self.micro_batch_size and self.in_rows(self.micro_batch_size)

    @property
    def collection_frames(self) -> int:
        """Frames per collected batch, over all ranks."""
        return self.num_envs * self.collection_steps

    @property
    def iteration_frames(self) -> int:
        batches = math.ceil(self.frames_per_iteration / self.collection_frames)
        return batches * self.collection_frames

    def _derived(self) -> dict[str, Any]:
        folder = self.buffer_dir and self.buffer_dir.expanduser().resolve()
        return super()._derived() | {
            "frames_per_iteration": self.iteration_frames,
            "buffer_dir": folder,
        }

    def rows_learnt_from(self, frames: int) -> float:
        return max(0, frames - self.warmup_frames) * self.updates_per_frame * self.minibatch_size

    def _updates_in(self, iterations: int) -> int | None:
        frames = iterations * self.iteration_frames - self.warmup_frames
        return max(1, int(frames * self.updates_per_frame))


class CriticSettings(LearningSettings):
    """Lets the critic learn at a rate of its own."""

    group_settings = frozenset({"critic_lr"})
    earlier_values: ClassVar = {"critic_lr": None}

    critic_lr: Scheduled | None = None
    """The critic's learning rate: a number or a schedule. By default lr."""

    def require_same_parts_as(self, saved: Self) -> None:
        super().require_same_parts_as(saved)
        if (saved.critic_lr is None) != (self.critic_lr is None):
            raise SetupError(
                "critic_lr: a resumed run can change it, but cannot gain or lose it. Start a new "
                "run with init_from."
            )
