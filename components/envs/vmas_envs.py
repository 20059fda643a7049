"""VMAS worlds as one TorchRL environment with agent groups."""

import contextlib
import copy
import importlib
import io
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from truestep.components.envs.batched import BatchedEnv, NotRestored
from truestep.components.envs.spaces import Spaces, Tree
from truestep.components.envs.vmas_state import (
    WorldRows,
    restore_scenario,
    save_scenario,
    state_root,
)
from truestep.components.errors import EnvError, SetupError, suggest
from truestep.components.user_code import load_object, split_reference

# VMAS imports the old gym, which prints a notice.
with contextlib.redirect_stderr(io.StringIO()):
    import vmas
    from vmas.simulator.environment import Environment
    from vmas.simulator.scenario import BaseScenario

_scenario_files = importlib.import_module("vmas.scenarios")
BUNDLED_SCENARIOS: list[str] = [*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios]

# A test shows, for each, that unfinished worlds go on bit for bit as without the reset.
BATCHED_RESET_SCENARIOS = frozenset(
    {*vmas.scenarios, *vmas.mpe_scenarios}
    - {"discovery", "football", "road_traffic"}
    - {"simple_adversary", "simple_push", "simple_reference", "simple_speaker_listener"}
)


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
        self._random = list(Environment.vmas_random_state)
        with self._own_random_stream():
            self._simulator = _make_simulator(
                self._name,
                _load_scenario(scenario),
                dict(scenario_kwargs or {}),
                num_envs=num_envs,
                device=device,
                seed=seed,
                continuous_actions=continuous_actions,
                multidiscrete_actions=multidiscrete_actions,
            )
            infos = self._simulator.get_from_scenario(False, False, True, False)[0]
        if not infos:
            raise SetupError(f"the scenario {self._name} has no agent to train")
        self.scenario = self._simulator.scenario
        bundled = isinstance(scenario, str) and scenario in BATCHED_RESET_SCENARIOS
        self.batched_reset: bool = getattr(self.scenario, "batched_reset", bundled)
        self._marks_active = any("active" in info for info in infos)
        self._members, groups = _find_groups(self._simulator)
        super().__init__(groups, num_envs, device, max_episode_steps, self._marks_active)
        self._steps = torch.zeros(num_envs, dtype=torch.int64, device=device)
        self._total_steps = 0
        self._current: dict[str, Any] = {}
        self._info: dict[str, list[Tensor]] = defaultdict(list)
        self._info_totals: dict[str, tuple[float, float]] = {}

    @contextlib.contextmanager
    def _own_random_stream(self) -> Iterator[None]:
        """All VMAS environments of a process draw from one list of states. Lend it ours."""
        shared = Environment.vmas_random_state
        outside, shared[:] = shared[:], self._random
        try:
            yield
        finally:
            self._random[:], shared[:] = shared, outside

    def advance(self, actions: Tree) -> dict[str, Any]:
        by_agent = {
            agent: actions[group]["action"][:, position]
            for group, members in self._members.items()
            for position, agent in enumerate(members)
        }
        self._total_steps += 1
        with self._own_random_stream():
            observations, rewards, terminated, infos = self._simulator.step(
                [by_agent[agent] for agent in range(len(by_agent))]
            )
        self._steps += 1
        self._tally(infos)
        previous, self._current = self._current, self._read(observations, infos)
        result: dict[str, Any] = {}
        for group, members in self._members.items():
            reward = torch.stack([rewards[i].reshape(-1, 1) for i in members], 1)
            reward = reward.to(torch.get_default_dtype())
            active = previous[group].get("active")
            self._check_finite(group, "reward", reward if active is None else reward[active])
            result[group] = {**self._current[group], "reward": reward}
        terminated = terminated.reshape(-1, 1).bool()
        truncated = self._steps[:, None] >= (self.time_limit or torch.inf)
        flags = {"done": terminated | truncated, "terminated": terminated, "truncated": truncated}
        return result | flags

    def restart(self, finished: Tensor | None = None) -> dict[str, Any]:
        simulator, worlds = self._simulator, self.batch_size[0]
        with self._own_random_stream():
            if finished is None or finished.all():
                self._current = self._read(*simulator.reset(return_info=True))
                self._steps.zero_()
                return self._current
            if self.batched_reset:
                # Resetting one world costs VMAS as much as resetting all.
                before = WorldRows(state_root(self.scenario), worlds)
                fresh = simulator.reset(return_info=True)
                before.put_back(~finished)
            else:
                # Where there are joints, VMAS's reset of one world moves bodies in the others.
                before = WorldRows([entity.state for entity in simulator.world.entities], worlds)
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
            return {key: self._stack(group, [v[key] for v in values]) for key in values[0]}
        stacked = torch.stack(values, 1).to(torch.get_default_dtype())
        self._check_finite(group, "observation", stacked)
        return stacked

    def _check_finite(self, group: str, what: str, values: Tensor) -> None:
        if not values.sum().isfinite():
            raise EnvError(
                f"{self._name}, step {self._total_steps}: the {what} of group {group!r} contains "
                "NaN or infinity"
            )

    def _tally(self, infos: list[dict[str, Any]]) -> None:
        for group, members in self._members.items():
            active = self._current[group].get("active")
            for position, agent in enumerate(members):
                for key, value in infos[agent].items():
                    is_number = isinstance(value, Tensor) and value.numel() == len(self._steps)
                    if is_number and key != "active":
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
            totals[key] = total + float(values.sum(dtype=torch.float64)), count + len(values)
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
        return {"scenario": save_scenario(self.scenario), **copy.deepcopy(own)}

    def restore_simulators(self, state: Any) -> dict[str, Any]:
        if len(state["steps"]) != len(self._steps):
            raise NotRestored("their number has changed")
        restore_scenario(self.scenario, state["scenario"])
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


