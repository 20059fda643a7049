"""The critic of SAC, TD3 and DDPG, for one agent or for each agent of a group."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from truestep.components.constants import Constants
from truestep.components.envs.actions import ActionLayout
from truestep.components.envs.spaces import Spaces, Tree
from truestep.components.errors import SetupError
from truestep.components.networks.encoder import Network, make_network, mlp, per_agent
from truestep.components.networks.network_call import output_size
from truestep.components.networks.off_policy import linear_head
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


class QValue(TensorDictModuleBase):
    """Writes "state_action_value", or for a Discrete space each action's "action_value".

    Args:
        preprocessor: Reads the observation.
        layout: The actor's.
        network: Reads the preprocessed observation, with a continuous action and then the context
            appended to its vector. Unless it has as many outputs as there are values, a linear
            head follows.
        always_head: Add the head also to such a network.
        copy_network: Whether a ready module is copied, so that it can start several Q networks.
        agents: For a group, how many agents there are.
        share_parameters: Whether the agents of a group use one network or one each.
        context: What a centralised critic is told about the other agents.
        values_inactive: Whether inactive agents have values too. They get a head of their own,
            which no action of theirs changes.
        quantiles: How many values a continuous action has, as for TorchRL's `TQCLoss`.
    """

    def __init__(
        self,
        preprocessor: Preprocessor,
        layout: ActionLayout,
        network: Network,
        *,
        always_head: bool = False,
        copy_network: bool = True,
        agents: int | None = None,
        share_parameters: bool = True,
        context: TeamContext | None = None,
        values_inactive: bool = False,
        quantiles: int = 1,
    ) -> None:
        super().__init__()
        self.preprocessor, self.layout, self.context = preprocessor, layout, context
        space = _widened(preprocessor.space, layout.continuous + (context.size if context else 0))
        copies = None if share_parameters else agents
        fresh = copy_network or copies is not None
        self.network = per_agent(lambda: make_network(network, space, fresh), copies, space)
        features = output_size(self.network, space, (2,) if agents is None else (2, agents))
        outputs = sum(layout.choices) or quantiles
        self.head: nn.Module = nn.Identity()
        if features != outputs or always_head:
            self.head = linear_head(features, outputs, agents, share_parameters)
        self.in_keys = ["observation", "action", *(context.in_keys if context else ())]
        self.inactive_head = None
        if values_inactive:
            self.inactive_head = linear_head(features, 1, agents, share_parameters)
            self.in_keys = list(dict.fromkeys([*self.in_keys, "active"]))
        self.out_keys = ["action_value" if layout.choices else "state_action_value"]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        inputs = self.preprocessor(tensordict.get("observation"))
        extras = [self.layout.values_of(tensordict.get("action"))] if self.layout.continuous else []
        if self.inactive_head is not None:
            extras = [action * tensordict.get("active") for action in extras]
        if self.context is not None:
            extras.append(self.context(tensordict))
        features = self.network(self._appended(inputs, extras))
        values = self.head(features)
        if self.inactive_head is not None:
            values = values.where(tensordict.get("active"), self.inactive_head(features))
        return tensordict.set(self.out_keys[0], values)

    def _appended(self, inputs: Any, extras: list[Tensor]) -> Any:
        if not extras:
            return inputs
        if not isinstance(inputs, dict) and not self.preprocessor.has_images:
            return torch.cat([inputs, *extras], -1)
        parts = inputs if isinstance(inputs, dict) else {"image": inputs}
        vector = [parts["vector"]] if "vector" in parts else []
        return parts | {"vector": torch.cat([*vector, *extras], -1)}


def _widened(space: Space[Any], size: int) -> Space[Any]:
    """The space with `size` more numbers in its vector."""
    if not size:
        return space
    is_vector = len(space.shape or ()) == 1
    parts = (
        dict(space.items())
        if isinstance(space, spaces.Dict)
        else {"vector" if is_vector else "image": space}
    )
    size += (parts["vector"].shape or (0,))[0] if "vector" in parts else 0
    parts["vector"] = spaces.Box(-np.inf, np.inf, (size,))
    return parts["vector"] if is_vector else spaces.Dict(list(parts.items()))
