"""The settings that the off-policy recipes share."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from truestep.components.errors import SetupError
from truestep.components.optim.schedules import Linear
from truestep.pipelines.settings.envs import TeamEnvSettings
from truestep.pipelines.settings.fields import Fraction, Scheduled, ScheduledFraction
from truestep.pipelines.settings.loops import CriticSettings, OffPolicyLoopSettings
from truestep.recipes.settings.shared import GroupNetworkSettings, GymnasiumSettings


class TargetSettings(OffPolicyLoopSettings):
    """For learning with target networks."""

    group_settings = frozenset({"tau"})

    tau: float = Field(default=0.005, gt=0, le=1)
    """How far the target networks move at each of their updates."""


class SACSettings(TargetSettings, CriticSettings):
    """For soft actor-critic, with one agent or several."""

    fixed_settings = group_settings = frozenset({"initial_alpha", "target_entropy"})

    initial_alpha: PositiveFloat = 1.0
    """The temperature at the start. It is then learnt."""
    target_entropy: float | None = None
    """The entropy each agent aims for. By default minus the action's size, or 0.2 log(choices)."""


class TD3Settings(TargetSettings, CriticSettings):
    """For deterministic policy gradients, with one agent or several."""

    fixed_settings = frozenset({"num_critics"})
    group_settings = frozenset(
        {"exploration_noise", "target_noise", "target_noise_clip", "policy_delay", "num_critics"}
    )

    exploration_noise: Scheduled = 0.1
    """Standard deviation of the noise on collected actions, where the bounds lie at -1 and 1."""
    target_noise: NonNegativeFloat = 0.2
    """Standard deviation of the noise on the target actor's actions, on the same scale."""
    target_noise_clip: NonNegativeFloat = 0.5
    """The largest such noise."""
    policy_delay: PositiveInt = 2
    """The actor and the targets move at every n-th update."""
    num_critics: PositiveInt = Field(default=2, le=1000)
    """Q networks, of which targets take the minimum."""


class OffPolicySettings(TargetSettings, GymnasiumSettings):
    """For a single agent that learns with target networks, in a Gymnasium environment."""


class OffPolicyTeamSettings(
    GroupNetworkSettings,
    TeamEnvSettings,
    TargetSettings,
    defaults={
        "env": "navigation",
        "max_episode_steps": "auto",
        "num_envs": 60,
        "total_frames": 120_000,
        "frames_per_iteration": 3000,
        "warmup_frames": 3000,
        "updates_per_frame": 0.1,
        "minibatch_size": 128,
        "gamma": 0.95,
        "tau": 0.02,
        "activation": "relu",
        # VMAS observations are of order 1 already, and standardising blows up rare lidar hits.
        "normalize_observations": False,
        "max_grad_norm": 5.0,
        "eval_episodes": 32,
    },
):
    """For groups of agents that learn with target networks, from one replay buffer."""

    memory: None = None
    """Not available here: the on-policy recipes and the Q-learning ones have memory."""

    @field_validator("memory", mode="before")
    @classmethod
    def _refuse_memory(cls, memory: Any) -> Any:
        if memory is not None and not issubclass(cls, QLearningSettings):
            raise SetupError(
                "this recipe learns from single transitions, so its policies cannot have memory. "
                "Use mappo or ippo, or for discrete actions qmix, vdn or iql."
            )
        return memory


class QLearningSettings(TargetSettings):
    """What DQN and the value-mixing recipes share."""

    fixed_settings = frozenset({"memory", "memory_size", "sequence_length"})
    group_settings = frozenset({"epsilon", "double_q", "td_loss", "target_update_every"})
    weight_settings = frozenset({"memory"})
    earlier_values: ClassVar = {
        "memory": None,
        "memory_size": 64,
        "sequence_length": 16,
        "td_lambda": None,
    }

    epsilon: ScheduledFraction = Linear(start=1.0, end=0.05, duration=10_000)
    """The probability of a random action while collecting: a number or a schedule."""
    double_q: bool = True
    """The trained network chooses the next action, and the target network values it."""
    td_loss: Literal["huber", "squared"] = "squared"
    """The loss on each TD error. Huber's learns something nearer a median than the mean."""
    target_update_every: PositiveInt = 1
    """Updates between moves of the target network. With tau: 1, each move is a hard copy."""
    memory: Literal["gru", "lstm"] | None = None
    """A recurrent cell after the layers of the Q network."""
    memory_size: PositiveInt = Field(default=64, le=10_000)
    """Features of that cell."""
    td_lambda: Fraction | None = None
    """Learn from Peng's lambda-returns along each sequence. 0 gives one-step targets."""
    sequence_length: PositiveInt = Field(default=16, le=10_000)
    """With memory or td_lambda, the steps in each row of the buffer."""

    @property
    def sequence_steps(self) -> int | None:
        return None if self.memory is None and self.td_lambda is None else self.sequence_length

    def require_trainable(self) -> None:
        super().require_trainable()
        if self.sequence_steps is not None and "n_step" in self.chosen() and self.n_step > 1:
            raise SetupError("n_step cannot go with memory or td_lambda. Set td_lambda instead.")

    def _derived(self) -> dict[str, Any]:
        # Sequences take the place of a preset's n-step returns.
        gives_way = self.sequence_steps is not None and "n_step" not in self.chosen()
        return super()._derived() | ({"n_step": 1} if gives_way else {})

    def require_same_parts_as(self, saved: Self) -> None:
        super().require_same_parts_as(saved)
        if self.sequence_steps != saved.sequence_steps:
            raise SetupError(
                "memory, td_lambda and sequence_length decide what the buffer holds, which cannot "
                "change on resume. Start a new run with init_from."
            )
