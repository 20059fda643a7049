"""TorchRL's own collectors in a run: what their workers must be told, and their episodes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torchrl.collectors import AsyncBatchedCollector, Collector, MultiAsyncCollector, MultiCollector

from truestep.components import torchrl_internals
from truestep.components.envs.batched import BatchedEnv, NotRestored
from truestep.components.errors import SetupError
from truestep.components.optim.hooks import ScheduleHook
from truestep.components.state.seeding import derive_seed


class TorchRLCollector:
    """Gives a `Collector` or a `MultiSyncCollector` what a `LeanCollector` has by itself.

    A worker acts with a copy of the policy, and TorchRL sends it only the weights. Before each
    batch it also gets the warm-up, the scheduled values, and seeds from the run's own generators.
    So workers keep no state but their environments'.
    """

    def __init__(self, collector: Any) -> None:
        self._collector = collector
        self._has_workers = isinstance(collector, MultiCollector)
        self._count = collector.num_workers if self._has_workers else 1
        if isinstance(collector, MultiAsyncCollector | AsyncBatchedCollector):
            collector.shutdown()
            raise SetupError(
                f"{type(collector).__name__} collects during updates and gives batches as they are "
                "ready, so no run would repeat, and returns of several workers would mix their "
                "episodes. Use a MultiSyncCollector, or the setting env_workers."
            )
        if self._has_workers:
            torchrl_internals.open_workers(collector)
        is_known = self._has_workers or isinstance(collector, Collector)
        self._has_own_envs = is_known and all(self._in_each(_has_own_env))

    def _in_each(self, function: Callable[..., Any], arguments: list[Any] | None = None) -> Any:
        arguments = arguments or [()] * self._count
        if self._has_workers:
            return torchrl_internals.call_with_worker(self._collector, function, arguments)
        return [function(self._collector, *arguments[0])]

    def seed_envs(self, seed: int) -> None:
        """Those that workers have made from a function of the user's, which knows no seed."""
        if self._has_workers and not self._has_own_envs:
            self._collector.set_seed(seed)

    def before_batch(self, schedules: list[ScheduleHook]) -> None:
        if not self._has_workers:
            return
        policy = self._collector.policy
        told: list[dict[str, dict[str, Any]]] = [{} for _ in range(self._count)]
        for path, module in getattr(policy, "named_modules", list)():
            names = [hook.attribute for hook in schedules if hook.target is module]
            same = {x: vars(module)[x] for x in ("warming_up", *names) if x in vars(module)}
            generator = getattr(module, "generator", None)
            for own in told:
                own[path] = dict(same)
                if isinstance(generator, np.random.Generator):
                    own[path]["generator"] = np.random.default_rng(generator.integers(2**63))
        seed = int(torch.randint(2**62, ()))
        self._in_each(_prepare, [(own, derive_seed(seed, n)) for n, own in enumerate(told)])

    def state_dict(self) -> dict[str, Any] | None:
        """None if the episodes cannot be saved."""
        if not self._has_own_envs:
            return None
        return {"workers": self._in_each(_save)}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Resume in mid-episode, or raise `NotRestored`."""
        if state is None or not self._has_own_envs:
            raise NotRestored("TorchRL's collectors save only those that the run has made")
        if len(state.get("workers", ())) != self._count:
            raise NotRestored("they were another collector's")
        self._in_each(_restore, [(own,) for own in state["workers"]])


def _has_own_env(collector: Collector) -> bool:
    return isinstance(collector.env, BatchedEnv)


def _prepare(collector: Collector, told: Mapping[str, Mapping[str, Any]], seed: int) -> None:
    torch.manual_seed(seed)
    for path, attributes in told.items():
        if attributes:
            vars(collector.policy.get_submodule(path)).update(attributes)


def _save(collector: Collector) -> Any:
    return collector.env.save_simulators()


def _restore(collector: Collector, simulators: Any) -> None:
    env = collector.env
    observations = env.as_tensordict(env.restore_simulators(simulators), env.batch_size)
    torchrl_internals.next_inputs(collector).update(observations)
