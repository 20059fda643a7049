"""A loss's forward and backward pass as one compiled graph."""

import logging
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from truestep.components.compiling.capture import NotCapturable, capture
from truestep.components.compiling.watch import AttributeWatch
from truestep.components.errors import SetupError
from truestep.components.optim.gradients import laid_out_like
from truestep.components.optim.metrics import NOT_COMBINABLE
from truestep.components.optim.passes import evaluate, priority_key, total
from truestep.components.optim.term import Term, all_modules

_logger = logging.getLogger("truestep")

# A shape is compiled when it comes up this often, so that one-off ragged batches stay eager.
_SIGHTINGS = 3
_MOST_GRAPHS = 4
_CHECK_EVERY = 128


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
    attribute changes, the loss is compiled again, and after a few graphs it stays eager. Other
    Python state cannot be watched, so now and then the graph is compared with the loss itself.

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
        self._sightings: Counter[str] = Counter()
        self._had_graphs: set[str] = set()
        self._watch: AttributeWatch | None = None
        self._passes = 0
        self._declined = False
        self.seconds, self.graphs_made = 0.0, 0

    def backward(self, batch: TensorDictBase, scale: float) -> dict[str, Tensor] | None:
        """Add `scale` times the gradient to the parameters' own, or return None to decline."""
        if self._declined:
            return None
        if self._graphs and self._watch is not None and self._watch.has_changed():
            self._graphs.clear()
            self._had_graphs.clear()
            if self.graphs_made >= _MOST_GRAPHS:
                self._decline("its Python attributes keep changing")
                return None
        entries = dict(batch.items(True, True))
        entries.pop(priority_key(self._term), None)  # An output, left by an earlier pass.
        signature = tuple((key, value.shape, value.dtype) for key, value in entries.items())
        inputs = [value.contiguous() for value in entries.values()]
        inputs.append(self._parameters[0].new_full((), scale))
        graph = self._graphs.get(signature) or self._maybe_compile(signature, batch, inputs)
        if graph is None:
            return None

        self._passes += 1
        expected = None
        if self._passes.bit_count() == 1 or self._passes % _CHECK_EVERY == 0:
            with self.without_trace():
                expected = evaluate(self._name, self._term, batch.copy())[0]
        with torch.no_grad():
            flat, *results, same_branches = graph.run(*inputs, *graph.state)
        outputs = dict(zip(graph.output_keys, results, strict=False))
        if not same_branches:
            return None
        for key, value in (expected or {}).items():
            if not torch.allclose(value, outputs[key], rtol=1e-3, atol=1e-5, equal_nan=True):
                self._decline(f"its {key} depends on Python state that has changed since")
                return None

        sizes = [parameter.numel() for parameter in graph.reached]
        for parameter, piece in zip(graph.reached, flat.split_with_sizes(sizes), strict=True):
            gradient = laid_out_like(parameter, piece)
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
        if graph.writes_priorities:
            batch.set(priority_key(self._term), results[-1])
        return outputs

    def _maybe_compile(
        self, signature: Any, batch: TensorDictBase, inputs: list[Tensor]
    ) -> _Graph | None:
        shape = _describe(signature)
        if shape not in self._had_graphs:
            if self.graphs_made >= _MOST_GRAPHS or len(self._sightings) > 1000:
                return None
            self._sightings[shape] += 1
            if self._sightings[shape] < _SIGHTINGS:
                return None
        began = time.perf_counter()
        try:
            with warnings.catch_warnings(action="ignore"):
                graph = self._compile([key for key, _, _ in signature], batch, inputs)
        except Exception as error:  # Tracing a user's code may fail in any way.
            self._decline(str(error).strip().partition("\n")[0])
            return None
        finally:
            self.seconds += time.perf_counter() - began
        self._graphs[signature] = graph
        if shape not in self._had_graphs:
            self._had_graphs.add(shape)
            self.graphs_made += 1
        return graph

    def _compile(self, keys: list[Any], batch: TensorDictBase, inputs: list[Tensor]) -> _Graph:
        watch = self._watch = AttributeWatch(self._term.loss, self._parameters, self._hooks)
        trainable = [parameter for parameter in self._parameters if parameter.requires_grad]
        found = _Graph(lambda: (), [], [], [], False)

        def one_pass(*tensors: Tensor) -> list[Tensor]:
            *values, scale = tensors
            own = TensorDict(dict(zip(keys, values, strict=True)), batch.batch_size)
            losses, outputs = evaluate(self._name, self._term, own)
            flat = scale.new_zeros(0)
            if losses:
                gradients = torch.autograd.grad(total(losses), trainable, scale, allow_unused=True)
                pairs = [(p, g) for p, g in zip(trainable, gradients, strict=True) if g is not None]
                found.reached = [parameter for parameter, _ in pairs]
                flat = torch.cat([gradient.reshape(-1) for _, gradient in pairs])
            outputs = {key: value for key, value in outputs.items() if key not in NOT_COMBINABLE}
            key = priority_key(self._term)
            errors = None if key is None else own.get(key, None)
            found.output_keys, found.writes_priorities = list(outputs), errors is not None
            return [flat, *outputs.values(), *([] if errors is None else [errors.detach()])]

        with self.without_trace() as mutated:
            captured = capture(one_pass, [tensor.clone() for tensor in inputs])
        if mutated and captured.branches:
            raise NotCapturable("it both updates buffers and branches on a tensor")
        if watch.has_changed():
            raise NotCapturable("it changes its own attributes")
        # Where torch takes a tensor for a plain number, that number ends up inside the graph.
        with self.without_trace(), watch.scheduled_values_nudged():
            again = capture(one_pass, [tensor.clone() for tensor in inputs])
        if again.graph.code != captured.graph.code or not all(
            map(_same, again.state, captured.state)
        ):
            raise NotCapturable("it uses a scheduled value where torch needs a plain number")

        options = {"cpp_wrapper": inputs[-1].is_cpu, "fallback_random": True}
        # Through exp, tanh is several times faster on a CPU, and the same to rounding.
        options["cpp.use_decompose_tanh"] = True
        with torch.no_grad(), torch.random.fork_rng():
            run: Any = torch._inductor.compile(captured.graph, [*inputs, *captured.state], options)
        found.run, found.state = run, captured.state
        return found

    @contextmanager
    def without_trace(self) -> Iterator[list[Tensor]]:
        """Run the loss once more than training asks for. Gives the buffers that this changed."""
        modules = all_modules(self._term.loss)
        buffers = {buffer: buffer.clone() for module in modules for buffer in module.buffers(False)}
        mutated: list[Tensor] = []
        with torch.random.fork_rng():
            try:
                yield mutated
            finally:
                mutated += [b for b, before in buffers.items() if not torch.equal(b, before)]
                for buffer in mutated:
                    buffer.detach().copy_(buffers[buffer])

    def state_dict(self) -> dict[str, Any]:
        """What decides which passes are compiled, since those round differently from eager ones."""
        return {
            "sightings": dict(self._sightings),
            "had_graphs": sorted(self._had_graphs),
            "counts": [self.graphs_made, self._passes],
            "declined": self._declined,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._graphs.clear()
        self._sightings, self._had_graphs = Counter(state["sightings"]), set(state["had_graphs"])
        self.graphs_made, self._passes = state["counts"]
        self._declined = state["declined"]

    def _decline(self, reason: str) -> None:
        self._declined = True
        _logger.warning(f"The loss {self._name!r} runs without compilation: {reason}.")


def _describe(signature: Any) -> str:
    return ", ".join(sorted(f"{key} {list(shape)} {dtype}" for key, shape, dtype in signature))


def _same(first: Tensor, second: Tensor) -> bool:
    return first.data_ptr() == second.data_ptr() or torch.equal(first, second)
