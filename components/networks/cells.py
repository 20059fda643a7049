"""Recurrent cells: the usual ones, and a user's own."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torchrl.modules import GRUModule, LSTMModule

from truestep.components.errors import SetupError
from truestep.components.networks.network_call import like_weights, on_trial

Cell = nn.Module | Callable[[int], nn.Module]
"""A recurrent module, or a function that makes one from the number of its input features."""

State = Tensor | tuple[Tensor, ...]


def default_cell(kind: str, size: int) -> Cell:
    """Makes a "gru" or an "lstm" cell, initialised like the other layers."""

    def make(in_features: int) -> nn.Module:
        cell = {"gru": nn.GRUCell, "lstm": nn.LSTMCell}[kind](in_features, size)
        for weight in (*cell.weight_ih.split(size), *cell.weight_hh.split(size)):
            nn.init.orthogonal_(weight.detach())
        nn.init.zeros_(cell.bias_ih)
        nn.init.zeros_(cell.bias_hh)
        return cell

    return make


def make_cell(cell: Cell, in_features: int, fresh: bool) -> nn.Module:
    """A module that is called like `torch.nn.GRUCell`. If `fresh`, a ready one is copied."""
    if isinstance(cell, nn.Module):
        made = copy.deepcopy(cell) if fresh else cell
    else:
        made = _made_by(cell, in_features)
    if isinstance(made, GRUModule):
        made = made.gru
    elif isinstance(made, LSTMModule):
        made = made.lstm
    return _LayersAsCell(made) if isinstance(made, nn.RNNBase) else made


def _made_by(function: Callable[[int], nn.Module], in_features: int) -> nn.Module:
    advice = (
        "memory: pass a recurrent module, or a function that makes one, such as `lambda features: "
        "nn.GRUCell(features, 64)`. The names 'gru' and 'lstm' go in the Config."
    )
    try:
        made = function(in_features)
    except TypeError as error:
        raise SetupError(f"{advice} Calling {function!r} failed with: {error}") from error
    if not isinstance(made, nn.Module):
        raise SetupError(f"{advice} Calling {function!r} gave {made!r}.")
    return made


def try_cell(cell: nn.Module, in_features: int) -> State:
    """The state that the cell gives a batch of two, if it does all that a cell must."""
    features = like_weights(cell).new_ones(2, in_features)
    state = _trial(cell, features, None, f"[batch, {in_features}] features and None for the state")
    if not all(isinstance(x, Tensor) and x.shape[:-1] == (2,) for x in parts_of(state)):
        raise SetupError(
            "memory: the cell must return its next state, as a [batch, size] tensor or a tuple of "
            "them whose first is the output"
        )
    zeros = tuple(map(torch.zeros_like, parts_of(state)))
    blank = zeros if isinstance(state, tuple) else zeros[0]
    from_zeros = _trial(cell, features, blank, "all that it returns as its next state")
    if not all(map(torch.allclose, parts_of(state), parts_of(from_zeros))):
        raise SetupError(
            "memory: episodes begin with a state of zeros, but the cell takes None for another "
            "state. To begin elsewhere, let the cell keep the difference from that as its state."
        )
    return state


def _trial(cell: nn.Module, features: Tensor, state: State | None, what: str) -> State:
    try:
        with on_trial(cell):
            following: State = cell(features, state)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise SetupError(
            f"memory: the cell must take {what}, as torch.nn.GRUCell does. It failed with: {error}"
        ) from error
    return following


def parts_of(state: State) -> tuple[Tensor, ...]:
    return state if isinstance(state, tuple) else (state,)


class _LayersAsCell(nn.Module):
    """One step of a stack of recurrent layers. The state lists each layer's, from the top down."""

    def __init__(self, layers: nn.RNNBase) -> None:
        super().__init__()
        if layers.bidirectional:
            raise SetupError("memory: a bidirectional network would have to see the future")
        if layers.dropout:
            raise SetupError("memory: with dropout, training would not see the states of acting")
        self.layers = layers

    def forward(self, features: Tensor, state: tuple[Tensor, ...] | None) -> tuple[Tensor, ...]:
        count, stacked = self.layers.num_layers, None
        if state is not None:
            kinds = [torch.stack(state[n : n + count][::-1]) for n in range(0, len(state), count)]
            stacked = tuple(kinds) if len(kinds) > 1 else kinds[0]
        _, following = self.layers(features.unsqueeze(int(self.layers.batch_first)), stacked)
        return tuple(layer for kind in parts_of(following) for layer in kind.unbind(0)[::-1])