def _load_scenario(source: str | Callable[[], Any]) -> Any:
    if not isinstance(source, str):
        scenario = source()
    elif reference := split_reference(source):
        scenario = load_object(*reference)()
    elif source in BUNDLED_SCENARIOS:
        scenario = _scenario_files.load(f"{source}.py").Scenario()
    else:
        raise SetupError(
            f"env {source!r} is not a VMAS scenario{suggest(source, BUNDLED_SCENARIOS)}"
        )
    if not isinstance(scenario, BaseScenario):
        raise SetupError(f"env {source!r} must be a subclass of VMAS's BaseScenario")
    return scenario


def _make_simulator(name: str, scenario: Any, kwargs: dict[str, Any], **options: Any) -> Any:
    own_arguments = Environment.__init__.__wrapped__.__code__.co_varnames[:12]
    for key in kwargs.keys() & {*own_arguments}:
        hint = "; use max_episode_steps" if key == "max_steps" else ""
        raise SetupError(f"env_kwargs are for the scenario, but {key!r} is one of VMAS's own{hint}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", message="Scenario kwargs|.* iterations to spawn")
        try:
            return Environment(scenario, **options, **kwargs)
        except UserWarning as warning:
            if "iterations to spawn" in str(warning):  # VMAS would go on trying for ever.
                raise SetupError(
                    f"the scenario {name} finds no room for its entities with env_kwargs {kwargs}"
                ) from None
            unused = str(warning).removeprefix("Scenario kwargs: ").partition(" passed but")[0]
            raise SetupError(f"the scenario {name} does not use the env_kwargs {unused}") from None
        except (AssertionError, TypeError) as error:
            if not kwargs:
                raise
            raise SetupError(
                f"the scenario {name} refuses env_kwargs {kwargs}: {error!r}"
            ) from error


def _find_groups(simulator: Any) -> tuple[dict[str, list[int]], dict[str, Spaces]]:
    """The indices of each group's agents, and its spaces."""
    names = [agent.name for agent in simulator.agents]
    prefixes = [re.sub(r"[_ ]?\d+$", "", name) or "agent" for name in names]
    if set(prefixes) == {"agent"}:
        prefixes = ["agents"] * len(names)  # As TorchRL and BenchMARL call a lone group.
    kinds = [
        (_space(observation), _space(action))
        for observation, action in zip(
            simulator.observation_space, simulator.action_space, strict=True
        )
    ]
    members: dict[str, list[int]] = defaultdict(list)
    for index, (prefix, kind) in enumerate(zip(prefixes, kinds, strict=True)):
        namesakes = [i for i, other in enumerate(prefixes) if other == prefix]
        alike = [i for i in namesakes if kinds[i] == kind]
        name = prefix if alike == namesakes else names[alike[0]]
        members[re.sub(r"\W+", "_", name)].append(index)
    groups = {name: Spaces(*kinds[own[0]], agents=len(own)) for name, own in members.items()}
    return dict(members), groups


def _space(old: Any) -> Space[Any]:
    """The Gymnasium twin of a space of the old gym."""
    if hasattr(old, "spaces"):
        return spaces.Dict([(key, _space(part)) for key, part in old.spaces.items()])
    if hasattr(old, "nvec"):
        return spaces.MultiDiscrete(old.nvec)
    return spaces.Discrete(old.n) if hasattr(old, "n") else spaces.Box(old.low, old.high)


def _where(rows: Tensor, fresh: Tree, old: Tree) -> Tree:
    if isinstance(fresh, dict):
        return {key: _where(rows, value, old[key]) for key, value in fresh.items()}
    return torch.where(rows.view(-1, *[1] * (fresh.dim() - 1)), fresh, old.to(fresh.device))
