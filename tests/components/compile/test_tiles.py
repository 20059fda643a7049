"""The tile kernel against torch."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from truestep.components.compile.capture import capture
from truestep.components.compile.tiles.instructions import Unsupported
from truestep.components.compile.tiles.program import TileProgram


def program_for(function, *arguments):
    captured = capture(function, [x.clone() for x in arguments])
    program = TileProgram(captured.graph, [*arguments, *captured.state], range(1))
    return lambda *given: program(*given, *captured.state)[:-1]


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "erf", "sigmoid"])
def test_a_function_is_right_to_rounding_for_every_kind_of_number(name):
    odd = torch.tensor([0.0, 1.0, -1.0, 1e-40, 1e38, torch.inf, -torch.inf, torch.nan])
    sizes = torch.logspace(-30, 30, 4001)
    x = torch.cat([torch.linspace(-110, 110, 20_001), sizes, -sizes, odd])
    function = getattr(torch, name)
    (found,) = program_for(lambda x: [function(x)], x)(x)
    expected = function(x.double()).float()
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-37, equal_nan=True)


# Each takes `[rows, 3, 20]` features.
HEADS = {
    "softmax": lambda x: x.log_softmax(-1).gather(-1, x.argmax(-1, keepdim=True)),
    "layer norm": lambda x: functional.layer_norm(x, [20]) * x,
    "across rows": lambda x: (x - x.mean(0)) / (x.amax(0) + 3),
    "joined rows": lambda x: torch.cat([x, x.exp()]).tanh().chunk(2)[1],
    "scrambled": lambda x: x.transpose(0, 2).reshape(x.shape).cumsum(1) * x,
    "attention": lambda x: (x @ x.mT).softmax(-1) @ x,
    "slices": lambda x: functional.elu(x[:, 1:, 3:9]).sum(1) * x[:, 0, :6].relu(),
    "masked": lambda x: (x * (x > 0)).sum() / (x > 0).sum() * functional.softplus(x),
    "spread": lambda x: x / x.std(-1, keepdim=True) + x.var(1, correction=0, keepdim=True),
    "huber": lambda x: functional.smooth_l1_loss(x[:, 0], 3 * x[:, 1], reduction="none"),
}


@pytest.mark.parametrize("rows", [1, 20, 131])
@pytest.mark.parametrize("head", HEADS)
def test_outputs_and_gradients_are_torch_s(head, rows):
    network = nn.Sequential(nn.Linear(7, 70), nn.Tanh(), nn.Linear(70, 20))

    def passes(x):
        outputs = HEADS[head](network(x))
        gradients = torch.autograd.grad(outputs.square().mean(), list(network.parameters()))
        return [outputs.detach(), *gradients]

    run = program_for(passes, torch.randn(rows, 3, 7))
    for _ in range(2):
        x = torch.randn(rows, 3, 7)
        nn.init.normal_(network[2].weight, std=0.3)
        torch.testing.assert_close(run(x), passes(x), rtol=1e-4, atol=2e-5)


def test_arguments_change_only_after_all_have_been_read():
    def swap(x, first, second):
        kept = first * x.sum()
        first.copy_(second)
        second.copy_(kept)
        return [first.sum()]

    arguments = [torch.ones(2), torch.full((100,), 3.0), torch.full((100,), 5.0)]
    (total,) = program_for(swap, *arguments)(*arguments)
    assert (total, *arguments[1].unique(), *arguments[2].unique()) == (500, 5, 6)


def test_it_draws_what_torch_would():
    x = torch.ones(70, 2)
    run = program_for(lambda x: [x + torch.randn_like(x) * torch.rand(2)], x)
    torch.manual_seed(1)
    (found,) = run(x)
    torch.manual_seed(1)
    torch.testing.assert_close(found, x + torch.randn_like(x) * torch.rand(2))


def writes_through_a_view(x):
    y = x * 2
    y[:, 0] = 1
    return [y + 1]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: [x.double().exp().sum()], "float64"),
        (lambda x: [x.sort(0).values], "calls aten.sort"),
        (writes_through_a_view, "another view"),
        (lambda x: [x.copy_(x.T.clone())], "other elements of itself"),
    ],
)
def test_what_it_cannot_do_exactly_is_refused(function, reason):
    with pytest.raises(Unsupported, match=reason):
        program_for(function, torch.randn(70, 70))
