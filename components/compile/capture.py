"""Recording a function as a graph of tensor operations, in forms that are fast on a CPU."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.overrides import TorchFunctionMode

_MANY_ELEMENTS = 2**15
_FEW_COLUMNS = 4

# tanh(x) / x as a ratio of polynomials in x^2, highest power first. This fit is within 3e-8 of it
# up to x = 9, where a float32 rounds tanh to 1.
_NUMERATOR = (1.34196389e-08, 2.06611318e-05, 0.00349898817, 0.133839736, 1.0)
_DENOMINATOR = (7.80465486e-07, 0.000329102542, 0.0258901763, 0.467172951, 1.0)


def _tanh(x: Tensor) -> Any:
    """Inductor's own calls a library for every eight numbers."""
    if not _is_plain(x) or x.numel() < _MANY_ELEMENTS:
        return NotImplemented
    square = (x * x).clamp_max(81)
    return (x * _polynomial(_NUMERATOR, square) / _polynomial(_DENOMINATOR, square)).clamp(-1, 1)


def _polynomial(coefficients: tuple[float, ...], x: Tensor) -> Tensor:
    value = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        value = value * x + coefficient
    return value


def _mm(left: Tensor, right: Tensor) -> Any:
    """BLAS is slow on a thin product, such as a head's, and a loop fuses with its neighbours."""
    is_long = len(left) * max(right.shape) >= _MANY_ELEMENTS
    if not _is_plain(left) or not is_long or min(right.shape) > _FEW_COLUMNS:
        return NotImplemented
    return (left[:, None, :] * right.T).sum(-1)


def _addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
    product = NotImplemented if factors else _mm(left, right)
    return product if product is NotImplemented else product + bias


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32


CPU_FORMS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.tanh.default: _tanh,
    torch.ops.aten.mm.default: _mm,
    torch.ops.aten.addmm.default: _addmm,
}


_LEAVE_THE_GRAPH = (Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__float__)


class NotCapturable(Exception):
    """A graph would not do what the Python code does. The message says why."""


@dataclass
class Capture:
    """
    Attributes:
        graph: Takes the captured function's arguments, then `state`. It returns the function's
            results, then whether every branch that the function took would be taken again.
        state: The other tensors that the function read, such as buffers. They are inputs, so
            that changing one in place changes the result.
        branches: Which way the function went each time that it branched on a tensor.
    """

    graph: fx.GraphModule
    state: list[Tensor]
    branches: list[bool]


class _BranchRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.conditions: list[Tensor] = []
        self.taken: list[bool] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _LEAVE_THE_GRAPH:
            raise NotCapturable(f"it turns a tensor into Python data with {func.__name__}")
        if func is not Tensor.__bool__:
            return func(*args, **(kwargs or {}))
        with disable_proxy_modes_tracing():
            taken = bool(args[0])
        self.conditions.append((args[0] != 0 if taken else args[0] == 0).reshape(()))
        self.taken.append(taken)
        return taken


def capture(function: Callable[..., list[Tensor]], arguments: Sequence[Tensor]) -> Capture:
    """Run `function` once and record it."""
    recorder = _BranchRecorder()

    def with_branches(*inputs: Tensor) -> list[Tensor]:
        with recorder:
            results = function(*inputs)
        always = torch.ones((), dtype=torch.bool, device=results[0].device)
        return [*results, torch.stack([always, *recorder.conditions]).all()]

    before = _host_random_state()
    graph = make_fx(with_branches, CPU_FORMS)(*arguments)
    if _host_random_state() != before:
        raise NotCapturable("it draws random numbers outside torch")

    state = []
    last_input = [node for node in graph.graph.nodes if node.op == "placeholder"][-1]
    for node in [node for node in graph.graph.nodes if node.op == "get_attr"]:
        value = getattr(graph, node.target)
        if not isinstance(value, Tensor):
            raise NotCapturable(f"it uses a {type(value).__name__}")
        state.append(value.detach())
        with graph.graph.inserting_after(last_input):
            last_input = graph.graph.placeholder(f"state_{len(state)}")
        node.replace_all_uses_with(last_input)
        graph.graph.erase_node(node)
    for node in graph.graph.nodes:
        node.meta.clear()  # Its example values would clash with the compiler's own.
    graph.graph.set_codegen(fx.graph.CodeGen())
    graph.recompile()
    return Capture(graph, state, recorder.taken)


def _host_random_state() -> tuple[Any, ...]:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), bytes(np.asarray(keys)), position
