"""What a centralised Q network is told about everyone but the agent that it values.

Teammates' actions are detached. TorchRL's losses replace all of a group's actions at once, so each
agent would otherwise be trained to raise its teammates' values too, even where they are its rivals.
"""

from collections.abc import Iterable

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from truestep.components.envs.spaces import Spaces, Tree
from truestep.components.errors import SetupError
from truestep.components.networks.actions import ActionLayout
from truestep.components.networks.constants import Constants
from truestep.components.networks.encoder import mlp
from truestep.components.networks.preprocessor import Preprocessor

OTHER_ACTIONS = "other_actions"


class ActionFeatures(Constants):
    """A group's actions as `[..., agents, size]`: scaled values, then one-hot choices."""

    def __init__(self, agent: Spaces) -> None:
        super().__init__()
        self.layout = layout = ActionLayout(agent.action)
        self.size = layout.continuous + sum(layout.choices)
        columns = [(part, value) for part, n in enumerate(layout.choices) for value in range(n)]
        self._part, self._value = torch.tensor(columns, dtype=torch.int64).reshape(-1, 2).unbind(1)

    def forward(self, action: Tree, active: Tensor | None) -> Tensor:
        """An inactive agent's are zeros."""
        layout, parts = self.layout, []
        if layout.continuous:
            parts.append(layout.values_of(action))
        if layout.choices:
            is_chosen = layout.indices_of(action).index_select(-1, self._part) == self._value
            parts.append(is_chosen.to(layout.center.dtype))
        features = (parts[0] if len(parts) == 1 else torch.cat(parts, -1)).detach()
        return features if active is None else features.where(active, 0.0)


class JoinedTeammates(Constants):
    """For each agent: which one it is, and the actions of the others in their order."""

    def __init__(self, group: Spaces) -> None:
        super().__init__()
        agents = group.agents or 1
        self.actions = ActionFeatures(group)
        self.size = agents * (1 + self.actions.size)
        self._identity = torch.eye(agents)
        self._is_another_s = (1 - self._identity).repeat_interleave(self.actions.size, -1)

    def forward(self, batch: TensorDictBase) -> Tensor:
        joined = self.actions(batch.get("action"), batch.get("active", None)).flatten(-2)
        others = joined.unsqueeze(-2) * self._is_another_s
        return torch.cat([self._identity.expand(*others.shape[:-1], -1), others], -1)


class AttendedTeammates(Constants):
    """For each agent: attention over what the other active ones see and do (Iqbal and Sha, 2019).

    It does not depend on the agents' order, and its weights fit a group of any size. Without
    `sees_actions`, it attends only over what they see.
    """

    def __init__(
        self,
        group: Spaces,
        observation: Preprocessor,
        size: int,
        activation: str,
        sees_actions: bool = True,
    ) -> None:
        super().__init__()
        if len(observation.space.shape or ()) != 1:
            raise SetupError("critic_network: attention in a Q network needs vector observations")
        (seen,) = observation.space.shape or ()
        self.observation, self.size = observation, size
        self.actions = ActionFeatures(group) if sees_actions else None
        self.query = mlp(seen, [size], activation)
        self.embedding = mlp(seen + (self.actions.size if self.actions else 0), [size], activation)
        self.key = nn.Linear(size, size, bias=False)
        self._is_another = ~torch.eye(group.agents or 1, dtype=torch.bool)

    def forward(self, batch: TensorDictBase) -> Tensor:
        seen, active = self.observation(batch.get("observation")), batch.get("active", None)
        done = [] if self.actions is None else [self.actions(batch.get("action"), active)]
        values = self.embedding(torch.cat([seen, *done], -1))
        scores = self.query(seen) @ self.key(values).mT / self.size**0.5
        visible = self._is_another if active is None else self._is_another & active.mT
        # An agent that is alone attends to nobody.
        weights = scores.masked_fill(~visible, -1e9).softmax(-1) * visible
        attended: Tensor = weights @ values
        return attended


class TeamContext(nn.Module):
    """Gives `[..., agents, size]`: the teammates, "state", and the other groups' actions.

    Args:
        teammates: A `JoinedTeammates` or an `AttendedTeammates`.
        state: Reads "state", unless the teammates are all that there is to see.
        other_groups: Their spaces. `OtherActions` puts their actions into the batch.
    """

    def __init__(
        self,
        teammates: JoinedTeammates | AttendedTeammates,
        state: Preprocessor | None,
        other_groups: Iterable[Spaces] = (),
    ) -> None:
        super().__init__()
        self.teammates, self.state = teammates, state
        others = sum((group.agents or 1) * ActionFeatures(group).size for group in other_groups)
        self.size = teammates.size + others
        self.in_keys = ["active", *([OTHER_ACTIONS] if others else [])]
        if state is not None:
            self.size += (state.space.shape or (0,))[0]
            self.in_keys.append("state")

    def forward(self, batch: TensorDictBase) -> Tensor:
        own = self.teammates(batch)
        shared = [] if self.state is None else [self.state(batch.get("state"))]
        if OTHER_ACTIONS in self.in_keys:
            shared.append(batch.get(OTHER_ACTIONS))
        return torch.cat([own, *(x.unsqueeze(-2).expand(*own.shape[:-1], -1) for x in shared)], -1)
