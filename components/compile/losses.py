"""A loss's forward and backward pass as one compiled graph."""

import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from truestep.components.compile import backend, staleness, traced_loss
from truestep.components.compile.staleness import ModuleWatch
from truestep.components.optim.audit import GradientAudit
from truestep.components.optim.backward import Backward, Outputs
from truestep.components.optim.gradients import unflattened
from truestep.components.optim.passes import Pass, evaluate, keep_priorities, priority_key
from truestep.components.optim.stepper import Stepper
from truestep.components.optim.term import Term, without_effects
from truestep.components.state.parts import save_parts

# A shape is compiled when it comes up this often, so that one-off ragged batches stay eager.
_SIGHTINGS = 3
_MOST_GRAPHS = 4


@dataclass
class _Graph:
    traced: traced_loss.TracedLoss
    run: Callable[..., Sequence[Tensor]]


class CompiledLoss:
    """Stands in for a loss's eager pass where that gives the same result, and declines elsewhere.

    Parameters, buffers and scheduled values are inputs of the graph. If a module's Python
    attribute changes, the loss is compiled again, and after a few graphs it stays eager.

    Attributes:
        seconds: Spent compiling.
        graphs_made: How often it has compiled.
    """

    def __init__(
        self,
        name: str,
        term: Term,
        parameters: Sequence[nn.Parameter],
        hooks: Sequence[Any],
        patient: bool = True,
    ) -> None:
        self._patient = patient
        self._name, self._term, self._hooks = name, term, hooks
        self._parameters = list(parameters)
        self._graphs: dict[Any, _Graph] = {}
        self._sightings: Counter[str] = Counter()
        self._had_graphs: set[str] = set()
        self._watch: ModuleWatch | None = None
        self._branches = traced_loss.BranchRecord()
        self._declined = False
        self._check = staleness.GradientCheck()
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
        entries = traced_loss.entries_of(batch, [self._term])
        signature = traced_loss.shapes_of(entries)
        inputs = [*entries.values(), self._parameters[0].new_full((), scale)]
        graph = self._graphs.get(signature) or self._maybe_compile(signature, batch, inputs)
        if graph is None:
            return None

        traced, random_state = graph.traced, torch.get_rng_state()
        # Buffers change in place, so a check must come first. A loss that has them has no branches.
        is_due = self._check.is_due_after(1)
        expected = self._eagerly(batch, scale) if is_due and not traced.branches else None
        with torch.no_grad():
            flat, *results, same_branches = graph.run(*inputs, *traced.state)
        if not same_branches:
            torch.set_rng_state(random_state)
            return None
        if is_due and traced.branches:  # Only now, since another branch may do anything.
            with torch.random.fork_rng():
                torch.set_rng_state(random_state)
                expected = self._eagerly(batch, scale)
        outputs = {key: x for (_, key), x in zip(traced.output_keys, results, strict=False)}
        gradients = unflattened(flat, traced.reached)
        if expected is not None:
            agrees = staleness.outputs_agree(expected[0], outputs)
            if not (agrees and self._check.passes(expected[1], gradients)):
                self._decline(staleness.STALE)
                return None
        for parameter, gradient in gradients.items():
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
        if traced.priority_writers:
            batch.set(priority_key(self._term), results[-1])
        return outputs

    def _eagerly(
        self, batch: TensorDictBase, scale: float
    ) -> tuple[dict[str, Tensor], staleness.Gradients]:
        with without_effects(self._term.loss):
            losses, outputs = evaluate(self._name, self._term, batch.copy())
            return outputs, staleness.eager_gradients(losses, self._parameters, scale)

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
            self._decline(error)
            return None
        finally:
            self.seconds += time.perf_counter() - began
        self._graphs[signature] = graph
        if shape not in self._had_graphs:
            self._had_graphs.add(shape)
            self.graphs_made += 1
        return graph

    def _compile(self, keys: list[Any], batch: TensorDictBase, inputs: list[Tensor]) -> _Graph:
        entries = dict(zip(keys, inputs, strict=False))
        traced = traced_loss.trace_loss(
            {self._name: self._term}, self._parameters, entries, batch.batch_size, self._hooks
        )
        self._watch = traced.watch
        self._branches.add(f"{self._name!r} for {batch.batch_size[0]} rows", traced)
        examples = [*(tensor.clone() for tensor in inputs), *traced.state]
        return _Graph(
            traced,
            backend.compile_graph(
                traced.graph, examples, f"the loss {self._name!r}", range(len(keys)), self._patient
            ),
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_graphs": {}, "_watch": None}  # A copy traces its own loss.

    def state_dict(self) -> dict[str, Any]:
        """What decides which passes are compiled, since those round differently from eager ones."""
        return {
            "sightings": dict(self._sightings),
            "had_graphs": sorted(self._had_graphs),
            "counts": [self.graphs_made, self._check.calls],
            "declined": self._declined,
            "differed": self._check.differed,
            "branches": dict(self._branches.taken),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._graphs.clear()
        self._sightings, self._had_graphs = Counter(state["sightings"]), set(state["had_graphs"])
        self.graphs_made, calls = state["counts"]
        self._declined = state["declined"]
        self._check = staleness.GradientCheck(calls, state.get("differed", False))
        self._branches = traced_loss.BranchRecord(state["branches"])

    def _decline(self, reason: Exception | str) -> None:
        self._declined = True
        backend.say_declined(f"The loss {self._name!r} runs", reason)


class CompiledBackward(Backward):
    """Runs each loss as its graph where there is one.

    Attributes:
        losses: By name. Each is made when it is first needed.
    """

    def __init__(
        self, stepper: Stepper, new_audit: Callable[[], GradientAudit] | None, patient: bool
    ) -> None:
        super().__init__(stepper.terms, new_audit)
        self._stepper, self._patient = stepper, patient
        self.losses: dict[str, CompiledLoss] = {}

    def __call__(
        self, parts: Mapping[str, Pass], scales: Mapping[str, float]
    ) -> dict[str, Outputs]:
        return {name: self.alone(name, part, scales[name]) for name, part in parts.items()}

    def alone(self, name: str, part: Pass, scale: float) -> Outputs:
        batch = part.batch()
        outputs = self._loss(name).backward(batch, scale)
        if outputs is None:
            return super().alone(name, part, scale)
        # Aside, since a resumed run audits passes that the first one had compiled.
        self.audit_aside(name, part.batch)
        keep_priorities(self.terms[name], part, batch)
        return outputs

    def _loss(self, name: str) -> CompiledLoss:
        if name not in self.losses:
            parameters, hooks = self._stepper.parameters(), self._stepper.before_update
            self.losses[name] = CompiledLoss(
                name, self.terms[name], parameters, hooks, self._patient
            )
        return self.losses[name]

    def state_dict(self) -> dict[str, Any]:
        return save_parts(self.losses)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in state.keys() & self.terms.keys():
            self._loss(name).load_state_dict(state[name])


def _describe(signature: Any) -> str:
    return ", ".join(sorted(f"{key} {list(shape)} {dtype}" for key, shape, dtype in signature))
