"""Recording a function as a graph of tensor operations."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.overrides import TorchFunctionMode

_LEAVE_THE_GRAPH = (Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__float__)
FROM_PYTHON_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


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
        changed: Those of `state` that it writes into.
        changes_arguments: Whether it writes into one.
    """

    graph: fx.GraphModule
    state: list[Tensor]
    branches: list[bool]
    changed: list[Tensor]
    changes_arguments: bool

    @property
    def draws(self) -> bool:
        targets = [node.target for node in self.graph.graph.nodes]
        return any(torch.Tag.nondeterministic_seeded in getattr(x, "tags", ()) for x in targets)


class _BranchRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.conditions: list[Tensor] = []
        self.taken: list[bool] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _LEAVE_THE_GRAPH:
            raise NotCapturable(f"it turns a tensor into Python data with {func.__name__}")
        if any(type(x) in (list, tuple) and holds_tensor(x) for x in _data(func, args, kwargs)):
            raise NotCapturable("it makes a tensor from a list of tensors without torch.stack")
        if func is not Tensor.__bool__:
            return func(*args, **(kwargs or {}))
        with disable_proxy_modes_tracing():
            taken = bool(args[0])
        self.conditions.append((args[0] != 0 if taken else args[0] == 0).reshape(()))
        self.taken.append(taken)
        return taken


def _data(func: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments out of which torch reads plain numbers, unseen."""
    if func in (Tensor.__getitem__, Tensor.__setitem__) and isinstance(args[1], tuple):
        return list(args[1])
    return [*args, *(kwargs or {}).values()] if func in FROM_PYTHON_DATA else []


def holds_tensor(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return any(holds_tensor(item) for item in data)
    return isinstance(data, Tensor)


def capture(function: Callable[..., list[Tensor]], arguments: Sequence[Tensor]) -> Capture:
    """Run `function` once and record it."""
    recorder = _BranchRecorder()

    def with_branches(*inputs: Tensor) -> list[Tensor]:
        with recorder:
            results = function(*inputs)
        always = torch.ones((), dtype=torch.bool, device=results[0].device)
        return [*results, torch.stack([always, *recorder.conditions]).all()]

    graph = make_fx(with_branches)(*arguments)
    state, added = [], []
    inputs = [node for node in graph.graph.nodes if node.op == "placeholder"]
    last_input = inputs[-1]
    for node in [node for node in graph.graph.nodes if node.op == "get_attr"]:
        value = getattr(graph, node.target)
        if not isinstance(value, Tensor):
            raise NotCapturable(f"it uses a {type(value).__name__}")
        state.append(value.detach())
        with graph.graph.inserting_after(last_input):
            last_input = graph.graph.placeholder(f"state_{len(state)}")
        added.append(last_input)
        node.replace_all_uses_with(last_input)
        graph.graph.erase_node(node)
    changed = [tensor for tensor, node in zip(state, added, strict=True) if _is_changed(node)]
    return Capture(bare(graph), state, recorder.taken, changed, any(map(_is_changed, inputs)))


def bare(graph: fx.GraphModule) -> fx.GraphModule:
    """The graph with plain arguments, and no example values to clash with a compiler's own."""
    for node in graph.graph.nodes:
        node.meta.clear()
    graph.graph.set_codegen(fx.graph.CodeGen())
    graph.recompile()
    return graph


def _is_changed(node: fx.Node) -> bool:
    """Whether the graph writes into it, or into a view of it."""
    for user in node.users:
        if user.kwargs.get("out") is node:
            return True
        if user.args[:1] != (node,):
            continue
        if getattr(getattr(user.target, "_schema", None), "is_mutable", False):
            return True
        is_view = getattr(user.target, "is_view", user.target is operator.getitem)
        if is_view and _is_changed(user):
            return True
    return False
