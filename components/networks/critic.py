"""State-value networks."""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn

from truestep.components.errors import SetupError
from truestep.components.networks.actor import SHARED_FEATURES, features_of
from truestep.components.networks.encoder import Encoder, orthogonal, per_agent, vector_space


class Critic(TensorDictModuleBase):
    """Writes "state_value": a linear head on an encoder's features.

    An encoder with a single output is taken to give the value itself, and gets no head.

    Args:
        encoder: Reads each agent's observation; or, for a centralised critic, the "state" that all
            agents share, in which case the head has an output for each of them.
        agents: The size of the group, if there is one.
        share_parameters: Whether the agents of a group use one network or one each.
        always_head: Add the head also to an encoder with a single output.
    """

    def __init__(
        self,
        encoder: Encoder,
        *,
        agents: int | None = None,
        share_parameters: bool = True,
        always_head: bool = False,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self._agents = agents
        self._central = encoder.preprocessor.key == "state"
        self._separate = not share_parameters
        outputs = agents if agents and self._central and share_parameters else 1
        self.head = (
            nn.Identity()
            if encoder.out_features == 1 and not always_head
            else per_agent(
                lambda: orthogonal(nn.Linear(encoder.out_features, outputs), gain=1.0),
                None if share_parameters else agents,
                vector_space(encoder.out_features),
            )
        )
        self.in_keys = [encoder.preprocessor.key, *(["active"] if encoder.reads_active else [])]
        self.out_keys = ["state_value"]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not self._central:
            values = self.head(features_of(self.encoder, tensordict))
        elif self._separate:
            state = tensordict.get("state")
            for_each_agent = state.unsqueeze(-2).expand(*state.shape[:-1], self._agents, -1)
            values = self.head(self.encoder(for_each_agent))
        else:
            values = self.head(self.encoder(tensordict.get("state")))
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
        features: torch.Tensor = actor.encoder(args[0].get("observation"))
        return (args[0].copy().set(SHARED_FEATURES, features),)

    loss.register_forward_pre_hook(add_features)
