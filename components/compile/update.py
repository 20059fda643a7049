"""One whole update as a graph: the losses, their gradients, clipping, and the optimizers' steps."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NestedKey
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from truestep.components.compile import backend, native
from truestep.components.compile.capture import NotCapturable, capture
from truestep.components.compile.traced_loss import TracedLoss
from truestep.components.optim.gradients import unflattened
from truestep.components.optim.metrics import VARIANCE_MOMENTS, explained_variance, with_totals

_MOMENTS = {
    Adam: ("exp_avg", "exp_avg_sq"),
    AdamW: ("exp_avg", "exp_avg_sq"),
    RMSprop: ("square_avg",),
    SGD: (),
}
_MANY_ELEMENTS = 1000
_VARIANTS = ("amsgrad", "centered", "momentum", "maximize", "capturable", "differentiable")
_CONSTANTS = ("betas", "alpha", "eps", "weight_decay", "decoupled_weight_decay")


def is_plain_optimizer(optimizer: Optimizer) -> bool:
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


@dataclass
class Outcome:
    """What an update left on the device.

    Attributes:
        numbers: 1 if it was applied and else 0, then each optimizer's gradient norm, then the
            losses' outputs.
        gradients: Clipped, in one flat tensor.
        errors: The TD errors of the losses that have them.
    """

    numbers: Tensor
    gradients: Tensor
    errors: Sequence[Tensor]
    took_same_branches: Tensor


class UpdateGraph:
    """Changes the parameters and the optimizers' state in place, and reads nothing back.

    It changes nothing if a gradient is not finite or a loss would branch another way. It then sets
    `halted`, which keeps all later calls from changing anything either, until that is cleared.
    """

    def __init__(
        self,
        losses: Sequence[TracedLoss],
        named_optimizers: Mapping[str, Optimizer],
        entries: Mapping[NestedKey, Tensor],
        patient: bool,
    ) -> None:
        if any(loss.changes_buffers for loss in losses):
            raise NotCapturable("it updates buffers")
        self.losses, self._optimizers = losses, named_optimizers
        self.names = [name for loss in losses for name in loss.terms]
        self._reached = list(dict.fromkeys(p for loss in losses for p in loss.reached))
        self._keys: list[str] = []
        self._like = self._reached[0].detach()
        self.halted = torch.ones((), dtype=torch.bool, device=self._like.device)

        # Each block of memory is one input, however many losses read it.
        self._held: dict[Any, Tensor] = {}
        self._loss_states = [[self._hold(x) for x in loss.state] for loss in losses]
        self._stepped = {
            parameter: [self._hold(x) for x in (parameter, *state_of(optimizer, group, parameter))]
            for optimizer in named_optimizers.values()
            for group in optimizer.param_groups
            for parameter in group["params"]
            if any(parameter is reached for reached in self._reached)
        }
        self._memory = self._optimizer_memory()
        examples = [self.neutral_settings(), *(tensor.clone() for tensor in entries.values())]
        self._count = len(examples)
        captured = capture(self._update, [*examples, self.halted, *self._held.values()])
        self._state = [self.halted, *self._held.values(), *captured.state]
        what = f"the update from {' and '.join(self.names)}"
        self._run = backend.compile_graph(
            captured.graph, [*examples, *self._state], what, range(1, self._count), patient
        )

    def _hold(self, tensor: Tensor) -> Tensor:
        return self._held.setdefault(native.memory_of(tensor), tensor.detach())

    def _optimizer_memory(self) -> set[int]:
        return {x for one in self._optimizers.values() for x in memory_of(one)}

    def has_lost_its_state(self) -> bool:
        return not self._memory <= self._optimizer_memory()

    def settings(self, weights: Mapping[str, float], max_grad_norm: float | None) -> Tensor:
        """The numbers that may change between updates, as an input."""
        groups = [group for one in self._optimizers.values() for group in one.param_groups]
        numbers = [max_grad_norm or math.inf, *(float(weights[name]) for name in self.names)]
        numbers += [float(group["lr"]) for group in groups]
        return torch.tensor(numbers, dtype=self._widest_type, device=self._like.device)

    def neutral_settings(self) -> Tensor:
        """Weights of 1, and no clipping."""
        return self.settings(dict.fromkeys(self.names, 1.0), None)

    @property
    def _widest_type(self) -> torch.dtype:
        return torch.float64 if self._like.device.type in ("cpu", "cuda") else torch.float32

    def __call__(self, settings: Tensor, entries: Sequence[Tensor]) -> Outcome:
        numbers, gradients, *errors, same_branches, _ = self._run(settings, *entries, *self._state)
        return Outcome(numbers, gradients, errors, same_branches)

    def repeat(self, settings: Tensor, entries: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Each update's numbers and gradients, from entries that have an item for each."""
        tensors = [settings, *entries, *self._state]
        numbers, gradients, *_ = backend.repeat(self._run, tensors, range(1, self._count))
        return numbers, gradients

    def outputs(self, numbers: Sequence[float]) -> dict[str, float]:
        """The losses' outputs by their metric keys, from an outcome's numbers."""
        return dict(zip(self._keys, numbers[1 + len(self._optimizers) :], strict=True))

    def metrics(self, numbers: Sequence[float], weights: Mapping[str, float]) -> dict[str, float]:
        norms = dict(zip(self._optimizers, numbers[1:], strict=False))
        return with_totals(self.outputs(numbers), weights, norms)

    def by_parameter(self, gradients: Tensor) -> dict[nn.Parameter, Tensor]:
        return unflattened(gradients, list(self._stepped))

    def show_gradients(self, gradients: Tensor) -> None:
        """Put them where hooks look for them."""
        for parameter, gradient in self.by_parameter(gradients).items():
            parameter.grad = gradient

    def _update(self, settings: Tensor, *tensors: Tensor) -> list[Tensor]:
        limit, *numbers = settings.unbind()
        weights = dict(zip(self.names, numbers, strict=False))
        rates = iter(numbers[len(weights) :])
        gradients, outputs, errors, is_valid = self._backward(tensors[: self._count - 1], weights)

        norms, clipped = [], []
        steps: list[tuple[Tensor, Tensor]] = []
        for optimizer in self._optimizers.values():
            groups = [(group, next(rates)) for group in optimizer.param_groups]
            own = [(p, g, rate) for g, rate in groups for p in g["params"] if p in self._stepped]
            squares = sum(
                (gradients[p].square().sum() for p, _, _ in own), self._like.new_zeros(())
            )
            norms.append(squares.sqrt().to(limit.dtype))
            factor = (limit / (norms[-1] + 1e-6)).clamp_max(1)
            for parameter, group, rate in own:
                clipped.append(gradients[parameter] * factor.to(parameter.dtype))
                present = self._stepped[parameter]
                after = next_values(optimizer, group, rate, clipped[-1], present)
                steps += zip(present, after, strict=True)

        applies = is_valid & torch.stack(norms).isfinite().all() & ~self.halted
        for tensor, value in steps:
            tensor.copy_(torch.where(applies.to(tensor.device), value, tensor))
        self.halted.copy_(~applies)
        self._keys = list(outputs)
        report = torch.stack([x.to(limit.dtype) for x in (applies, *norms, *outputs.values())])
        return [
            report,
            torch.cat([gradient.reshape(-1) for gradient in clipped]),
            *errors,
            is_valid,
        ]

    def _backward(
        self, entries: Sequence[Tensor], weights: Mapping[str, Tensor]
    ) -> tuple[dict[nn.Parameter, Tensor], dict[str, Tensor], list[Tensor], Tensor]:
        gradients: dict[nn.Parameter, Tensor] = {}
        outputs, errors, conditions = {}, [], []
        for loss, state in zip(self.losses, self._loss_states, strict=True):
            scales = [weights[name].to(self._like.dtype) for name in loss.terms]
            flat, *results, same_branches = loss.graph(*entries, *scales, *state)
            conditions.append(same_branches)
            pieces = flat.split_with_sizes([parameter.numel() for parameter in loss.reached])
            for parameter, piece in zip(loss.reached, pieces, strict=True):
                piece = piece.view(parameter.shape).to(parameter.dtype)
                gradients[parameter] = (
                    gradients[parameter] + piece if parameter in gradients else piece
                )
            for (name, key), value in zip(loss.output_keys, results, strict=False):
                value = value.to(self._widest_type)
                if key == VARIANCE_MOMENTS:
                    outputs[f"{name}/explained_variance"] = explained_variance(value)
                else:
                    outputs[f"{name}/{key}"] = value.mean()
            errors += results[len(loss.output_keys) :]
        return gradients, outputs, errors, torch.stack(conditions).all()
