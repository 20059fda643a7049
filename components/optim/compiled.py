"""A loss's forward and backward pass as one compiled graph."""

import logging
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from truestep.components.errors import SetupError
from truestep.components.optim.capture import NotCapturable, capture
from truestep.components.optim.hooks import ScheduleHook
from truestep.components.optim.metrics import NOT_COMBINABLE
from truestep.components.optim.passes import evaluate, priority_key
from truestep.components.optim.term import Term, all_modules

_logger = logging.getLogger("truestep")

# A shape is compiled when it comes up this often, so that one-off ragged batches stay eager.
_SIGHTINGS = 3
_MOST_GRAPHS = 4


def require_compiler() -> None:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except (exc.InvalidCxxCompiler, RuntimeError) as error:
        raise SetupError(
            "compile needs a C++ compiler, and none was found. Install one (on Debian or Ubuntu: "
            "apt-get install g++), name it in the CXX environment variable, or leave compile off."
        ) from error


@dataclass
class _Graph:
    run: Callable[..., Sequence[Tensor]]
    state: list[Tensor]
    reached: list[nn.Parameter]
    output_keys: list[str]
    writes_priorities: bool


class CompiledLoss:
    """Stands in for a loss's eager pass where that gives the same result, and declines elsewhere.

    Parameters, buffers and scheduled values are inputs of the graph. If a module's Python
    attribute changes, the loss is compiled again, and after a few graphs it stays eager.

    Attributes:
        seconds: Spent compiling.
        graphs_made: How often it has compiled.
    """

    def __init__(
        self, name: str, term: Term, parameters: Sequence[nn.Parameter], hooks: Sequence[Any]
    ) -> None:
        self._name, self._term, self._hooks = name, term, hooks
        self._parameters = list(parameters)
        self._graphs: dict[Any, _Graph] = {}
        self._sightings: Counter[Any] = Counter()
        self._watched: list[tuple[dict[str, Any], str, Any]] = []
        self._trainable: list[bool] = []
        self._declined = False
        self.seconds, self.graphs_made = 0.0, 0

    def backward(self, batch: TensorDictBase, scale: float) -> dict[str, Tensor] | None:
        """Add `scale` times the gradient to the parameters' own, or return None to decline."""
        if self._declined:
            return None
        if self._graphs and self._has_changed():
            self._graphs.clear()
            if self.graphs_made >= _MOST_GRAPHS:
                return self._decline("its Python attributes keep changing")
        entries = dict(batch.items(True, True))
        signature = tuple((key, value.shape, value.dtype) for key, value in entries.items())
        inputs = [value.contiguous() for value in entries.values()]
        inputs.append(self._parameters[0].new_full((), scale))
        graph = self._graphs.get(signature) or self._maybe_compile(signature, batch, inputs)
        if graph is None:
            return None
        with torch.no_grad():
            flat, *outputs, same_branches = graph.run(*inputs, *graph.state)
        if not same_branches:
            return None
        sizes = [parameter.numel() for parameter in graph.reached]
        for parameter, piece in zip(graph.reached, flat.split_with_sizes(sizes), strict=True):
            gradient = piece.view_as(parameter)
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
        if graph.writes_priorities:
            batch.set(priority_key(self._term), outputs.pop())
        return dict(zip(graph.output_keys, outputs, strict=True))

    def _maybe_compile(
        self, signature: Any, batch: TensorDictBase, inputs: list[Tensor]
    ) -> _Graph | None:
        if self.graphs_made >= _MOST_GRAPHS or len(self._sightings) > 1000:
            return None
        self._sightings[signature] += 1
        if self._sightings[signature] < _SIGHTINGS:
            return None
        began = time.perf_counter()
        try:
            self._graphs[signature] = self._compile([key for key, _, _ in signature], batch, inputs)
        except Exception as error:  # Tracing a user's code may fail in any way.
            self._decline(str(error).strip().splitlines()[0])
            return None
        finally:
            self.seconds += time.perf_counter() - began
        self.graphs_made += 1
        return self._graphs[signature]

    def _compile(self, keys: list[Any], batch: TensorDictBase, inputs: list[Tensor]) -> _Graph:
        self._watch()
        trainable = [parameter for parameter in self._parameters if parameter.requires_grad]
        found = _Graph(lambda: (), [], [], [], False)

        def one_pass(*tensors: Tensor) -> list[Tensor]:
            *values, scale = tensors
            own = TensorDict(dict(zip(keys, values, strict=True)), batch.batch_size)
            loss, outputs = evaluate(self._name, self._term, own)
            flat = scale.new_zeros(0)
            if loss is not None:
                gradients = torch.autograd.grad(loss, trainable, scale, allow_unused=True)
                pairs = [(p, g) for p, g in zip(trainable, gradients, strict=True) if g is not None]
                found.reached = [parameter for parameter, _ in pairs]
                flat = torch.cat([gradient.reshape(-1) for _, gradient in pairs])
            outputs = {key: value for key, value in outputs.items() if key not in NOT_COMBINABLE}
            key = priority_key(self._term)
            errors = None if key is None else own.get(key, None)
            found.output_keys, found.writes_priorities = list(outputs), errors is not None
            return [flat, *outputs.values(), *([] if errors is None else [errors.detach()])]

        buffers = {b: b.clone() for m in all_modules(self._term.loss) for b in m.buffers(False)}
        # Capturing runs the loss once more than training asks for, which must leave no trace.
        with torch.random.fork_rng(), warnings.catch_warnings(action="ignore"):
            try:
                captured = capture(one_pass, [tensor.clone() for tensor in inputs])
            finally:
                for buffer, before in buffers.items():
                    if not torch.equal(buffer, before):
                        buffer.detach().copy_(before)
            if self._has_changed():
                raise NotCapturable("it changes its own attributes")
            with torch.no_grad():
                options = {"cpp_wrapper": inputs[-1].is_cpu, "fallback_random": True}
                # Through exp, tanh is several times faster on a CPU, and the same to rounding.
                options["cpp.use_decompose_tanh"] = True
                found.run = torch._inductor.compile(  # type: ignore[assignment]
                    captured.graph, [*inputs, *captured.state], options
                )
        found.state = captured.state
        return found

    def _watch(self) -> None:
        """Make scheduled numbers into tensors, and note the attributes that could go stale."""
        modules = list(all_modules(self._term.loss))
        self._watched = []
        for hook in (hook for hook in self._hooks if isinstance(hook, ScheduleHook)):
            target = hook.target
            if any(target is module for module in modules):
                value = getattr(target, hook.attribute)
                if not isinstance(value, Tensor):
                    setattr(target, hook.attribute, self._parameters[0].new_tensor(value))
            elif not isinstance(target, torch.optim.Optimizer | nn.Module | Term):
                members = target if isinstance(target, dict) else vars(target)
                if "params" not in members and hook.attribute in members:
                    self._watched.append((members, hook.attribute, members[hook.attribute]))
        for module in modules:
            for members in (vars(module), module._buffers, module._parameters):
                self._watched += [
                    (members, key, value)
                    for key, value in members.items()
                    if isinstance(value, bool | int | float | str | Tensor)
                ]
        self._trainable = [parameter.requires_grad for parameter in self._parameters]

    def _has_changed(self) -> bool:
        for members, key, value in self._watched:
            now = members.get(key)
            if now is not value and (isinstance(value, Tensor) or now != value):
                return True
        return self._trainable != [parameter.requires_grad for parameter in self._parameters]

    def _decline(self, reason: str) -> None:
        self._declined = True
        _logger.warning(f"The loss {self._name!r} runs without compilation: {reason}.")
