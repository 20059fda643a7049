"""VMAS worlds as one TorchRL environment with agent groups."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.components.envs.batched import BatchedEnv, NotRestored
from truestep.components.envs.spaces import Tree, stored_name
from truestep.components.envs.vmas_groups import find_groups
from truestep.components.envs.vmas_scenario import (
    BATCHED_RESET_SCENARIOS,
    BUNDLED_SCENARIOS,
    SHARED_RANDOM_STATE,
    explain,
    load_scenario,
    make_simulator,
)
from truestep.components.envs.vmas_state import ScenarioState, WorldRows, state_roots
from truestep.components.errors import EnvError, SetupError, TruestepError

__all__ = ["BATCHED_RESET_SCENARIOS", "BUNDLED_SCENARIOS", "VmasWorlds"]


class VmasWorlds(BatchedEnv):
    """A batch of worlds of one scenario, with a random stream of its own.

    Agents whose names differ only in a final number, and whose spaces are equal, form a group.
    An `"active"` entry in a scenario's info becomes `(group, "active")`. A scenario that sets
    `batched_reset = True` has its finished worlds reset together.

    Args:
        scenario: A bundled scenario's name, a `path/to/file.py:Name`, or a scenario class.
        num_envs: How many worlds.
        max_episode_steps: Episodes are truncated, not terminated, after this many steps.
        scenario_kwargs: For the scenario's `make_world`. One that it does not use is an error.
    """

    def __init__(
        self,
        scenario: str | Callable[[], Any],
        num_envs: int,
        *,
        seed: int = 0,
        device: torch.device | str = "cpu",
        max_episode_steps: int | None = 100,
        continuous_actions: bool = True,
        multidiscrete_actions: bool = False,
        scenario_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._name = getattr(scenario, "__name__", str(scenario))
        self._random = list(SHARED_RANDOM_STATE)
        with self._own_random_stream():
            loaded = load_scenario(scenario, self._name)
            self._simulator, infos = make_simulator(
                self._name,
                loaded,
                dict(scenario_kwargs or {}),
                num_envs=num_envs,
                device=device,
                seed=seed,
                continuous_actions=continuous_actions,
                multidiscrete_actions=multidiscrete_actions,
            )
        if not infos:
            raise SetupError(f"the scenario {self._name} has no agent to train")
        bundled = isinstance(scenario, str) and scenario in BATCHED_RESET_SCENARIOS
        self.batched_reset: bool = getattr(loaded, "batched_reset", bundled)
        self._marks_active = any("active" in info for info in infos)
        self._members, groups = find_groups(self._simulator)
        super().__init__(groups, num_envs, device, max_episode_steps, self._marks_active)
        self.scenario = loaded
        self._state = ScenarioState(loaded)
        self._steps = torch.zeros(num_envs, dtype=torch.int64, device=device)
        self._total_steps = 0
        self._current: dict[str, Any] = {}
        self._info: dict[str, list[Tensor]] = defaultdict(list)
        self._info_totals: dict[str, tuple[float, float]] = {}

    @contextlib.contextmanager
    def _own_random_stream(self) -> Iterator[None]:
        """All VMAS environments of a process draw from one list of states. Lend it ours."""
        shared = SHARED_RANDOM_STATE
        outside, shared[:] = shared[:], self._random
        try:
            yield
        finally:
            self._random[:], shared[:] = shared, outside

    @contextlib.contextmanager
    def _running_scenario(self) -> Iterator[None]:
        try:
            with self._own_random_stream():
                yield
        except TruestepError:
            raise
        except (Exception, SystemExit) as error:
            raise self._fault(explain(error, self.scenario)) from error

    def _fault(self, cause: str) -> EnvError:
        return EnvError(f"{self._name}, step {self._total_steps}: {cause}")

    def advance(self, actions: Tree) -> dict[str, Any]:
        by_agent = {
            agent: actions[group]["action"][:, position]
            for group, members in self._members.items()
            for position, agent in enumerate(members)
        }
        self._total_steps += 1
        with self._running_scenario():
            observations, rewards, terminated, infos = self._simulator.step(
                [by_agent[agent] for agent in range(len(by_agent))]
            )
        self._steps += 1
        self._tally(infos)
        previous, self._current = self._current, self._read(observations, infos)
        result: dict[str, Any] = {}
        for group, members in self._members.items():
            reward = torch.stack([rewards[i].reshape(-1, 1) for i in members], 1)
            active = previous[group].get("active")
            self._check_finite(group, "reward", reward if active is None else reward[active])
            reward = reward.to(torch.get_default_dtype())
            result[group] = {**self._current[group], "reward": reward}
        terminated = terminated.reshape(-1, 1).bool()
        truncated = self._steps[:, None] >= (self.time_limit or torch.inf)
        flags = {"done": terminated | truncated, "terminated": terminated, "truncated": truncated}
        return result | flags

    def restart(self, finished: Tensor | None = None) -> dict[str, Any]:
        simulator, worlds = self._simulator, self.batch_size[0]
        with self._running_scenario():
            if finished is None or finished.all():
                self._current = self._read(*simulator.reset(return_info=True))
                self._steps.zero_()
                return self._current
            if self.batched_reset:
                # Resetting one world costs VMAS as much as resetting all.
                before = WorldRows(state_roots(self.scenario), worlds)
                fresh = simulator.reset(return_info=True)
                before.put_back(~finished)
            else:
                # Where there are joints, VMAS's reset of one world moves bodies in the others.
                bodies = [entity.state for entity in simulator.world.entities]
                before = WorldRows({"bodies": bodies}, worlds)
                for world in finished.nonzero()[:, 0].tolist():
                    simulator.reset_at(world, return_observations=False)
                before.put_back(~finished)
                fresh = simulator.get_from_scenario(True, False, True, False)
        self._steps.masked_fill_(finished, 0)
        self._current = dict(_where(finished, self._read(*fresh), self._current))
        return self._current

    def _read(self, observations: list[Any], infos: list[dict[str, Tensor]]) -> dict[str, Any]:
        seen = {}
        for group, members in self._members.items():
            seen[group] = {"observation": self._stack(group, [observations[i] for i in members])}
            if self._marks_active:
                always = torch.ones(self.batch_size, device=self.device)
                flags = [infos[i].get("active", always).reshape(-1, 1) for i in members]
                seen[group]["active"] = torch.stack([flag.bool() for flag in flags], 1)
        return seen

    def _stack(self, group: str, values: list[Any]) -> Tree:
        if isinstance(values[0], dict):
            return {
                stored_name(key): self._stack(group, [value[key] for value in values])
                for key in values[0]
            }
        stacked = torch.stack(values, 1)
        self._check_finite(group, "observation", stacked)
        return stacked.to(torch.get_default_dtype())

    def _check_finite(self, group: str, what: str, values: Tensor) -> None:
        stored = values.to(torch.get_default_dtype())
        # The sum is the quicker test, but it can overflow by itself.
        if stored.sum().isfinite() or stored.isfinite().all():
            return
        cause = "contains NaN or infinity"
        if values.isfinite().all():
            dtype = str(stored.dtype).removeprefix("torch.")
            largest = float(values.abs().max())
            cause = f"reaches {largest:g}, which is too large for the {dtype} that it is stored in"
        raise self._fault(f"the {what} of group {group!r} {cause}")

    def _tally(self, infos: list[dict[str, Any]]) -> None:
        for group, members in self._members.items():
            active = self._current[group].get("active")
            for position, agent in enumerate(members):
                for key, value in infos[agent].items():
                    if value.numel() == len(self._steps) and key != "active":
                        value = value.reshape(-1)
                        kept = value if active is None else value[active[:, position, 0]]
                        self._info[f"{group}/info/{key}"].append(kept)
        if self._total_steps % 100 == 0:
            # Joined now and then, so that memory stays flat over a long batch.
            self._info_totals = self.pop_info()

    def pop_info(self) -> dict[str, tuple[float, float]]:
        totals, self._info_totals = self._info_totals, {}
        for key, pieces in self._info.items():
            values, (total, count) = torch.cat(pieces), totals.get(key, (0.0, 0))
            totals[key] = total + float(values.cpu().sum(dtype=torch.float64)), count + len(values)
        self._info.clear()
        return totals

    def frame(self) -> np.ndarray[Any, Any]:
        with self._own_random_stream():
            return np.asarray(self._simulator.render(mode="rgb_array"))

    def save_simulators(self) -> Any:
        own: dict[str, Any] = {
            "random": self._random,
            "steps": self._steps,
            "observations": self._current,
        }
        own["total_steps"] = self._total_steps
        with self._running_scenario():
            scenario = self._state.save()
        return {"scenario": scenario, **copy.deepcopy(own)}

    def restore_simulators(self, state: Any) -> dict[str, Any]:
        self.unrestored = []
        if len(state["steps"]) != len(self._steps):
            raise NotRestored("their number has changed")
        try:
            self.unrestored = self._state.restore(state["scenario"])
        except SystemExit as error:
            raise self._fault(explain(error, self.scenario)) from error
        self._random[:] = state["random"]
        self._steps.copy_(state["steps"])
        self._total_steps = state["total_steps"]
        self._current = copy.deepcopy(dict(state["observations"]))
        return self._current

    def _set_seed(self, seed: int | None) -> None:
        with self._own_random_stream():
            self._simulator.seed(seed)

    def close(self, *, raise_if_closed: bool = True) -> None:
        if self._simulator.viewer is not None:
            self._simulator.viewer.close()
            self._simulator.viewer = None
        super().close()


def _where(rows: Tensor, fresh: Tree, old: Tree) -> Tree:
    if isinstance(fresh, dict):
        return {key: _where(rows, value, old[key]) for key, value in fresh.items()}
    return torch.where(rows.view(-1, *[1] * (fresh.dim() - 1)), fresh, old.to(fresh.device))
