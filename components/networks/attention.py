"""Attention between the agents of a team, whatever their number and order."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from truestep.components.errors import SetupError
from truestep.components.networks.encoder import default_network, make_network, mlp, orthogonal
from truestep.components.networks.network_call import output_size

_MOST_HEADS = 4


class AgentAttention(nn.Module):
    """Adds to each agent's `[..., agents, features]` what it hears from the others.

    No weight depends on the number of agents, and reordering the agents reorders the result.
    An agent always hears itself, so its result is defined even if it is alone or inactive.

    Args:
        features: The size of the input and of the result.
        radius: An agent hears only those that are no further away than this.
    """

    def __init__(self, features: int, radius: float | None = None) -> None:
        super().__init__()
        self.radius = radius
        self._heads = math.gcd(features, _MOST_HEADS)
        self.project = orthogonal(nn.Linear(features, 3 * features, bias=False), gain=1.0)
        # Small at first, so that an agent starts from what it sees itself.
        self.combine = orthogonal(nn.Linear(features, features), gain=0.1)

    def forward(
        self, features: Tensor, active: Tensor | None = None, positions: Tensor | None = None
    ) -> Tensor:
        """`active` is `[..., agents]` flags, and `positions` is `[..., agents, dimensions]`."""
        by_head = self.project(features).unflatten(-1, (3 * self._heads, -1)).transpose(-2, -3)
        queries, keys, values = by_head.chunk(3, -3)
        scores = queries @ keys.transpose(-1, -2) / math.sqrt(keys.shape[-1])
        hears = self._who_hears_whom(active, positions)
        if hears is not None:
            scores = scores.masked_fill(~hears.unsqueeze(-3), -math.inf)
        heard = (scores.softmax(-1) @ values).transpose(-2, -3).flatten(-2)
        result: Tensor = features + self.combine(heard)
        return result

    def _who_hears_whom(self, active: Tensor | None, positions: Tensor | None) -> Tensor | None:
        """As `[..., listeners, speakers]`, or None if all hear all."""
        hears = None if active is None else active.unsqueeze(-2)
        if self.radius is not None:
            if positions is None:
                raise SetupError("attention with a radius needs the agents' positions")
            offsets = positions.unsqueeze(-2) - positions.unsqueeze(-3)
            near = offsets.square().sum(-1) <= self.radius**2
            hears = near if hears is None else hears & near
        if hears is None:
            return None
        agents = torch.arange(hears.shape[-1], device=hears.device)
        return hears | (agents[:, None] == agents)


class AttentionNetwork(nn.Module):
    """The default layers for each agent, with one round of attention after the first of them.

    With one round, nothing reaches an agent from beyond the radius by way of a neighbour.
    """

    def __init__(
        self,
        space: Space[Any],
        hidden_sizes: Sequence[int] = (64, 64),
        activation: str = "tanh",
        radius: float | None = None,
    ) -> None:
        super().__init__()
        self.before = make_network(default_network(hidden_sizes[:1], activation), space)
        width = output_size(self.before, space, (2,))
        self.attention = AgentAttention(width, radius)
        self.after = mlp(width, hidden_sizes[1:], activation)

    def forward(
        self, inputs: Any, active: Tensor | None = None, positions: Tensor | None = None
    ) -> Tensor:
        features: Tensor = self.after(self.attention(self.before(inputs), active, positions))
        return features
