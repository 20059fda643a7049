"""A function of tensors, without gradients, as one compiled call."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from truestep.components.compile import backend, staleness
from truestep.components.compile.capture import NotCapturable, capture
from truestep.components.compile.purity import require_pure
from truestep.components.envs import trees
from truestep.components.optim.term import without_effects

_MOST_CHANGES = 3


class CompiledFunction:
    """Stands in for a function of nested tensors where that gives the same result, and calls it
    elsewhere. All calls have inputs of the same shapes.

    Args:
        owner: Holds all that the function reads. Its tensors are inputs of the graph.
        subject: Begins the line that says why it is not compiled, as in "The policy acts".

    Attributes:
        run: Takes the inputs' leaves and `state`. Gives the leaves of `form`, and whether it took
            the branches that it was traced with.
    """

    def __init__(
        self, function: Callable[[Any], Any], owner: nn.Module, subject: str, patient: bool
    ) -> None:
        self._function, self._owner = function, owner
        self._subject, self._patient = subject, patient
        self.run: Callable[..., Sequence[Tensor]] | None = None
        self._watch: staleness.ModuleWatch | None = None
        self._changes = self.calls = 0
        self.declined = False

    def notice_changes(self) -> None:
        """Call this whenever the owner may have been changed from outside."""
        if self.run is not None and self._watch is not None and self._watch.has_changed():
            self.run = None
            self._changes += 1
            if self._changes > _MOST_CHANGES:
                self._decline("its Python attributes keep changing")

    def ready_for(self, inputs: dict[str, Any]) -> bool:
        if self.run is None and not self.declined:
            self._compile(inputs)
        return self.run is not None

    def __call__(self, inputs: dict[str, Any]) -> Any:
        if not self.ready_for(inputs) or self.run is None:
            return self._function(inputs)
        is_due = not staleness.calls_before_check(self.calls)
        self.calls += 1
        random_state = torch.get_rng_state() if is_due or self._may_redraw else None
        *results, same_branches = self.run(
            *map(Tensor.contiguous, trees.leaves(inputs)), *self.state
        )
        if not is_due and (not self._branches or same_branches):
            return trees.filled(self.form, iter(results))
        if random_state is not None:
            torch.set_rng_state(random_state)
        expected = self._function(inputs)
        if not same_branches:
            return expected
        if all(map(_agree, trees.leaves(expected), results)):
            return trees.filled(self.form, iter(results))
        self._decline(staleness.STALE)
        return expected

    def on_each(self, inputs: dict[str, Any]) -> list[Tensor]:
        """The leaves of the results for each item along the inputs' first dimension, stacked."""

        def one(index: int) -> list[Tensor]:
            return trees.leaves(self(trees.mapped(lambda x: x[index], inputs)))

        stacked = [tensor.contiguous() for tensor in trees.leaves(inputs)]
        count = len(stacked[0])
        if self.run is not None and count <= staleness.calls_before_check(self.calls):
            tensors = [*stacked, *self.state]
            *results, same_branches = backend.repeat(self.run, tensors, range(len(stacked)))
            if same_branches.all():
                self.calls += count
                return results
        return [torch.stack(column) for column in zip(*map(one, range(count)), strict=True)]

    def _compile(self, inputs: dict[str, Any]) -> None:
        def flat(*tensors: Tensor) -> list[Tensor]:
            results = self._function(trees.filled(inputs, iter(tensors)))
            self.form = trees.mapped(lambda _: None, results)
            return trees.leaves(results)

        def examples() -> list[Tensor]:
            return [x.clone(memory_format=torch.contiguous_format) for x in trees.leaves(inputs)]

        try:
            with warnings.catch_warnings(action="ignore"):
                require_pure(self._owner, lambda: flat(*examples()))
                self._watch = staleness.ModuleWatch(self._owner, (), ())
                with without_effects(self._owner):
                    captured = capture(flat, given := examples())
                if captured.changed or captured.changes_arguments:
                    raise NotCapturable("it changes a tensor in place")
                self.state, self._branches = captured.state, captured.branches
                self.layouts = [(tensor.shape, tensor.dtype) for tensor in given]
                self._may_redraw = bool(captured.branches) and captured.draws
                self.run = backend.compile_graph(
                    captured.graph,
                    [*given, *self.state],
                    type(self._owner).__name__,
                    range(len(given)),
                    self._patient,
                )
        except Exception as error:  # Tracing a user's code may fail in any way.
            self._decline(error)

    def _decline(self, reason: Exception | str) -> None:
        self.declined, self.run = True, None
        backend.say_declined(self._subject, reason)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"run": None, "_watch": None}  # A copy traces its own owner.

    def state_dict(self) -> dict[str, Any]:
        """What decides whether calls are compiled, since those round differently."""
        return {"changes": self._changes, "declined": self.declined}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._changes, self.declined = state["changes"], state["declined"]


def _agree(eager: Tensor, compiled: Tensor) -> bool:
    """In the odd row, a last bit decides between two actions."""
    differs = ~torch.isclose(eager, compiled.to(eager), rtol=1e-3, atol=1e-4, equal_nan=True)
    return int(differs.sum()) <= differs.numel() // 100
