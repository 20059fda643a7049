"""A PettingZoo environment in Gymnasium's form, so that it has the same workers and checkpoints.

This module imports no torch, so env workers stay light.
"""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.vector.utils import batch_space

from truestep.components.envs.agent_groups import TAKEN, Members, group_agents
from truestep.components.envs.gymnasium.factory import Env, call_factory
from truestep.components.envs.gymnasium.state import data_checksums
from truestep.components.envs.info import InfoSums, sums_of
from truestep.components.envs.pettingzoo.groups import AgentRows, Array, Outcome, ParallelApiError
from truestep.components.envs.pettingzoo.tuple_envs import (
    TupleAsParallel,
    is_gymnasium_id,
    make_by_id,
)
from truestep.components.envs.spaces import Spaces
from truestep.components.errors import SetupError
from truestep.components.state import packing
from truestep.components.state.snapshots import StateKeeper, describe
from truestep.components.user_code import load_reference, user_code_failed

_IN_USE: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class ParallelAsGym(gymnasium.Env[Any, Any]):
    """Its observation holds all that the agents got, rewards too, as arrays for each group.

    The episode ends when no agent is left. It is truncated if any of the last agents was.

    Attributes:
        parallel: The PettingZoo environment.
    """

    def __init__(
        self,
        parallel: Any,
        action_masks: bool = True,
        state: bool = True,
        members: Members | None = None,
    ) -> None:
        if id(parallel.unwrapped) in _IN_USE:
            raise SetupError(
                "env: the factory returned an environment that is already in use, but must make a "
                "new one at each call. If there can be only one, set num_envs=1 and "
                "eval_episodes=0."
            )
        self.parallel, self._saver = parallel, None
        self._of_those_who_left: dict[str, dict[str, tuple[float, float]]] = {}
        self.render_mode = getattr(parallel, "render_mode", None)
        if hasattr(parallel.unwrapped, "state_dict"):
            # Only an environment that has these is restored by them.
            self._saver = ParallelState(parallel, self._of_those_who_left)
            self.state_dict, self.load_state_dict = self._saver.save, self._saver.restore
        agents = list(parallel.possible_agents)
        self._possible = frozenset(agents)
        first = self._reset(seed=0)  # Only a reset shows masks and the size of the state.
        kinds = [(parallel.observation_space(a), parallel.action_space(a)) for a in agents]
        indices = group_agents([str(agent) for agent in agents], kinds, members, TAKEN | {"state"})
        self._groups = {
            name: AgentRows(
                [agents[i] for i in own], *kinds[own[0]], first if action_masks else None
            )
            for name, own in indices.items()
        }
        self._state_space = self._find_state_space() if state else None
        results: dict[str, Any] = {name: g.result_space for name, g in self._groups.items()}
        if self._state_space is not None:
            results["state"] = self._state_space
        self.observation_space = spaces.Dict(results)
        self.action_space = spaces.Dict(
            {name: batch_space(g.spaces.action, len(g.agents)) for name, g in self._groups.items()}
        )
        _IN_USE[id(parallel.unwrapped)] = parallel.unwrapped

    def group_spaces(self) -> dict[str, Spaces]:
        state = self._state_space
        return {name: replace(group.spaces, state=state) for name, group in self._groups.items()}

    def _find_state_space(self) -> spaces.Box | None:
        if not callable(self.parallel.unwrapped.state):  # As in PettingZoo's tutorial.
            return None
        try:
            return spaces.Box(-np.inf, np.inf, self._state().shape, np.float64)
        except NotImplementedError:
            return None
        except AttributeError as error:
            if error.name != "metadata":  # PettingZoo reads it to say that there is no state.
                raise
            return None

    def unflattened_state_space(self) -> spaces.Space[Any]:
        """The `state_space`, or one that fits the state. It tells which numbers are pixels."""
        space = getattr(self.parallel, "state_space", None)
        if isinstance(space, spaces.Space) and not isinstance(space, spaces.Box):
            return space
        state = np.asarray(self.parallel.state())
        if isinstance(space, spaces.Box) and space.shape == state.shape:
            return space
        if state.dtype == np.uint8:
            return spaces.Box(0, 255, state.shape, np.uint8)
        return spaces.Box(-np.inf, np.inf, state.shape)

    def _state(self) -> Array:
        state, space = self.parallel.state(), getattr(self.parallel, "state_space", None)
        if isinstance(space, spaces.Space) and not isinstance(space, spaces.Box):
            state = spaces.flatten(space, state)
        return np.array(state, np.float64).ravel()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self._of_those_who_left.clear()
        # With a seed for each episode, a replay need not know where the environment draws from.
        return self._read(self._reset(int(self.np_random.integers(2**31))))

    def _reset(self, seed: int) -> Outcome:
        result = self.parallel.reset(seed=seed)
        if not _are_dicts(result, 2):
            raise ParallelApiError("reset must return (observations, infos), as dicts by agent")
        if not self.parallel.agents:
            raise ParallelApiError("`agents` is empty after a reset")
        return Outcome(result[0], result[1], self._present())

    def _present(self) -> set[Any]:
        present = set(self.parallel.agents)
        if unknown := present - self._possible:
            raise ParallelApiError(f"{min(map(str, unknown))} is not among possible_agents")
        return present

    def step(self, action: Any) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        acted, actions = self._present(), dict[Any, Any]()
        for name, group in self._groups.items():
            actions |= group.actions(action[name], acted)
        result = self.parallel.step(actions)
        if not _are_dicts(result, 5):
            raise ParallelApiError(
                "step must return (observations, rewards, terminations, truncations, infos), as "
                "dicts by agent"
            )
        observations, rewards, terminations, truncations, infos = result
        terminated = {agent for agent in acted if terminations.get(agent)}
        truncated = {agent for agent in acted if truncations.get(agent)} - terminated
        listed = self._present()
        present = listed - terminated - truncated
        if present and present != listed:
            raise ParallelApiError(
                f"{min(map(str, listed - present))} has ended, but is still in `agents`"
            )
        seen, info = self._read(Outcome(observations, infos, present, acted, truncated, rewards))
        return seen, 0.0, not (present or truncated), bool(truncated) and not present, info

    def _read(self, outcome: Outcome) -> tuple[dict[str, Any], dict[str, Any]]:
        """The observation, and the info with each agent's under "group/row"."""
        seen: dict[str, Any] = {name: group.read(outcome) for name, group in self._groups.items()}
        if self._state_space is not None:
            # After a termination nothing reads the state, and an environment may have none.
            is_needed = outcome.present or outcome.truncated
            seen["state"] = self._state() if is_needed else np.zeros(self._state_space.shape)
        info = {key: value for key, value in outcome.infos.items() if key not in self._possible}
        for name, group in self._groups.items():
            for row, agent in enumerate(group.agents):
                if agent in outcome.acted and (own := outcome.infos.get(agent)):
                    info[f"{name}/{row}"] = {k: v for k, v in own.items() if k != "action_mask"}
                    if agent not in outcome.present:
                        self._of_those_who_left[f"{name}/{row}"] = sums_of(own)
        return seen, info

    def final_sums(self, info: Mapping[str, Any]) -> dict[str, tuple[float, float]]:
        """Each agent's last info, or a team that was knocked out would report no defeat."""
        agents, sums = self._of_those_who_left, InfoSums()
        sums.add("info", {key: value for key, value in info.items() if key not in agents})
        for agent, own in agents.items():
            group = agent.partition("/")[0]
            sums.merge({f"{group}/{key}": pair for key, pair in own.items()})
        return sums.pop()

    def left_out(self) -> list[str]:
        """What the last `load_state_dict` did not bring back."""
        return [] if self._saver is None else self._saver.left_out

    def render(self) -> Any:
        return self.parallel.render()

    def close(self) -> None:
        _IN_USE.pop(id(self.parallel.unwrapped), None)
        self.parallel.close()


