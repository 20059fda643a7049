"""The settings that the policy-gradient recipes share."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

from pydantic import PositiveFloat, PositiveInt

from truestep.components.errors import SetupError
from truestep.components.optim.schedules import Schedule
from truestep.pipelines.settings.envs import TeamEnvSettings
from truestep.pipelines.settings.fields import Fraction, Scheduled
from truestep.pipelines.settings.loops import (
    CriticSettings,
    EpochSettings,
    OnPolicyLoopSettings,
)
from truestep.recipes.settings.shared import GymnasiumSettings, Settings, TeamSettings


@dataclass(frozen=True)
class RowSizes:
    """The settings that are given in frames, counted in rows. With memory a row is a sequence.

    Attributes:
        length: Frames per row.
        batch: Rows per collected batch, over all ranks.
    """

    length: int
    batch: int
    minibatch: int
    micro_batch: int | None

    @property
    def minibatches(self) -> int:
        return math.ceil(self.batch / self.minibatch)


class OnPolicySettings(OnPolicyLoopSettings, CriticSettings, Settings):
    """For a policy gradient with a critic."""

    fixed_settings = frozenset(
        {"squash_actions", "initial_std", "memory", "memory_size", "curiosity"}
    )
    group_settings = frozenset(
        {"gae_lambda", "entropy_coeff", "critic_coeff", "standardize_advantages"}
        | {"normalize_rewards", "initial_std", "squash_actions"}
        | {"memory", "memory_size", "sequence_length"}
        | {"curiosity", "curiosity_weight", "curiosity_lr"}
    )
    weight_settings = frozenset({"squash_actions", "memory"})
    earlier_values: ClassVar = {
        "memory": None,
        "memory_size": 64,
        "sequence_length": 16,
        "curiosity": None,
        "curiosity_weight": 0.01,
        "curiosity_lr": 1e-3,
    }

    gae_lambda: Fraction = 0.95
    """GAE's lambda."""
    entropy_coeff: Scheduled = 0.0
    """Weight of the entropy bonus: a number or a schedule."""
    critic_coeff: PositiveFloat = 0.5
    """Weight of the critic's squared error."""
    standardize_advantages: Literal["batch", "agent", "none"] = "batch"
    """Over each group's collected batch, over each agent's part of it, or not at all."""
    normalize_rewards: bool = True
    """Remove a large offset, and divide by the running spread of the discounted return."""
    initial_std: PositiveFloat = 0.5
    """Of continuous actions, in units where the bounds lie at -1 and 1."""
    squash_actions: bool = False
    """Bring continuous actions within their bounds by tanh, instead of clipping them."""
    memory: Literal["gru", "lstm"] | None = None
    """A recurrent cell after the layers of the actor, and another after those of the critic."""
    memory_size: PositiveInt = 64
    """Features of each recurrent cell."""
    sequence_length: PositiveInt = 16
    """With memory, the steps that a gradient reaches back: at most those of one rollout."""

    curiosity: Literal["e3b", "icm"] | None = None
    """Reward what is new in this episode (e3b), or what the agent cannot yet predict (icm)."""
    curiosity_weight: Scheduled = 0.01
    """The spread of that bonus per step, in the units of the reward: a number or a schedule."""
    curiosity_lr: Scheduled = 1e-3
    """The learning rate of curiosity's networks. With 0, its features stay random."""

    def row_sizes(self, sequences: bool) -> RowSizes:
        """The sizes of batches, where rows are `sequences` or else single frames."""
        steps = self.iteration_frames // self.num_envs
        length = min(self.sequence_length, steps) if sequences else 1
        return RowSizes(
            length,
            batch=self.num_envs * math.ceil(steps / length),
            minibatch=max(1, round(self.minibatch_size / length)),
            micro_batch=self.micro_batch_size and max(1, self.micro_batch_size // length),
        )

    def account_for(self, reads: set[str]) -> None:
        if "curiosity" in self.chosen() and "curiosity" not in reads:
            raise SetupError(
                "curiosity is set, but no learner of this recipe takes it. A recipe of your own "
                "needs parts.add_curiosity(run, config, spaces, learner)."
            )
        super().account_for(reads)

    def _updates_per_epoch(self) -> int | None:
        if not isinstance(self.accumulate, int):
            return None
        return math.ceil(self.row_sizes(self.memory is not None).minibatches / self.accumulate)

    def memory_needs(self) -> dict[str, int]:
        if self.memory is None:
            return super().memory_needs()
        # In float32: two cells' recurrent weights with their gradients and Adam's moments, and
        # two networks' states before and after each frame.
        numbers = 2 * 4 * 3 * self.memory_size**2 + 4 * self.iteration_frames * self.memory_size
        return super().memory_needs() | {"memory_size": 4 * numbers}


class PPOSettings(EpochSettings, OnPolicySettings):
    """For the clipped objective, with one agent or several."""

    group_settings = frozenset({"clip_epsilon", "target_kl"})

    clip_epsilon: Scheduled = 0.2
    """How far the probability ratio may move from 1, at most 1: a number or a schedule."""
    target_kl: PositiveFloat | None = None
    """End an iteration's updates after one whose KL divergence exceeds this."""

    def require_trainable(self) -> None:
        super().require_trainable()
        # Past 1, TorchRL's loss gives the actor no gradient.
        for own in [self, *map(self.for_group, self.group_changes)]:
            value = getattr(own, "clip_epsilon", 0.0)  # A group may have another recipe.
            if max(value.extremes() if isinstance(value, Schedule) else [value]) > 1:
                raise SetupError(f"clip_epsilon: must be at most 1, but got {value}")


class SingleAgentSettings(OnPolicySettings, GymnasiumSettings):
    """For a single agent's policy gradient in a Gymnasium environment."""

    fixed_settings = frozenset({"share_encoder"})

    share_encoder: bool | None = None
    """The critic uses the actor's encoder. By default it does where both read the same images."""


class VmasSettings(TeamSettings, TeamEnvSettings, OnPolicySettings):
    """For a policy gradient in a VMAS scenario."""
