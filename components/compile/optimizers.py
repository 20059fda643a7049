"""The steps of torch's plain optimizers, written so that a graph can hold them.

They use the optimizers' own state, so compiled and eager updates can follow each other.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_MOMENTS = {
    Adam: ("exp_avg", "exp_avg_sq"),
    AdamW: ("exp_avg", "exp_avg_sq"),
    RMSprop: ("square_avg",),
    SGD: (),
}
_MANY_ELEMENTS = 1000
_VARIANTS = ("amsgrad", "centered", "momentum", "maximize", "capturable", "differentiable")
_CONSTANTS = ("betas", "alpha", "eps", "weight_decay", "decoupled_weight_decay")


def is_plain(optimizer: Optimizer) -> bool:
    """Whether `next_values` does all that its `step` would."""
    hooks = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    hooks += [_global_optimizer_pre_hooks, _global_optimizer_post_hooks]
    is_wrapped = "step" in vars(optimizer)  # As by a torch scheduler.
    if type(optimizer) not in _MOMENTS or is_wrapped or any(hooks):
        return False
    return not any(group.get(name) for group in optimizer.param_groups for name in _VARIANTS)


def constants_of(optimizer: Optimizer) -> tuple[Any, ...]:
    """The options that a graph holds as numbers. The rate is one of its inputs."""
    return tuple(group.get(name) for group in optimizer.param_groups for name in _CONSTANTS)


def state_of(optimizer: Optimizer, group: dict[str, Any], parameter: nn.Parameter) -> list[Tensor]:
    """The step count and the moments. Before the first step they are made as torch makes them."""
    names = _MOMENTS[type(optimizer)]
    if not names:
        return []
    state = optimizer.state[parameter]
    if not state:
        if group.get("fused"):
            state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
        else:
            state["step"] = torch.tensor(0.0)
        state |= {name: torch.zeros_like(parameter) for name in names}
    return [state[name] for name in ("step", *names)]


def memory_of(optimizer: Optimizer) -> list[int]:
    """Where its state is. Clearing or loading the state moves it."""
    return [
        x.data_ptr()
        for state in optimizer.state.values()
        for x in state.values()
        if isinstance(x, Tensor)
    ]


def next_values(
    optimizer: Optimizer,
    group: dict[str, Any],
    rate: Tensor,
    gradient: Tensor,
    present: list[Tensor],
) -> list[Tensor]:
    """A parameter and its `state_of` after one step, from their `present` values."""
    value, *state = present
    decay = group["weight_decay"]
    if decay and group.get("decoupled_weight_decay"):
        value = value * (1 - rate * decay).to(value.dtype)
    elif decay:
        gradient = gradient + decay * value

    if isinstance(optimizer, SGD):
        return [value - rate.to(value.dtype) * gradient]
    if isinstance(optimizer, RMSprop):
        step, square = state
        square = group["alpha"] * square + (1 - group["alpha"]) * gradient * gradient
        change = rate.to(value.dtype) * gradient / (square.sqrt() + group["eps"])
        return [value - change, step + 1, square]

    (first, second), (step, mean, square) = group["betas"], state
    mean = first * mean + (1 - first) * gradient
    square = second * square + (1 - second) * gradient * gradient
    count = (step + 1).to(rate.dtype)
    factors = torch.stack([rate / (1 - first**count), (1 - second**count).rsqrt()])
    if value.numel() > _MANY_ELEMENTS:
        # Inductor would raise to the power again for each element. It fuses nothing across this.
        factors = factors[:, None].cummax(1).values[:, 0]
    step_size, correction = factors.to(value.dtype).unbind()
    change = step_size * mean / (square.sqrt() * correction + group["eps"])
    return [value - change, step + 1, mean, square]
