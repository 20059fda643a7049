"""The settings that the policy-gradient recipes share."""

from typing import Literal

from pydantic import PositiveFloat

from truestep.components.errors import SetupError
from truestep.components.optim.schedules import Schedule
from truestep.pipelines.settings.envs import VmasEnvSettings
from truestep.pipelines.settings.fields import Fraction, Scheduled
from truestep.pipelines.settings.loops import (
    EpochSettings,
    OnPolicyLoopSettings,
)
from truestep.recipes.settings.shared import GymnasiumSettings, Settings, TeamSettings


class OnPolicySettings(OnPolicyLoopSettings, Settings):
    """For a policy gradient with a critic."""

    fixed_settings = frozenset({"squash_actions", "initial_std"})
    group_settings = frozenset(
        {"gae_lambda", "entropy_coeff", "critic_coeff", "standardize_advantages"}
        | {"normalize_rewards", "initial_std", "squash_actions"}
    )
    weight_settings = frozenset({"squash_actions"})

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


class PPOSettings(EpochSettings, OnPolicySettings):
    """For the clipped objective, with one agent or several."""

    clip_epsilon: Scheduled = 0.2
    """How far the probability ratio may move from 1, at most 1: a number or a schedule."""
    target_kl: PositiveFloat | None = None
    """End an iteration's updates after one whose KL divergence exceeds this."""

    def require_trainable(self) -> None:
        super().require_trainable()
        # Past 1, TorchRL's loss gives the actor no gradient.
        for own in [self, *map(self.for_group, self.group_changes)]:
            value = own.clip_epsilon
            if max(value.extremes() if isinstance(value, Schedule) else [value]) > 1:
                raise SetupError(f"clip_epsilon: must be at most 1, but got {value}")


class SingleAgentSettings(OnPolicySettings, GymnasiumSettings):
    """For a single agent's policy gradient in a Gymnasium environment."""

    fixed_settings = frozenset({"share_encoder"})

    share_encoder: bool | None = None
    """The critic uses the actor's encoder. By default it does where both read the same images."""


class VmasSettings(TeamSettings, VmasEnvSettings, OnPolicySettings):
    """For a policy gradient in a VMAS scenario."""

    # Copies of the first release's mappo rely on finding PPO's settings here.
    group_settings = frozenset({"epochs", "clip_epsilon", "target_kl"})
