"""Calling a network that may be a user's, and finding out what it gives."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torchrl.modules import GRUModule, LSTMModule

from truestep.components.envs.spaces import Tree, leaves, lookup, nest, unnest
from truestep.components.errors import SetupError
from truestep.components.networks.agent_inputs import requests_of
from truestep.components.networks.preprocessor import input_dtype
from truestep.components.optim.loss_rules import compares_rows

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
        _refuse_layers_that_need_state(network)
        self.requests = requests_of(network)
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
                return self(network, inputs, None, positions)
            except TypeError as error:
                raise SetupError(
                    "the network is called with its input, and in a team with `active` and "
                    f"`positions` if its forward has these names. It failed with: {error}"
                ) from error

        self._untold: list[str] = []
        with _noting_untold_layers(network) as untold:
            self.out_features = output_size(network, space, batch, trial)
        self._untold = [] if "active" in self.requests else untold
        self.needs_active = "active" in self.requests or bool(self._untold)

    def __call__(
        self, network: nn.Module, inputs: Tree, active: Tensor | None, positions: Tensor | None
    ) -> Tensor:
        entry = lookup(inputs, self._path)
        batch = entry.shape[: entry.dim() - self._entry_dims]
        known = {}
        if self._untold and active is not None:
            raise SetupError(
                f"the network's {self._untold[0]} is not told who is active, so it would hear "
                "inactive agents. Give the network's own forward a parameter `active`, and pass "
                "that on."
            )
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


def _refuse_layers_that_need_state(network: nn.Module) -> None:
    """Nothing hands these a state. A cell runs without one, and the others give no features."""
    layers = list(network) if isinstance(network, nn.Sequential) else [network]
    for layer in layers:
        if isinstance(layer, nn.RNNCellBase) or (
            isinstance(layer, _RECURRENT) and layer is layers[-1]
        ):
            raise SetupError(
                f"the network's {type(layer).__name__} gets no state from step to step. Pass it as "
                "memory=, which ppo, a2c, mappo and ippo take."
            )


@contextmanager
def _noting_untold_layers(network: nn.Module) -> Iterator[list[str]]:
    """Gives the inner layers that could be told who is active, but are called without it."""
    names: list[str] = []

    def note(layer: nn.Module, args: Any, kwargs: Any) -> None:
        if inspect.signature(layer.forward).bind(*args, **kwargs).arguments.get("active") is None:
            names.append(type(layer).__name__)

    with ExitStack() as hooks:
        for layer in network.modules():
            if layer is not network and "active" in requests_of(layer):
                hooks.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        yield names


def output_size(
    network: nn.Module,
    space: Space[Any],
    batch: tuple[int, ...],
    call: Callable[[Tree], Tensor] | None = None,
) -> int:
    """How many features the network gives for two rows from `space`, or `call` does with it."""
    like, parts = like_weights(network), leaves(space)

    def run(changed_row: int | None) -> Any:
        inputs = [like.new_zeros(*batch, *p.shape, dtype=input_dtype(p, like.dtype)) for p in parts]
        for values in inputs:
            if changed_row is not None and values.is_floating_point():
                row = values[changed_row]
                row.copy_(torch.linspace(0.1, 0.9, row.numel()).view(row.shape))
        try:
            with on_trial(network):
                return (call or network)(unnest(space, nest(parts, inputs)))
        except RuntimeError as error:
            raise SetupError(f"the network cannot read inputs from {space}: {error}") from error

    output = run(None)
    if not isinstance(output, Tensor) or output.shape[:-1] != batch:
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise SetupError(f"the network must give {(*batch, 'features')} here, but gave {found}")
    _require_rows_apart(network, run)
    return output.shape[-1]


def _require_rows_apart(network: nn.Module, run: Callable[[int | None], Tensor]) -> None:
    """Rows are frames of unrelated environments, so one row must not change another's features."""
    outputs = []
    for changed_row in (None, 0, 1):
        with torch.random.fork_rng():
            outputs.append(run(changed_row))
    usual, first_changed, second_changed = outputs
    pairs = [(usual[1], first_changed[1]), (usual[0], second_changed[0])]
    recurrent = [
        type(layer).__name__ for layer in network.modules() if isinstance(layer, _RECURRENT)
    ]
    if recurrent:  # Along stacked frames or a text, such a layer gives equal rows equal features.
        pairs.append((usual[0], usual[1]))
    if all(torch.allclose(a, b, atol=1e-5, equal_nan=True) for a, b in pairs):
        return
    if recurrent:
        raise SetupError(
            f"the network's {recurrent[0]} runs along the batch, whose rows are unrelated frames. "
            "To remember earlier steps, pass it as memory= to ppo, a2c, mappo or ippo."
        )
    raise SetupError(
        "the network mixes the rows of its batch, which are unrelated frames. Look for a mean, a "
        "maximum or attention over the first dimension."
    )


def differs_in_training(layer: nn.Module) -> bool:
    """Whether the layer, as it is, drops inputs at random or compares the rows of a batch."""
    drops = isinstance(layer, nn.modules.dropout._DropoutNd) and layer.training and layer.p > 0
    return drops or compares_rows(layer)


@contextmanager
def in_eval_mode(layers: Iterable[nn.Module]) -> Iterator[None]:
    modes = {layer: layer.training for layer in layers}
    for layer in modes:
        layer.training = False
    try:
        yield
    finally:
        for layer, training in modes.items():
            layer.training = training


@contextmanager
def on_trial(network: nn.Module) -> Iterator[None]:
    """Calls inside the block record no graph, and leave statistics such as BatchNorm's alone."""
    with in_eval_mode(network.modules()), torch.no_grad():
        yield


def like_weights(network: nn.Module) -> Tensor:
    """An empty tensor of its weights' dtype and device. A lazy weight can make no tensor."""
    weight = next(network.parameters(), torch.zeros(0))
    return torch.zeros(0, dtype=weight.dtype, device=weight.device)
