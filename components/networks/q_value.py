"""The critic of SAC, TD3 and DDPG, for one agent or for each agent of a group."""

from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from truestep.components.networks.actions import ActionLayout
from truestep.components.networks.encoder import Network, make_network, output_size, per_agent
from truestep.components.networks.off_policy import linear_head
from truestep.components.networks.preprocessor import Preprocessor
from truestep.components.networks.team_context import TeamContext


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
    ) -> None:
        super().__init__()
        self.preprocessor, self.layout, self.context = preprocessor, layout, context
        space = _widened(preprocessor.space, layout.continuous + (context.size if context else 0))
        copies = None if share_parameters else agents
        fresh = copy_network or copies is not None
        self.network = per_agent(lambda: make_network(network, space, fresh), copies, space)
        features = output_size(self.network, space, (2,) if agents is None else (2, agents))
        outputs = sum(layout.choices) or 1
        self.head: nn.Module = nn.Identity()
        if features != outputs or always_head:
            self.head = linear_head(features, outputs, agents, share_parameters)
        self.in_keys = ["observation", "action", *(context.in_keys if context else ())]
        self.out_keys = ["action_value" if layout.choices else "state_action_value"]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        inputs = self.preprocessor(tensordict.get("observation"))
        extras = [self.layout.values_of(tensordict.get("action"))] if self.layout.continuous else []
        if self.context is not None:
            extras.append(self.context(tensordict))
        values = self.head(self.network(self._appended(inputs, extras)))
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
