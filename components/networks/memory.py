"""A recurrent cell between an encoder and a head."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torchrl.modules import GRUModule, LSTMModule

from truestep.components.constants import Constants
from truestep.components.envs.spaces import Tree
from truestep.components.errors import SetupError
from truestep.components.networks.encoder import PerAgent
from truestep.components.networks.network_call import like_weights, on_trial
from truestep.components.networks.scan import can_scan, scan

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


ACTOR_MEMORY = "memory"
CRITIC_MEMORY = "critic_memory"
EPISODE_START = "episode_start"
"""`[rows, steps]` flags. A batch that has them holds sequences, and each one's first state."""


class Memory(Constants):
    """Runs a recurrent cell for one step, or along sequences in which episodes may begin.

    The state is one `[..., size]` tensor, and is zero when an episode begins.

    Args:
        cell: Called like `torch.nn.GRUCell`: from `[batch, features]` and a state to the next
            state. That is a `[batch, size]` tensor, or a tuple of them whose first is the output.
            It must take None for a state of zeros. Torch's `GRU`, `LSTM` and `RNN`, and TorchRL's
            `GRUModule` and `LSTMModule`, serve too.
        in_features: The size of the cell's input.
        agents: The size of the group, if each agent has a state.
        share_parameters: Whether those agents use one cell or one each.

    Attributes:
        out_features: The size of the output.
        size: That of the state.
    """

    def __init__(
        self,
        cell: Cell,
        in_features: int,
        *,
        agents: int | None = None,
        share_parameters: bool = True,
    ) -> None:
        super().__init__()
        self._agent_shape = () if agents is None else (agents,)
        self._one_cell = share_parameters or agents is None
        count = 1 if share_parameters or agents is None else agents
        self.cells = (nn.ModuleList if self._one_cell else PerAgent)(
            make_cell(cell, in_features, fresh=not self._one_cell) for _ in range(count)
        )
        state = try_cell(self.cells[0], in_features)
        # Decided once: a hook that comes and goes, as the audit's do, must not change rounding.
        self._can_scan = all(map(can_scan, self.cells))
        self._is_tuple = isinstance(state, tuple)
        self._sizes = [part.shape[1] for part in parts_of(state)]
        self.out_features, self.size = self._sizes[0], sum(self._sizes)
        self._like = torch.zeros(0)  # Its dtype and device follow the module's.

    def blank(self, num_envs: int) -> Tensor:
        """The state with which episodes begin."""
        return self._like.new_zeros(num_envs, *self._agent_shape, self.size)

    def step(
        self, features: Tensor, state: Tensor, active: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The output and the next state. An agent that is not `active` keeps its state."""
        if self._one_cell:
            output, following = self._through(self.cells[0], features, state)
        else:
            by_agent = map(self._through, self.cells, features.unbind(-2), state.unbind(-2))
            output, following = (torch.stack(side, -2) for side in zip(*by_agent, strict=True))
        return output, following if active is None else following.where(active, state)

    def unroll(
        self, features: Tensor, state: Tensor, starts: Tensor, active: Tensor | None = None
    ) -> Tensor:
        """The outputs for `[rows, steps, ...]` features, from each row's first state."""
        if self._can_scan:
            return self._scanned(features, state, starts, active)
        flags = [None] * features.shape[1] if active is None else active.unbind(1)
        outputs = []
        for now, begins, acts in zip(features.unbind(1), starts.unbind(1), flags, strict=True):
            output, state = self.step(now, cleared(state, begins), acts)
            outputs.append(output)
        return torch.stack(outputs, 1)

    def states_after(
        self, features: Tensor, state: Tensor, starts: Tensor, active: Tensor | None = None
    ) -> Tensor:
        """As `unroll`, but the state after each step."""
        states = []
        for step in range(features.shape[1]):
            acts = None if active is None else active[:, step]
            _, state = self.step(features[:, step], cleared(state, starts[:, step]), acts)
            states.append(state)
        return torch.stack(states, 1)

    def forward(self, features: Tensor, batch: Tree, key: str, active: Tensor | None) -> Tensor:
        """The outputs for a batch of frames or of sequences, whose state is under `key`."""
        state, starts = batch.get(key, None), batch.get(EPISODE_START, None)
        if state is None:
            raise SetupError(
                f"a network with memory needs its state under {key!r}. In a recipe, take the "
                "learner's stages from parts.make_stages."
            )
        if starts is None:
            return self.step(features, state, active)[0]
        return self.unroll(features, state, starts, active)

    def _scanned(
        self, features: Tensor, state: Tensor, starts: Tensor, active: Tensor | None
    ) -> Tensor:
        """`unroll`, several times as fast."""
        batch, count = features.shape[:-1], len(self.cells)
        starts = starts.view(*starts.shape, *[1] * (features.dim() - 2)).expand(*batch, 1)

        def by_cell(values: Tensor) -> Sequence[Tensor]:
            """For each cell, `[steps, batch, size]`."""
            return values.transpose(0, 1).reshape(batch[1], -1, count, values.shape[-1]).unbind(2)

        outputs = map(
            scan,
            self.cells,
            by_cell(features),
            state.reshape(-1, count, self.size).unbind(1),
            by_cell(starts),
            [None] * count if active is None else by_cell(active),
        )
        by_step = torch.stack(list(outputs), 2).view(batch[1], batch[0], *batch[2:], -1)
        return by_step.transpose(0, 1)

    def _through(self, cell: nn.Module, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if features.dim() > 2:  # A cell takes one batch dimension.
            output, state = self._through(cell, _merged(features), _merged(state))
            return _unmerged(output, features), _unmerged(state, features)
        if not self._is_tuple:
            state = cell(features, state)
            return state, state
        parts = cell(features, state.split_with_sizes(self._sizes, -1))
        return parts[0], torch.cat(parts, -1)


# Where torch.export meets a reshape of these two dimensions, it rules out a team of one.
def _merged(values: Tensor) -> Tensor:
    """`[batch, agents, size]` as `[batch * agents, size]`."""
    if not torch.compiler.is_exporting():
        return values.flatten(0, 1)
    batch, agents = values.shape[:2]
    rows = torch.arange(batch * agents)
    envs = rows // agents
    return values[envs, rows - envs * agents]  # ONNX has no % by a size that is left free.


def _unmerged(values: Tensor, like: Tensor) -> Tensor:
    batch, agents = like.shape[:2]
    if not torch.compiler.is_exporting():
        return values.reshape(batch, agents, *values.shape[1:])
    return values[torch.arange(batch)[:, None] * agents + torch.arange(agents)]


def cleared(state: Tensor, where: Tensor) -> Tensor:
    """`state`, with zeros in the rows that are flagged. No gradient passes through those."""
    return state.masked_fill(where.view(-1, *[1] * (state.dim() - 1)), 0.0)
