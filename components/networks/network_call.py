"""Calling a network that may be a user's, and finding out what it gives."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torchrl.modules import GRUModule, LSTMModule

from truestep.components.envs.spaces import Tree, leaves, lookup, nest, unnest
from truestep.components.errors import SetupError
from truestep.components.networks.agent_inputs import requests_of
from truestep.components.networks.structured import input_dtype
from truestep.components.notices import notice

_RECURRENT = (nn.RNNBase, nn.RNNCellBase, GRUModule, LSTMModule)


class NetworkCall:
    """Calls a network with one batch dimension, and with what it asks to know about the agents.

    Args:
        network: It is tried once, to find `out_features`, and not kept.
        space: Of one agent's input.
        agents: How many there are in that trial. None if inputs have no such dimension.
        position_size: How many numbers a position has, if positions are known.
    """

    def __init__(
        self, network: nn.Module, space: Space[Any], agents: int | None, position_size: int | None
    ) -> None:
        _check_layers_that_need_state(network)
        self.requests = requests_of(network)
        if agents is not None and "active" not in self.requests:
            _warn_of_layers_that_need_active(network)
        if agents is None and any(self.requests.values()):
            raise SetupError(
                f"the network asks for {' and '.join(self.requests)}, but its input has no agents. "
                "A centralised critic gets them with critic_network: attention."
            )
        if self.requests.get("positions") and position_size is None:
            raise SetupError(
                "the network asks for positions: say where they are in agent_positions"
            )
        batch = (2,) if agents is None else (2, agents)
        first = leaves(space)[0]
        self._path, self._entry_dims, self._batch_dims = first.path, len(first.shape), len(batch)

        def trial(inputs: Tree) -> Tensor:
            positions = (
                like_weights(network).new_zeros(*batch, position_size) if position_size else None
            )
            try:
                output = self(network, inputs, None, positions)
            except TypeError as error:
                raise SetupError(
                    "the network is called with its input, and in a team with `active` and "
                    f"`positions` if its forward has these names. It failed with: {error}"
                ) from error
            _warn_of_recurrence_along_the_batch(network, output)
            return output

        self.out_features = output_size(network, space, batch, trial)

    def __call__(
        self, network: nn.Module, inputs: Tree, active: Tensor | None, positions: Tensor | None
    ) -> Tensor:
        entry = lookup(inputs, self._path)
        batch = entry.shape[: entry.dim() - self._entry_dims]
        known = {}
        if active is None and self.requests.get("active"):
            active = entry.new_ones(batch, dtype=torch.bool)
        if active is not None and "active" in self.requests:
            known["active"] = active
        if positions is not None and "positions" in self.requests:
            known["positions"] = positions
        surplus = len(batch) - self._batch_dims
        if surplus > 0:
            inputs, known = pytree.tree_map(lambda x: x.flatten(0, surplus), (inputs, known))
        features: Tensor = network(inputs, **known)
        return features.unflatten(0, batch[: surplus + 1]) if surplus > 0 else features


def _check_layers_that_need_state(network: nn.Module) -> None:
    """Nothing hands these a state. A cell runs without one, and the others give no features."""
    layers = list(network) if isinstance(network, nn.Sequential) else [network]
    for layer in layers:
        problem = (
            f"network's {type(layer).__name__} gets no state from step to step. Pass it as "
            "memory=, which ppo, a2c, mappo and ippo take."
        )
        if isinstance(layer, nn.RNNCellBase):
            notice(f"The {problem}")
        elif isinstance(layer, _RECURRENT) and layer is layers[-1]:
            raise SetupError(f"the {problem}")


def _warn_of_recurrence_along_the_batch(network: nn.Module, output: object) -> None:
    """`output` is for two equal rows. Along stacked frames or a text, such a layer is in order."""
    names = [type(layer).__name__ for layer in network.modules() if isinstance(layer, _RECURRENT)]
    if names and isinstance(output, Tensor) and not torch.allclose(output[:1], output, atol=1e-5):
        notice(
            f"The network's {names[0]} seems to run along the batch, whose rows are unrelated "
            "frames. To remember earlier steps, pass it as memory= to ppo, a2c, mappo or ippo."
        )


def _warn_of_layers_that_need_active(network: nn.Module) -> None:
    names = [type(layer).__name__ for layer in network.modules() if "active" in requests_of(layer)]
    if names:
        notice(
            f"The network's {names[0]} is not told who is active, so it would hear inactive "
            "agents. Give the network's own forward a parameter `active`, and pass that on."
        )


def output_size(
    network: nn.Module,
    space: Space[Any],
    batch: tuple[int, ...],
    call: Callable[[Tree], Tensor] | None = None,
) -> int:
    """How many features the network gives for an input from `space`, or `call` does with it."""
    like = like_weights(network)
    parts = leaves(space)
    zeros = [
        like.new_zeros(*batch, *leaf.shape, dtype=input_dtype(leaf, like.dtype)) for leaf in parts
    ]
    try:
        with on_trial(network):
            output = (call or network)(unnest(space, nest(parts, zeros)))
    except RuntimeError as error:
        raise SetupError(f"the network cannot read inputs from {space}: {error}") from error
    if not isinstance(output, Tensor) or output.shape[:-1] != batch:
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise SetupError(f"the network must give {(*batch, 'features')} here, but gave {found}")
    return output.shape[-1]


@contextmanager
def on_trial(network: nn.Module) -> Iterator[None]:
    """Calls inside the block record no graph, and leave statistics such as BatchNorm's alone."""
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def like_weights(network: nn.Module) -> Tensor:
    """An empty tensor of its weights' dtype and device. A lazy weight can make no tensor."""
    weight = next(network.parameters(), torch.zeros(0))
    return torch.zeros(0, dtype=weight.dtype, device=weight.device)
