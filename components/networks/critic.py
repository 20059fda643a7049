"""State-value networks."""

from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from truestep.components.envs.spaces import Tree
from truestep.components.errors import SetupError
from truestep.components.networks.actor import SHARED_FEATURES, encode, features_of
from truestep.components.networks.agent_inputs import AllAgents
from truestep.components.networks.encoder import (
    Encoder,
    Network,
    make_network,
    orthogonal,
    per_agent,
    vector_space,
)
from truestep.components.networks.memory import CRITIC_MEMORY, EPISODE_START, Cell, Memory
from truestep.components.networks.network_call import NetworkCall


class AllGroupsEncoder(nn.Module):
    """A network over the agents of several groups, which gives the first group's features."""

    reads_active = False  # Each group's flags come with its observations.

    def __init__(self, preprocessor: AllAgents, network: Network) -> None:
        super().__init__()
        self.preprocessor, space = preprocessor, preprocessor.space
        self.network = make_network(network, space)
        agents = sum(preprocessor.agents)
        self._call = NetworkCall(self.network, space, agents, preprocessor.position_size)
        self.out_features = self._call.out_features

    def forward(self, groups: Tree, active: Tensor | None = None) -> Tensor:
        features = self._call(self.network, *self.preprocessor(groups))
        return features[..., : self.preprocessor.agents[0], :]


class Critic(TensorDictModuleBase):
    """Writes "state_value": a linear head on an encoder's features.

    An encoder with a single output is taken to give the value itself, and gets no head.

    Args:
        encoder: Reads each agent's observation; or, for a centralised critic, the "state" that all
            agents share, in which case the head has an output for each of them.
        agents: The size of the group, if there is one.
        share_parameters: Whether the agents of a group use one network or one each.
        always_head: Add the head also to an encoder with a single output.
        gives_each_value: An encoder of the "state" with as many outputs as there are agents is
            taken to give their values, and gets no head either.
        memory: A recurrent cell to put before the head. See `Memory`.
    """

    def __init__(
        self,
        encoder: Encoder | AllGroupsEncoder,
        *,
        agents: int | None = None,
        share_parameters: bool = True,
        always_head: bool = False,
        gives_each_value: bool = False,
        memory: Cell | None = None,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self._agents = agents
        self._central = encoder.preprocessor.key == "state"
        self._one_for_all = self._central and share_parameters
        outputs = agents if agents and self._one_for_all else 1
        width = encoder.out_features
        gives_values = not always_head and (width == 1 or (gives_each_value and width == outputs))
        if gives_values and memory is not None:
            raise SetupError(
                "critic: the network gives the value itself, so no memory can follow it. Let it "
                "give features."
            )
        self.memory = None
        if memory is not None:
            owners = None if self._one_for_all else agents
            self.memory = Memory(memory, width, agents=owners, share_parameters=share_parameters)
            width = self.memory.out_features
        self.head = (
            nn.Identity()
            if gives_values
            else per_agent(
                lambda: orthogonal(nn.Linear(width, outputs), gain=1.0),
                None if share_parameters else agents,
                vector_space(width),
            )
        )
        self.in_keys = [encoder.preprocessor.key]
        if encoder.reads_active or (self.memory and agents and not self._central):
            self.in_keys.append("active")
        if self.memory is not None:
            self.in_keys += [CRITIC_MEMORY, EPISODE_START]
        self.out_keys = ["state_value"]

    def features(self, batch: TensorDictBase) -> Tensor:
        """What the encoder gives, before any memory."""
        if not self._central:
            # The actor's features may be there for another loss, and are not this encoder's.
            is_shared = SHARED_FEATURES in self.in_keys
            return features_of(self.encoder, batch) if is_shared else encode(self.encoder, batch)
        state = batch.get("state")
        if not self._one_for_all:
            state = state.unsqueeze(-2).expand(*state.shape[:-1], self._agents, -1)
        features: Tensor = self.encoder(state)
        return features

    def active_in(self, batch: TensorDictBase) -> Tensor | None:
        """Whose memories move on. Those of the "state" always do, since that is always there."""
        active: Tensor | None = batch.get("active", None) if "active" in self.in_keys else None
        return active

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        features = self.features(tensordict)
        if self.memory is not None:
            features = self.memory(features, tensordict, CRITIC_MEMORY, self.active_in(tensordict))
        values = self.head(features)
        if self._one_for_all:
            values = values.expand(*values.shape[:-1], self._agents).unsqueeze(-1)
        return tensordict.set("state_value", values)


def run_shared_encoder_once(loss: nn.Module, actor: Any, critic: Any) -> None:
    """If the two networks share their encoder, make `loss` run it once per pass for both.

    The features are computed inside the pass and never stored, so both gradients reach it.
    """
    encoder = getattr(actor, "encoder", None)
    if encoder is None or encoder is not getattr(critic, "encoder", None):
        return
    if getattr(loss, "functional", False):
        raise SetupError("a loss whose networks share an encoder needs functional=False")
    # TorchRL's A2C loss hands each network only its in_keys.
    for network in (actor, critic):
        network.in_keys = [*network.in_keys, SHARED_FEATURES]

    def add_features(_: nn.Module, args: tuple[TensorDictBase]) -> tuple[TensorDictBase]:
        features = features_of(actor.encoder, args[0])
        return (args[0].copy().set(SHARED_FEATURES, features),)

    loss.register_forward_pre_hook(add_features)
