"""A memory's training pass, against a plain loop over a plain cell."""

import pytest
import torch
from memory_toys import gradient
from torch import nn
from torchrl.modules import GRUModule, LSTMModule

from truestep.components import SetupError
from truestep.components.networks.memory import Memory

pytestmark = pytest.mark.usefixtures("float64")


class Leaky(nn.Module):
    """A user's cell, whose state has parts of two sizes."""

    def __init__(self, in_features, size):
        super().__init__()
        self.layer = nn.Linear(in_features + size + 1, size)

    def forward(self, features, state):
        if state is None:
            state = features.new_zeros(len(features), self.layer.out_features), features[:, :1] * 0
        output = self.layer(torch.cat([features, *state], 1)).tanh()
        return output, 0.5 * state[1] + output[:, :1]


def one_at_a_time(cell, features, first, starts, active):
    """One agent in one row: `[steps, features]`."""
    state, outputs = first, []
    sizes = {nn.LSTMCell: [4, 4], Leaky: [4, 1]}.get(type(cell))
    for now, begins, acts in zip(features, starts, active, strict=True):
        state = torch.zeros_like(state) if begins else state
        new = cell(now[None], state[None].split(sizes, 1) if sizes else state[None])
        new = torch.cat(new, 1)[0] if sizes else new[0]
        outputs.append(new[:4])
        state = new if acts else state
    return torch.stack(outputs)


@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell, nn.RNNCell, Leaky])
@pytest.mark.parametrize("share", [True, False])
def test_sequences_give_the_outputs_and_gradients_of_a_plain_loop(kind, share):
    memory = Memory(lambda size: kind(size, 4), 3, agents=2, share_parameters=share)
    features = torch.randn(3, 6, 2, 3, requires_grad=True)
    first = torch.randn(3, 2, memory.size, requires_grad=True)
    starts, active = torch.rand(3, 6) < 0.3, torch.rand(3, 6, 2, 1) < 0.7
    weights = torch.randn(3, 6, 2, 4)

    expected = torch.zeros(3, 6, 2, 4)
    for row in range(3):
        for agent in range(2):
            expected[row, :, agent] = one_at_a_time(
                memory.cells[0 if share else agent],
                features[row, :, agent],
                first[row, agent],
                starts[row],
                active[row, :, agent],
            )
    found = memory.unroll(features, first, starts, active)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)
    inputs = [features, first, *memory.parameters()]
    gradients = [torch.autograd.grad((x * weights).sum(), inputs) for x in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.GRU(3, 4, 2),
        lambda: nn.LSTM(3, 4, 3, batch_first=True, proj_size=2),
        lambda: GRUModule(input_size=3, hidden_size=4, in_key="x", out_key="y"),
        lambda: LSTMModule(input_size=3, hidden_size=4, num_layers=2, in_key="x", out_key="y"),
    ],
)
def test_stacked_layers_give_what_they_give_on_a_whole_sequence(make):
    module, features = make(), torch.randn(2, 5, 3)
    layers = next(inner for inner in module.modules() if isinstance(inner, nn.RNNBase))
    expected = torch.stack([layers(row)[0] for row in features])
    memory = Memory(module, 3)
    found = memory.unroll(features, memory.blank(2), torch.zeros(2, 5, dtype=torch.bool))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(gradient(memory, found.sum()), gradient(layers, expected.sum()))


def test_a_hook_on_a_cell_is_called_in_training_too():
    cell = nn.GRUCell(3, 4)
    cell.register_forward_hook(lambda cell, inputs, state: 0 * state)
    memory = Memory(cell, 3)
    starts = torch.zeros(2, 5, dtype=torch.bool)
    assert not memory.unroll(torch.randn(2, 5, 3), memory.blank(2), starts).any()


class OutputAndState(nn.GRUCell):
    """Returns what `nn.GRU` does, and takes only the second part back."""

    def forward(self, features, state):
        state = super().forward(features, state)
        return 2 * state, state


class BeginsAtOne(nn.GRUCell):
    def forward(self, features, state):
        return super().forward(features, features.new_ones(2, 4) if state is None else state)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("gru", "go in the Config"),
        (nn.GRUCell, "lambda features: nn.GRUCell.*hidden_size"),
        (OutputAndState(3, 4), "must take all that it returns as its next state"),
        (BeginsAtOne(3, 4), "begin with a state of zeros"),
        (nn.Linear(3, 4), "as torch.nn.GRUCell does"),
        (nn.GRUCell(7, 4), r"must take \[batch, 3\] features"),
        (nn.GRU(3, 4, bidirectional=True), "see the future"),
        (nn.GRU(3, 4, 2, dropout=0.1), "dropout"),
    ],
)
def test_what_is_no_cell_is_refused(cell, message):
    with pytest.raises(SetupError, match=message):
        Memory(cell, 3)
