"""A collector whose policy acts in one compiled call, and whose VMAS rollouts are native."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torchrl.collectors import BaseCollector
from torchrl.envs import EnvBase

from truestep.components.compile.effort import Choice, Effort, effort_for
from truestep.components.compile.function import CompiledFunction
from truestep.components.compile.vmas.rollout import NativeRollout
from truestep.components.data.collector import LeanCollector, eager_collector, initial_state
from truestep.components.envs import trees
from truestep.components.envs.batched import BatchedEnv


class CompiledCollector(LeanCollector):
    """A `LeanCollector` that explores by a compiled `act`, whose inputs include the noise.

    Attributes:
        acting: Stands in for the policy's `act`.
        native_steps: How many steps were taken without any Python.
    """

    def __init__(
        self, env: BatchedEnv, policy: Any, frames_per_batch: int, patient: bool = True
    ) -> None:
        super().__init__(env, policy, frames_per_batch)
        self.acting = CompiledFunction(self._explore, policy, "The policy acts", patient)
        self.native_steps = 0
        self._rollout = NativeRollout(env, self.acting) if NativeRollout.serves(env) else None
        self._noise: list[dict[str, Any]] = []
        self._stacked_noise: dict[str, Any] | None = None
        self._step = 0

    def _explore(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return dict(self.policy.act(inputs, False))

    def _acting(self, steps: int) -> Callable[[dict[str, Any]], dict[str, Any]]:
        self.acting.notice_changes()
        self._noise, self._stacked_noise, self._step = [], None, 0
        # Random actions are not worth a graph of their own.
        if self.acting.declined or getattr(self.policy, "warming_up", False):
            return self._explore
        # Step by step, so that the numbers are those that `act` would draw.
        self._noise = [self.policy.draw_noise(self._num_envs) for _ in range(steps)]
        return self._act

    def _act(self, inputs: dict[str, Any]) -> dict[str, Any]:
        self._step += 1
        acted: dict[str, Any] = self.acting(trees.merge(inputs, self._noise[self._step - 1]))
        return acted

    def _take_several(
        self, current: dict[str, Any], stored: dict[str, Any], step: int
    ) -> tuple[int, dict[str, Any]] | None:
        if self._rollout is None or not self._noise or self.acting.run is None:
            return None
        if self._stacked_noise is None:
            columns = zip(*map(trees.leaves, self._noise), strict=True)
            self._stacked_noise = trees.filled(self._noise[0], map(torch.stack, columns))
            self._blank = initial_state(self.policy, self._num_envs)
        taken = self._rollout(current, self._blank, self._stacked_noise, stored, step)
        if taken is not None:
            self._step += taken[0]
            self.native_steps += taken[0]
        return taken

    def state_dict(self) -> OrderedDict[str, Any]:
        return OrderedDict(super().state_dict(), acting=self.acting.state_dict())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if "acting" in state_dict:
            self.acting.load_state_dict(state_dict["acting"])
        super().load_state_dict(state_dict)


def make_collector(
    env: EnvBase,
    policy: Any,
    frames_per_batch: int,
    *,
    deterministic: bool = False,
    compile: Choice = False,
) -> BaseCollector:
    """A `LeanCollector` where it applies, and TorchRL's `Collector` for everything else.

    With `compile`, a `Policy` explores in one compiled call per step. "auto" is what the run
    that is being built has chosen.
    """
    collector = eager_collector(env, policy, frames_per_batch, deterministic=deterministic)
    acts_itself = isinstance(collector, LeanCollector) and collector.policy is policy
    effort = effort_for(compile)
    if effort and acts_itself and hasattr(policy, "draw_noise") and not deterministic:
        return CompiledCollector(collector.env, policy, frames_per_batch, effort is Effort.PATIENT)
    return collector
