"""Torch's GRU and LSTM cells along sequences with resets, with a backward pass written by hand.

Autograd would record some thirty small operations for each step, and multiply out the gradients of
both weights at each. Here those products are taken once for all steps, as is that of the inputs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

# From a gradient and the function's result to the gradient of its argument, in one operation.
_through_sigmoid = torch.ops.aten.sigmoid_backward.default
_through_tanh = torch.ops.aten.tanh_backward.default


class _GRU:
    """The equations of `torch.nn.GRUCell`. Input and state each contribute to r, z and n."""

    @staticmethod
    def step(from_input: Tensor, from_state: Tensor, state: Tensor) -> Sequence[Tensor]:
        """The next state, and what `step_back` needs."""
        sizes = [2 * state.shape[1], state.shape[1]]
        input_rz, input_n = from_input.split_with_sizes(sizes, 1)
        state_rz, state_n = from_state.split_with_sizes(sizes, 1)
        r, z = (input_rz + state_rz).sigmoid_().chunk(2, 1)
        n = torch.addcmul(input_n, r, state_n).tanh_()
        return n.lerp(state, z), state, r, z, n, state_n

    @staticmethod
    def step_back(gradient: Tensor, weight: Tensor, saved: Sequence[Tensor]) -> Sequence[Tensor]:
        """From the next state's gradient to those of the state and of the two contributions."""
        state, r, z, n, state_n = saved
        direct = gradient * z
        of_n = _through_tanh(gradient - direct, n)
        of_r = _through_sigmoid(of_n * state_n, r)
        of_z = _through_sigmoid(gradient * (state - n), z)
        of_input, of_state = torch.cat([of_r, of_z, of_n], 1), torch.cat([of_r, of_z, of_n * r], 1)
        return torch.addmm(direct, of_state, weight), of_input, of_state


class _LSTM:
    """The equations of `torch.nn.LSTMCell`. Its gates are i, f, g and o, and its state is h, c."""

    @staticmethod
    def step(from_input: Tensor, from_state: Tensor, state: Tensor) -> Sequence[Tensor]:
        gates, (_, c) = from_input + from_state, state.chunk(2, 1)
        i, f, _, o = gates.sigmoid().chunk(4, 1)
        g = gates.chunk(4, 1)[2].contiguous().tanh()
        next_c = torch.addcmul(i * g, f, c)
        squashed = next_c.tanh()
        return torch.cat([o * squashed, next_c], 1), c, i, f, g, o, squashed

    @staticmethod
    def step_back(gradient: Tensor, weight: Tensor, saved: Sequence[Tensor]) -> Sequence[Tensor]:
        c, i, f, g, o, squashed = saved
        of_h, of_c = gradient.chunk(2, 1)
        of_c = of_c + _through_tanh(of_h * o, squashed)
        of_i, of_f = _through_sigmoid(of_c * g, i), _through_sigmoid(of_c * c, f)
        of_g, of_o = _through_tanh(of_c * i, g), _through_sigmoid(of_h * squashed, o)
        of_gates = torch.cat([of_i, of_f, of_g, of_o], 1)
        return torch.cat([of_gates @ weight, of_c * f], 1), of_gates, of_gates


_EQUATIONS: dict[type[nn.Module], Any] = {nn.GRUCell: _GRU, nn.LSTMCell: _LSTM}


def can_scan(cell: nn.Module) -> bool:
    """Whether `scan` gives what calling the cell would. A subclass or a hook may do otherwise."""
    has_hooks = cell._forward_hooks or cell._forward_pre_hooks
    return type(cell) in _EQUATIONS and bool(cell.bias) and not has_hooks


def scan(
    cell: Any, features: Tensor, first: Tensor, starts: Tensor, active: Tensor | None
) -> Tensor:
    """The cell's `[steps, batch, size]` outputs.

    Args:
        cell: One that `can_scan`.
        features: `[steps, batch, features]`.
        first: The `[batch, size]` state before the first step. An LSTM's h and c lie side by side.
        starts: `[steps, batch, 1]` flags for the steps before which the state is cleared.
        active: The same for the steps whose next state is kept. None is all.
    """
    from_input = functional.linear(features, cell.weight_ih, cell.bias_ih)
    states: Tensor = _Scan.apply(  # type: ignore[no-untyped-call]
        _EQUATIONS[type(cell)], from_input, cell.weight_hh, cell.bias_hh, first, starts, active
    )
    return states[..., : cell.hidden_size]


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        equations: Any,
        from_input: Tensor,
        weight: Tensor,
        bias: Tensor,
        state: Tensor,
        starts: Tensor,
        active: Tensor | None,
    ) -> Tensor:
        size, transposed = weight.shape[1], weight.T.contiguous()
        kept, outputs, states, ctx.steps = (~starts).to(state.dtype), [], [], []
        for step, (now, keep) in enumerate(zip(from_input, kept, strict=True)):
            before = state * keep
            outputs.append(before[:, :size])
            after, *saved = equations.step(now, torch.addmm(bias, outputs[-1], transposed), before)
            states.append(after)
            ctx.steps.append(saved)
            state = after if active is None else after.where(active[step], before)
        ctx.equations = equations
        ctx.save_for_backward(weight, kept, active, torch.cat(outputs))
        return torch.stack(states)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        weight, kept, active, outputs = ctx.saved_tensors
        carried, steps = torch.zeros_like(gradients[0]), []
        by_step = list(enumerate(zip(gradients, kept, ctx.steps, strict=True)))
        for step, (gradient, keep, saved) in reversed(by_step):
            through_cell = carried if active is None else carried * active[step]
            of_before, *of_gates = ctx.equations.step_back(gradient + through_cell, weight, saved)
            if active is not None:
                of_before = of_before + (carried - through_cell)
            carried = of_before * keep
            steps.append(of_gates)
        of_input, of_state = map(torch.stack, zip(*reversed(steps), strict=True))
        of_weight = of_state.flatten(0, 1).T @ outputs
        return None, of_input, of_weight, of_state.sum((0, 1)), carried, None, None
