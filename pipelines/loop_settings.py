"""The settings of the two loops and of the two kinds of environment. No torch here either."""

import math
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from truestep.components.errors import SetupError, suggest
from truestep.pipelines.setting_types import Fraction, Scheduled
from truestep.pipelines.settings import Settings


class GymnasiumSettings(Settings):
    fixed_settings = frozenset(
        {"frame_stack", "action_masks", "actor_observations", "critic_observations"}
    )

    frame_stack: PositiveInt | None = None
    """Observe this many of the latest frames. By default 1, or 4 for Atari."""
    action_masks: bool = True
    """Obey an action_mask in the environment's info or observation."""
    actor_observations: tuple[str, ...] | None = None
    """The entries of a Dict observation that the actor reads. By default all."""
    critic_observations: tuple[str, ...] | None = None
    """The entries of a Dict observation that the critic reads. By default all."""
    env_workers: bool = False
    """Run each environment in a process of its own, for slow simulators."""
    replay_episodes: bool | None = None
    """On resume, repeat the open episodes' actions. By default only in Gymnasium's simulators."""


class OnPolicySettings(Settings):
    fixed_settings = frozenset({"squash_actions", "initial_std"})

    frames_per_batch: PositiveInt = 1024
    """Frames collected per iteration, rounded up to a multiple of num_envs."""
    gae_lambda: Fraction = 0.95
    """GAE's lambda."""
    entropy_coeff: Scheduled = 0.0
    """Weight of the entropy bonus: a number or a schedule."""
    critic_coeff: PositiveFloat = 0.5
    """Weight of the critic's squared error."""
    standardize_advantages: Literal["batch", "agent", "none"] = "batch"
    """Over each group's collected batch, over each agent's part of it, or not at all."""
    normalize_rewards: bool = True
    """Divide rewards by the running standard deviation of the discounted return."""
    initial_std: PositiveFloat = 0.5
    """Of continuous actions, in units where the bounds lie at -1 and 1."""
    squash_actions: bool = False
    """Bring continuous actions within their bounds by tanh, instead of clipping them."""

    @property
    def iteration_frames(self) -> int:
        return self._whole_steps(self.frames_per_batch)

    def _derived(self) -> dict[str, Any]:
        return super()._derived() | {"frames_per_batch": self.iteration_frames}

    def _updates_per_epoch(self) -> int | None:
        if not isinstance(self.accumulate, int):
            return None
        return math.ceil(math.ceil(self.iteration_frames / self.minibatch_size) / self.accumulate)


class OffPolicySettings(GymnasiumSettings):
    # N-step returns in the buffer were discounted with gamma.
    fixed_settings = frozenset({"buffer_size", "n_step", "gamma"})

    updates_per_frame: PositiveFloat = 1.0
    """Optimizer updates per collected frame after warm-up, whole or fractional."""
    warmup_frames: NonNegativeInt = 1000
    """Frames of uniformly random actions before learning starts."""
    buffer_size: PositiveInt = 1_000_000
    """Transitions in the replay buffer."""
    buffer_dir: Path | None = None
    """Keep the buffer in memory-mapped files under this folder, for sizes beyond RAM."""
    n_step: PositiveInt = 1
    """Steps of reward in each target."""
    tau: float = Field(default=0.005, gt=0, le=1)
    """How far the target networks move at each of their updates."""
    frames_per_iteration: PositiveInt = 250
    """Frames per row of metrics, rounded up to a multiple of num_envs."""

    @property
    def iteration_frames(self) -> int:
        return self._whole_steps(self.frames_per_iteration)

    def _derived(self) -> dict[str, Any]:
        folder = self.buffer_dir and self.buffer_dir.expanduser().resolve()
        return super()._derived() | {
            "frames_per_iteration": self.iteration_frames,
            "buffer_dir": folder,
        }

    def _updates_in(self, iterations: int) -> int | None:
        frames = iterations * self.iteration_frames - self.warmup_frames
        return max(1, int(frames * self.updates_per_frame))


class VmasSettings(OnPolicySettings):
    fixed_settings = frozenset(
        {
            *("continuous_actions", "multidiscrete_actions"),
            *("share_parameters", "centralized_critic", "frozen"),
        }
    )
    group_settings: ClassVar[frozenset[str]] = frozenset(
        {
            *("frozen", "init_from", "share_parameters", "centralized_critic"),
            *("hidden_sizes", "activation", "initial_std", "squash_actions"),
            *("normalize_observations", "normalize_rewards", "standardize_advantages"),
            *("gamma", "gae_lambda", "entropy_coeff", "critic_coeff", "inverse_dynamics_weight"),
            *("optimizer", "lr", "max_grad_norm", "epochs", "clip_epsilon", "target_kl"),
            *("minibatch_size", "micro_batch_size", "accumulate"),
        }
    )

    continuous_actions: bool = True
    """Otherwise actions are discrete."""
    multidiscrete_actions: bool = False
    """With discrete actions: one choice per dimension, instead of one among all combinations."""
    share_parameters: bool = True
    """The agents of a group use one network, instead of one each."""
    centralized_critic: bool = True
    """The critic reads the observations of all agents, instead of each agent's own."""
    frozen: bool = False
    """Act without learning. Meant for single groups, as in groups: {adversary: {frozen: true}}."""
    groups: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Settings that differ for a group, by its name."""

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        if self.multidiscrete_actions and self.continuous_actions:
            raise SetupError("multidiscrete_actions needs continuous_actions: false")
        for group, changes in self.groups.items():
            for name in changes.keys() - self.group_settings:
                hint = suggest(name, self.group_settings)
                raise SetupError(f"groups.{group}: {name!r} cannot be set for a group{hint}")
            try:
                self.for_group(group)
            except SetupError as error:
                raise SetupError(f"groups.{group}.{error}") from None
        return self

    def for_group(self, group: str) -> Self:
        return self.replace(groups={}, **self.groups.get(group, {}))

    def resolved(self) -> Self:
        groups = {}
        for group, changes in self.groups.items():
            own = self.for_group(group).resolved().to_data()
            groups[group] = {name: own[name] for name in changes}
        return super(VmasSettings, self.replace(groups=groups)).resolved()
