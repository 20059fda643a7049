"""A policy's `act` as one compiled call."""

import logging
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchrl.collectors import BaseCollector
from torchrl.envs import EnvBase

from truestep.components.compile import backend, staleness, traced_loss
from truestep.components.compile.capture import NotCapturable, capture
from truestep.components.compile.staleness import ModuleWatch
from truestep.components.data.collector import LeanCollector, eager_collector
from truestep.components.envs import trees
from truestep.components.envs.batched import BatchedEnv
from truestep.components.optim.term import without_effects

_logger = logging.getLogger("truestep")

_MOST_CHANGES = 3


class CompiledActing:
    """Stands in for `policy.act` where that gives the same result, and calls it elsewhere.

    The weights and the noise are inputs of the graph. It is watched and checked like a loss's.
    """

    def __init__(self, policy: Any, num_envs: int) -> None:
        self._policy, self._num_envs = policy, num_envs
        self._run: Callable[..., Sequence[Tensor]] | None = None
        self._watch: ModuleWatch | None = None
        self._noise: Iterator[dict[str, Any]] | None = None
        self._changes = self._calls = 0
        self._declined = not hasattr(policy, "draw_noise")

    def begin(self, steps: int) -> None:
        """Call this before each batch, during which the policy must not be changed."""
        self._noise = None
        # Random actions are not worth a graph of their own.
        if self._declined or getattr(self._policy, "warming_up", False):
            return
        if self._watch is not None and self._watch.has_changed():
            self._run = self._watch = None
            self._changes += 1
            if self._changes > _MOST_CHANGES:
                self._decline("its Python attributes keep changing")
                return
        # Step by step, so that the numbers are those that `act` would draw.
        self._noise = iter([self._policy.draw_noise(self._num_envs) for _ in range(steps)])

    def __call__(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if self._noise is not None:
            inputs = trees.merge(inputs, next(self._noise))
            if self._run is None and not self._declined:
                self._compile(inputs)
        if self._noise is None or self._run is None:
            return dict(self._policy.act(inputs, False))

        self._calls += 1
        expected = None
        if staleness.is_check_due(self._calls - 1, self._calls):
            with without_effects(self._policy):
                expected = trees.leaves(self._policy.act(inputs, False))
        tensors = [tensor.contiguous() for tensor in trees.leaves(inputs)]
        *results, same_branches = self._run(*tensors, *self._state)
        if self._branches and not same_branches:
            return dict(self._policy.act(inputs, False))
        if expected is not None and not all(map(staleness.is_close, expected, results)):
            self._decline(staleness.STALE)
            return dict(self._policy.act(inputs, False))
        return trees.filled(self._form, iter(results))

    def _compile(self, inputs: dict[str, Any]) -> None:
        def act(*tensors: Tensor) -> list[Tensor]:
            acted = self._policy.act(trees.filled(inputs, iter(tensors)), False)
            self._form = trees.mapped(lambda _: None, acted)
            return trees.leaves(acted)

        examples = [x.clone(memory_format=torch.contiguous_format) for x in trees.leaves(inputs)]
        watch = ModuleWatch(self._policy, (), ())
        try:
            with warnings.catch_warnings(action="ignore"):
                with without_effects(self._policy) as changed:
                    captured = capture(act, examples)
                if changed or watch.has_changed():
                    raise NotCapturable("it changes itself when it acts")
                self._state, self._branches = captured.state, captured.branches
                self._run = backend.compile_graph(captured.graph, examples + self._state, "acting")
        except Exception as error:  # Tracing a user's code may fail in any way.
            self._decline(traced_loss.first_line(error))
        self._watch = watch

    def _decline(self, reason: str) -> None:
        self._declined, self._run = True, None
        _logger.warning(f"The policy acts without compilation: {reason}.")

    def state_dict(self) -> dict[str, Any]:
        """What decides whether acting is compiled, since that rounds differently."""
        return {"changes": self._changes, "declined": self._declined}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._changes, self._declined = state["changes"], state["declined"]


class CompiledCollector(LeanCollector):
    """A `LeanCollector` whose policy explores in one compiled call per step."""

    def __init__(self, env: BatchedEnv, policy: Any, frames_per_batch: int) -> None:
        super().__init__(env, policy, frames_per_batch)
        self._compiled = CompiledActing(policy, env.batch_size[0])

    def _acting(self, steps: int) -> Callable[[dict[str, Any]], dict[str, Any]]:
        self._compiled.begin(steps)
        return self._compiled

    def state_dict(self) -> OrderedDict[str, Any]:
        return OrderedDict(super().state_dict(), acting=self._compiled.state_dict())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if "acting" in state_dict:
            self._compiled.load_state_dict(state_dict["acting"])
        super().load_state_dict(state_dict)


def make_collector(
    env: EnvBase,
    policy: Any,
    frames_per_batch: int,
    *,
    deterministic: bool = False,
    compile: bool = False,
) -> BaseCollector:
    """A `LeanCollector` where it applies, and TorchRL's `Collector` for everything else.

    With `compile`, a `Policy` explores in one compiled call per step.
    """
    collector = eager_collector(env, policy, frames_per_batch, deterministic=deterministic)
    acts_itself = isinstance(collector, LeanCollector) and collector.policy is policy
    if compile and acts_itself and not deterministic:
        return CompiledCollector(collector.env, policy, frames_per_batch)
    return collector
