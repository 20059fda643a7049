"""Encoders: from a raw observation to a feature vector."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from gymnasium import Space, spaces
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from truestep.components.envs.spaces import Tree
from truestep.components.errors import SetupError
from truestep.components.networks.agent_inputs import Positions, requests_of
from truestep.components.networks.network_call import NetworkCall
from truestep.components.networks.network_call import output_size as output_size
from truestep.components.networks.preprocessor import KeepStructure, Preprocessor

Network = nn.Module | Callable[[Any], nn.Module] | KeepStructure
"""A module, or a function that makes one from the space of its preprocessed input."""

_ACTIVATIONS: dict[str, type[nn.Module]] = {"tanh": nn.Tanh, "relu": nn.ReLU}


class Encoder(nn.Module):
    """A preprocessor and the network that follows it.

    The network always gets one batch dimension, followed in a group by that of the agents. If its
    `forward` has a parameter `active`, that is given `[batch, agents]` flags, and one called
    `positions` is given `[batch, agents, dimensions]`.

    Args:
        preprocessor: Reads the raw observation.
        network: Maps the preprocessed observation to `[..., out_features]`.
        agents: For a group, how many agents there are.
        share_parameters: Whether the agents of a group use one network or one each.
        positions: Where an agent's position is in its observation: an entry's name, or indices.

    Attributes:
        reads_active: Whether the features depend on which agents are active.
    """

    def __init__(
        self,
        preprocessor: Preprocessor,
        network: Network,
        *,
        agents: int | None = None,
        share_parameters: bool = True,
        positions: str | Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.preprocessor, space = preprocessor, preprocessor.space
        self.network = per_agent(
            lambda: make_network(network, space, fresh=not share_parameters),
            None if share_parameters else agents,
            space,
        )
        if isinstance(self.network, PerAgent) and requests_of(self.network[0]):
            raise SetupError("a network over agents needs share_parameters: true")
        self.positions = (
            None if positions is None else Positions(preprocessor.input_space, positions)
        )
        position_size = None if self.positions is None else self.positions.size
        self._call = NetworkCall(self.network, space, agents, position_size)
        self.out_features = self._call.out_features
        self.reads_active = "active" in self._call.requests

    def forward(self, observation: Tree, active: Tensor | None = None) -> Tensor:
        """`active` is the batch's entry of that name, `[..., agents, 1]`, if it has one."""
        return self._call(
            self.network,
            self.preprocessor(observation),
            None if active is None or not self._call.needs_active else active[..., 0],
            None if self.positions is None else self.positions(observation),
        )


def make_network(network: Network, space: Space[Any], fresh: bool = False) -> nn.Module:
    if isinstance(network, KeepStructure):
        raise SetupError(
            "KeepStructure is for a network that reads one agent's observation and nothing else, "
            "so not for a Q network or a centralised critic"
        )
    made = network if isinstance(network, nn.Module) else network(space)
    if not isinstance(made, nn.Module):
        raise SetupError(f"{network} must return a torch.nn.Module, but returned {made!r}")
    # With one key each, a TensorDict module can be called as a plain network.
    if isinstance(made, TensorDictModuleBase) and max(len(made.in_keys), len(made.out_keys)) > 1:
        raise SetupError(
            f"an encoder or a critic maps one tensor to one, but this {type(made).__name__} reads "
            f"{made.in_keys} and writes {made.out_keys}. Pass the plain network inside it. A Q "
            "network gets the observation and the action as one vector."
        )
    return copy.deepcopy(made) if fresh and made is network else made


class PerAgent(nn.ModuleList):
    """One module for each agent of `[..., agents, *shape]` inputs.

    Args:
        modules: Each gives `[..., features]`.
        space: Of one agent's input. Without it, the agents must be the second dimension.
    """

    def __init__(
        self, modules: Iterable[nn.Module] | None = None, space: Space[Any] | None = None
    ) -> None:
        super().__init__(modules)
        self._space = space

    def forward(self, inputs: Tree) -> Tensor:
        outputs = [module(_of(agent, inputs, self._space)) for agent, module in enumerate(self)]
        return torch.stack(outputs, 1 if self._space is None else -2)


def _of(agent: int, inputs: Tree, space: Any) -> Tree:
    if isinstance(inputs, Tensor):
        return inputs.select(1 if space is None else -1 - len(space.shape), agent)
    if isinstance(inputs, tuple):
        return tuple(_of(agent, value, space and space[i]) for i, value in enumerate(inputs))
    return {key: _of(agent, value, space and space[key]) for key, value in inputs.items()}


def per_agent(
    make: Callable[[], nn.Module], agents: int | None, space: Space[Any] | None = None
) -> nn.Module:
    return make() if agents is None else PerAgent((make() for _ in range(agents)), space)


def parameters_of_others(losses: Iterable[nn.Module], agent: int) -> list[Tensor]:
    """Where each agent has networks of its own, the weights of all agents but this one."""
    owners = [x for loss in losses for x in loss.modules() if isinstance(x, PerAgent)]
    others = [own for one in owners for index, own in enumerate(one) if index != agent]
    return [parameter for module in others for parameter in module.parameters()]


def vector_space(size: int) -> spaces.Box:
    return spaces.Box(-math.inf, math.inf, (size,))


def default_network(hidden_sizes: Sequence[int], activation: str = "tanh") -> Network:
    """Convolutions over each image, if there are any, and then fully connected layers."""

    def make(space: Space[Any]) -> nn.Module:
        if space.shape is not None and len(space.shape) == 1:
            return mlp(space.shape[0], hidden_sizes, activation)
        features = _Features(space)
        return nn.Sequential(features, *mlp(features.size, hidden_sizes, activation))

    return make


def mlp(in_features: int, hidden_sizes: Sequence[int], activation: str = "tanh") -> nn.Sequential:
    layers: list[nn.Module] = []
    for size in hidden_sizes:
        layers += [orthogonal(nn.Linear(in_features, size)), _ACTIVATIONS[activation]()]
        in_features = size
    return nn.Sequential(*layers)


def orthogonal(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


class _Features(nn.Module):
    """Each image through its own convolutions, joined with the vector entry."""

    def __init__(self, space: Space[Any]) -> None:
        super().__init__()
        parts = dict(space.items()) if isinstance(space, spaces.Dict) else {"image": space}
        self._names = [name for name in parts if name != "vector"]
        self.convolutions = nn.ModuleList(_convolutions(*parts[n].shape or ()) for n in self._names)
        self.size = output_size(self, space, (2,))

    def forward(self, inputs: Tree) -> Tensor:
        inputs = {"image": inputs} if isinstance(inputs, Tensor) else inputs
        features = [inputs["vector"]] if "vector" in inputs else []
        for name, convolutions in zip(self._names, self.convolutions, strict=True):
            image = inputs[name]
            flat = convolutions(image.reshape(-1, *image.shape[-3:]))
            features.append(flat.reshape(*image.shape[:-3], flat.shape[-1]))
        return torch.cat(features, -1)


def _convolutions(channels: int, height: int, width: int) -> nn.Sequential:
    # The layers of DQN (Mnih et al., 2015) need 36 pixels; smaller images get finer ones.
    large = min(height, width) >= 36
    layers: list[nn.Module] = []
    for filters, kernel, stride in (
        ((32, 8, 4), (64, 4, 2), (64, 3, 1)) if large else ((16, 3, 1), (32, 3, 2))
    ):
        convolution = nn.Conv2d(channels, filters, kernel, stride, padding=0 if large else 1)
        layers += [orthogonal(convolution), nn.ReLU()]
        channels = filters
    return nn.Sequential(*layers, nn.Flatten())
