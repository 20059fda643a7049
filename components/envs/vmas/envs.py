"""VMAS worlds as one TorchRL environment with agent groups."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor
from torchrl import data

from truestep.components.envs import trees
from truestep.components.envs.agent_groups import Members
from truestep.components.envs.attributes import set_numbers
from truestep.components.envs.batched import BatchedEnv, NotRestored
from truestep.components.envs.spaces import Tree
from truestep.components.envs.trees import choose_rows
from truestep.components.envs.vmas.cached_resets import CachedResets, copied_to
from truestep.components.envs.vmas.reading import (
    GroupedSimulator,
    Key,
    WorldInfo,
    add_last_steps,
    find_groups,
    nest,
)
from truestep.components.envs.vmas.scenario import (
    BATCHED_RESET_SCENARIOS,
    SHARED_RANDOM_STATE,
    explain,
    load_scenario,
    make_simulator,
)
from truestep.components.envs.vmas.state import ScenarioState, WorldRows, state_roots
from truestep.components.errors import EnvError, SetupError, TruestepError
from truestep.components.state.checksums import checksum


class EagerWorlds(BatchedEnv):
    """A batch of worlds of one scenario, stepped by VMAS itself. `VmasWorlds` has the arguments.

    Attributes:
        seen: The present observations and state.
        lengths: How many steps each world's episode has had.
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
        spare_starts: bool = False,
        members: Members | None = None,
        state: bool = True,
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
        self._members, groups = find_groups(self._simulator, members)
        space = self._state_space(loaded) if state else None
        groups = {name: replace(group, state=space) for name, group in groups.items()}
        super().__init__(groups, num_envs, device, max_episode_steps, self._marks_active)
        self._has_state = space is not None
        if space is not None:
            specs = self.observation_spec.clone()
            specs["state"] = data.Unbounded((num_envs, *space.shape), device=device)
            self.observation_spec = specs
        self.scenario, self.classes = loaded, [type(loaded)]
        self._state = ScenarioState(loaded)
        self.lengths = torch.zeros(num_envs, dtype=torch.int64, device=device)
        self.total_steps = 0
        self.seen: dict[str, Any] = {}
        self._info = WorldInfo(self._simulator, self._members)
        self._grouped = GroupedSimulator(
            self._simulator, self._members, self._marks_active, self._has_state
        )
        self.cached_resets = CachedResets(loaded) if spare_starts else None

    def _state_space(self, scenario: Any) -> Box | None:
        if not callable(getattr(scenario, "state", None)):
            return None
        if "state" in self._members:
            raise SetupError(f"the scenario {self._name} has a state(), so no group can be 'state'")
        try:
            with self._own_random_stream():
                return Box(-np.inf, np.inf, tuple(self._simulator.scenario.read_state().shape[1:]))
        except Exception as error:
            raise SetupError(
                f"the scenario {self._name}: {explain(error, scenario)}. If its state() is not "
                "meant for critics, set scenario_state: false."
            ) from error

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
        return EnvError(f"{self._name}, step {self.total_steps}: {cause}")

    def advance(self, actions: Tree) -> dict[str, Any]:
        arguments = {(group, "action"): actions[group]["action"] for group in self._members}
        if self._marks_active:
            arguments |= {(group, "active"): self.seen[group]["active"] for group in self._members}
        self.total_steps += 1
        results = nest(self._step_worlds(arguments))
        terminated, lengths = results["terminated"], self.lengths + 1
        truncated = lengths[:, None] >= (self.time_limit or torch.inf)
        flags = {"done": terminated | truncated, "terminated": terminated, "truncated": truncated}
        if "info" in results:
            active = {g: x[None] for (g, name), x in arguments.items() if name == "active"}
            infos = trees.mapped(lambda value: value[None], results["info"])
            self.add_infos(infos, active, flags["done"].T)
        self.lengths, self.seen = lengths, results["seen"]
        return self.following(results) | flags

    def add_infos(self, infos: Tree, active: Mapping[str, Tensor], done: Tensor) -> None:
        """Of some steps, along the first dimension of each tensor."""
        self._info.add(infos, active, len(done))
        if done.any():
            add_last_steps(self._final_info, infos, done)

    def following(self, results: Mapping[str, Any]) -> dict[str, Any]:
        """A step's observations and rewards, as `advance` gives them."""
        seen, rewards = results["seen"], results["reward"]
        return self._given(seen) | {g: {**seen[g], "reward": rewards[g]} for g in self._members}

    def _given(self, seen: dict[str, Any]) -> dict[str, Any]:
        """The observations, and the state if anything reads it."""
        if self._has_state and not self._gives_state:
            return {group: seen[group] for group in self._members}
        return seen

    def _step_worlds(self, arguments: dict[Key, Tensor]) -> dict[Key, Tensor]:
        with self._running_scenario():
            return self._grouped.step(arguments)

    def restart(self, finished: Tensor | None = None) -> dict[str, Any]:
        if finished is None or finished.all():
            self.seen = self._reset_all()
            self.lengths.zero_()
            return self._given(self.seen)
        observations = (
            None if self.cached_resets is None else self.cached_resets.start(finished, self.seen)
        )
        if observations is None:
            reset = self._reset_together if self.batched_reset else self._reset_one_by_one
            observations = choose_rows(finished, reset(finished), self.seen)
        self.lengths.masked_fill_(finished, 0)
        self.seen = dict(observations)
        return self._given(self.seen)

    def _reset_all(self) -> dict[str, Any]:
        with self._running_scenario():
            return self._grouped.read(*self._simulator.reset(return_info=True))

    def _reset_for_cache(self) -> dict[str, Any]:
        if self._marks_active:
            return self._reset_all()
        # Infos show the last step's rewards, and a start that has read those is soon out of date.
        with self._running_scenario():
            return self._grouped.read(self._simulator.reset(), [])

    def _reset_together(self, finished: Tensor) -> Tree:
        # Resetting one world costs VMAS as much as resetting all.
        before = WorldRows(state_roots(self.scenario), len(finished))
        if self.cached_resets is None:
            fresh = self._reset_all()
        else:
            fresh = self.cached_resets.keep_from(self._reset_for_cache, finished)
        before.put_back(~finished)
        return fresh

    def _reset_one_by_one(self, finished: Tensor) -> Tree:
        simulator = self._simulator
        # Where there are joints, VMAS's reset of one world moves bodies in the others.
        bodies = [entity.state for entity in simulator.world.entities]
        before = WorldRows({"bodies": bodies}, len(finished))
        # It also works out anew, for all worlds, the angle that a stiff joint holds.
        angles = [(joint, joint.fixed_rotation) for joint in simulator.world.joints]
        with self._running_scenario():
            for world in finished.nonzero()[:, 0].tolist():
                simulator.reset_at(world, return_observations=False)
            before.put_back(~finished, in_place=True)
            for joint, angle in angles:
                if isinstance(angle, Tensor):
                    joint.fixed_rotation = choose_rows(finished, joint.fixed_rotation, angle)
            return self._grouped.read(*simulator.get_from_scenario(True, False, True, False))

    def pop_info(self) -> dict[str, tuple[float, float]]:
        return self._info.pop()

    def set_attributes(self, values: Mapping[str, float]) -> None:
        set_numbers([self.scenario], values)

    def random_state(self) -> int | None:
        """A checksum that changes whenever the worlds draw a random number."""
        return checksum(self._random)

    def frame(self) -> np.ndarray[Any, Any]:
        with self._own_random_stream():
            return np.asarray(self._simulator.render(mode="rgb_array"))

    def save_simulators(self) -> Any:
        own: dict[str, Any] = {
            "random": self._random,
            "steps": self.lengths,
            "observations": self.seen,
        }
        own["total_steps"] = self.total_steps
        if self.cached_resets is not None:
            own["spares"] = self.cached_resets.state_dict()
        with self._running_scenario():
            scenario = self._state.save()
        return {"scenario": scenario, **copy.deepcopy(own)}

    def restore_simulators(self, state: Any) -> dict[str, Any]:
        self.unrestored = []
        if len(state["steps"]) != len(self.lengths):
            raise NotRestored("their number has changed")
        try:
            self.unrestored = self._state.restore(state["scenario"])
        except SystemExit as error:
            raise self._fault(explain(error, self.scenario)) from error
        self._random[:] = state["random"]
        self.lengths.copy_(state["steps"])
        self.total_steps = state["total_steps"]
        self.seen = copied_to(self.device, state["observations"])
        if self.cached_resets is not None:
            self.cached_resets.clear()
            if "spares" in state:
                self.cached_resets.load_state_dict(state["spares"])
        return self._given(self.seen)

    def _set_seed(self, seed: int | None) -> None:
        with self._own_random_stream():
            self._simulator.seed(seed)
        if self.cached_resets is not None:
            self.cached_resets.clear()  # They were drawn before the seed.

    def close(self, *, raise_if_closed: bool = True) -> None:
        if self._simulator.viewer is not None:
            self._simulator.viewer.close()
            self._simulator.viewer = None
        super().close()
