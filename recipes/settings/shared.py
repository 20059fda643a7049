"""The settings that on-policy and off-policy recipes have in common."""

import itertools
from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from truestep.components.errors import SetupError
from truestep.pipelines.settings import usage
from truestep.pipelines.settings.envs import GymnasiumEnvSettings
from truestep.pipelines.settings.fields import Scheduled
from truestep.pipelines.settings.loops import (
    LearningSettings,
)
from truestep.recipes.settings.mixed import RecipePerGroup

PRESETS = Path(__file__).parents[1] / "presets"


class Settings(LearningSettings):
    """The settings of every bundled recipe, from which `truestep.recipes.parts` makes networks."""

    fixed_settings = frozenset({"hidden_sizes", "activation", "normalize_observations"})
    group_settings = fixed_settings | {"inverse_dynamics_weight"}
    weight_settings = frozenset({"activation"})

    hidden_sizes: tuple[PositiveInt, ...] = (64, 64)
    """Widths of the fully connected layers."""
    activation: Literal["tanh", "relu"] = "tanh"
    """Between those layers."""
    normalize_observations: bool = True
    """Standardise observations by running statistics, inside the networks."""

    inverse_dynamics_weight: Scheduled = 0.0
    """Weight of the inverse-dynamics loss, which 0 leaves out: a number or a schedule."""

    @property
    def one_network_per_group(self) -> bool:
        return True

    def observations_of(self, role: str) -> tuple[str, ...] | None:
        """The entries of a Dict observation that the "actor" or the "critic" reads, or None."""
        return None

    def network_of(self, role: str) -> str:
        """The kind of network that the "actor" or the "critic" has: "mlp" or "attention"."""
        return "mlp"

    def radius_of(self, role: str) -> float | None:
        """How far an agent hears the others in that network."""
        return None

    @property
    def where_positions_are(self) -> str | tuple[int, ...] | None:
        return None

    def memory_needs(self) -> dict[str, int]:
        weights = sum(a * b for a, b in itertools.pairwise((1, *self.hidden_sizes, 1)))
        # An actor and a critic, each with its gradient and Adam's two moments, in float32.
        return super().memory_needs() | {"hidden_sizes": 2 * 4 * 4 * weights}

    def account_for(self, reads: set[str]) -> None:
        name = "inverse_dynamics_weight"
        if name in self.chosen() and name not in reads:
            raise SetupError(f"{name} is set, but this recipe has no such loss to give it to")
        super().account_for(reads)

    def require_same_parts_as(self, saved: Self) -> None:
        super().require_same_parts_as(saved)
        if (saved.inverse_dynamics_weight == 0) != (self.inverse_dynamics_weight == 0):
            raise SetupError(
                "inverse_dynamics_weight: 0 leaves the loss out, and a resumed run cannot gain or "
                "lose one. Use a schedule that is 0, or start a new run with init_from."
            )


class GymnasiumSettings(GymnasiumEnvSettings, Settings):
    """For a single agent in a Gymnasium environment."""

    fixed_settings = frozenset({"actor_observations", "critic_observations"})
    weight_settings = frozenset({"actor_observations"})

    actor_observations: tuple[str, ...] | None = None
    """The entries of a Dict observation that the actor reads. By default all."""
    critic_observations: tuple[str, ...] | None = None
    """The entries of a Dict observation that the critic reads. By default all."""

    def observations_of(self, role: str) -> tuple[str, ...] | None:
        return self.actor_observations if role == "actor" else self.critic_observations


class GroupNetworkSettings(RecipePerGroup, Settings):
    """For the actors of agent groups, in any environment and with either loop."""

    fixed_settings = group_settings = frozenset(
        {"share_parameters", "agent_ids", "actor_network", "attention_radius", "agent_positions"}
    )
    weight_settings = frozenset({"actor_network", "agent_ids"})
    earlier_values: ClassVar = {
        "agent_ids": False,
        "actor_network": "mlp",
        "attention_radius": None,
        "agent_positions": None,
    }

    share_parameters: bool = True
    """The agents of a group use one network, instead of one each."""
    agent_ids: bool = False
    """Shared networks also get each agent's index, one-hot, so that agents can take roles."""
    actor_network: Literal["mlp", "attention"] = "mlp"
    """With attention, an agent also hears the other active agents of its group."""
    attention_radius: PositiveFloat | None = None
    """In the actor's attention, an agent hears only those within this distance."""
    agent_positions: str | tuple[NonNegativeInt, ...] | None = None
    """Where an agent's position is in its observation: indices such as [0, 1], or an entry."""

    @model_validator(mode="after")
    def _check_radius(self) -> Self:
        with usage.recording_reads():  # Checking a setting is not using it.
            lacks_positions = self.attention_radius is not None and self.agent_positions is None
        if lacks_positions:
            raise SetupError(
                "attention_radius needs agent_positions, which says where an agent's position is "
                "in its observation, as in agent_positions: [0, 1]"
            )
        return self

    @property
    def one_network_per_group(self) -> bool:
        return self.share_parameters

    def network_of(self, role: str) -> str:
        return self.actor_network if role == "actor" else "mlp"

    def radius_of(self, role: str) -> float | None:
        return self.attention_radius if role == "actor" else None

    @property
    def where_positions_are(self) -> str | tuple[int, ...] | None:
        return self.agent_positions


class TeamSettings(GroupNetworkSettings):
    """For agent groups with critics."""

    fixed_settings = group_settings = frozenset({"centralized_critic", "critic_network"})
    earlier_values: ClassVar = {"critic_network": "mlp"}

    centralized_critic: bool = True
    """The critic reads the observations of all agents, instead of each agent's own."""
    critic_network: Literal["mlp", "attention"] = "mlp"
    """With attention, the critic attends over agents: all, or if not centralised, its group's."""

    def network_of(self, role: str) -> str:
        return self.actor_network if role == "actor" else self.critic_network
