"""The forms that Inductor gets for speed give torch's own results."""

import pytest
import torch
from torch import nn

from truestep.components.compile.capture import capture
from truestep.components.compile.inductor import in_cpu_forms


def captured(function, *arguments):
    graph = in_cpu_forms(capture(function, arguments).graph, [x.detach() for x in arguments])
    return graph(*arguments)[:-1], graph.code


def test_tanh_is_right_to_rounding_for_every_kind_of_number():
    odd = torch.tensor([0.0, 1e-30, 1e30, torch.inf, -torch.inf, torch.nan])
    x = torch.cat([torch.linspace(-12, 12, 100_001), odd])
    (found,), code = captured(lambda x: [x.tanh()], x)
    assert "aten.tanh" not in code
    expected = x.double().tanh()
    torch.testing.assert_close(found.double(), expected, rtol=5e-7, atol=0, equal_nan=True)


@pytest.mark.parametrize("sizes", [(64, 2), (3, 64)])
def test_a_thin_layer_has_torch_s_output_and_gradients(sizes):
    def layer(x, weight, bias):
        output = nn.functional.linear(x, weight, bias)
        return [output, *torch.autograd.grad(output.square().mean(), (x, weight, bias))]

    shapes = (1024, sizes[0]), sizes[::-1], sizes[1:]
    arguments = [torch.randn(shape, requires_grad=True) for shape in shapes]
    found, code = captured(layer, *arguments)
    assert "aten.addmm" not in code
    torch.testing.assert_close(list(found), layer(*arguments), rtol=1e-4, atol=1e-5)