def _are_dicts(result: Any, count: int) -> bool:
    is_tuple = isinstance(result, tuple) and len(result) == count
    return is_tuple and all(isinstance(part, Mapping) for part in result)


class ParallelState:
    """The simulator's own state, its `np_random`, and all that its wrappers hold.

    Attributes:
        left_out: What the last `restore` did not bring back.
    """

    def __init__(self, parallel: Any, last_infos: dict[str, Any]) -> None:
        self._simulator, self._last_infos = parallel.unwrapped, last_infos
        roots = {} if parallel is self._simulator else {type(parallel).__name__: parallel}
        self._wrappers = StateKeeper(roots, outside=[self._simulator])
        self.left_out: list[str] = []

    def save(self) -> dict[str, Any]:
        generator = vars(self._simulator).get("np_random")
        return {
            "own": self._simulator.state_dict(),
            "generator": None if generator is None else packing.generator_state(generator),
            "wrappers": self._wrappers.save(),
            "last_infos": dict(self._last_infos),
            "checksums": data_checksums(self._simulator),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        simulator = self._simulator
        simulator.load_state_dict(state["own"])
        self._last_infos.clear()
        self._last_infos.update(state.get("last_infos", {}))
        if state["generator"] is not None:
            packing.set_generator_state(simulator.np_random, state["generator"])
        self.left_out = [describe(record) for record in self._wrappers.restore(state["wrappers"])]
        now = data_checksums(simulator)
        self.left_out += [
            f"{type(simulator).__name__}.{name} (not in its state_dict)"
            for name, saved in state["checksums"].items()
            if now.get(name) != saved
        ]


def make_pettingzoo_env(
    source: str | Callable[..., Any],
    kwargs: Mapping[str, Any],
    max_episode_steps: int | None,
    action_masks: bool,
    state: bool,
    members: Members | None = None,
) -> Env:
    name = source if isinstance(source, str) else getattr(source, "__name__", repr(source))
    if is_gymnasium_id(source):
        parallel: Any = make_by_id(name, kwargs)
    else:
        factory = load_reference(source) if isinstance(source, str) else source
        parallel = call_factory(factory, dict(kwargs))
    try:
        if isinstance(parallel, gymnasium.Env):
            parallel = TupleAsParallel(parallel, name)
        else:
            require_parallel(parallel, name)
        env: Env = ParallelAsGym(parallel, action_masks, state, members)
    except SetupError:
        raise
    except Exception as error:
        raise user_code_failed(f"the first reset of {name}", error) from error
    return env if max_episode_steps is None else wrappers.TimeLimit(env, max_episode_steps)


def require_parallel(env: Any, name: str) -> None:
    from pettingzoo.utils.conversions import turn_based_aec_to_parallel_wrapper
    from pettingzoo.utils.env import ParallelEnv

    if not isinstance(env, ParallelEnv) or isinstance(env, turn_based_aec_to_parallel_wrapper):
        raise SetupError(
            f"{name} is turn-based, but these recipes learn from steps in which all agents act at "
            "once. If its agents do, name its parallel_env, or wrap it in PettingZoo's "
            "aec_to_parallel."
        )
    if not getattr(env, "possible_agents", None):
        raise SetupError(f"{name} must list every agent that can appear in possible_agents")
