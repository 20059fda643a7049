"""Gymnasium environments whose Tuple spaces have an entry for each agent, as lbforaging's do.

This module imports no torch, so env workers stay light.
"""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from truestep.components.errors import SetupError
from truestep.components.state.snapshots import StateKeeper
from truestep.components.user_code import refuse_general_library, user_code_failed

# These are known to be simulators that keep all their state in Python.
_RESTORABLE = ("lbforaging", "rware")


class TupleAsParallel:
    """Has the methods of a PettingZoo parallel environment. Its agents are agent_0 and so on.

    The reward is a list with a number for each agent, or one number for all. Each gets the info.
    """

    state = None

    def __init__(self, env: gymnasium.Env[Any, Any], name: str) -> None:
        seen, done = env.observation_space, env.action_space
        if not (isinstance(seen, spaces.Tuple) and isinstance(done, spaces.Tuple)) or (
            len(seen) != len(done)
        ):
            env.close()
            raise SetupError(
                f"env is a Gymnasium environment, but this recipe needs several agents: {name} "
                "must have Tuple spaces with an observation and an action for each"
            )
        self.env, self.render_mode = env, env.render_mode
        self.possible_agents = [f"agent_{index}" for index in range(len(done))]
        self.observation_space = self._by_agent(seen).__getitem__
        self.action_space = self._by_agent(done).__getitem__
        self.agents: list[str] = []
        if type(env.unwrapped).__module__.partition(".")[0] in _RESTORABLE:
            self._keeper = StateKeeper({"env": env})
            self.state_dict, self.load_state_dict = self._save, self._restore

    @property
    def unwrapped(self) -> "TupleAsParallel":
        return self

    def _by_agent(self, values: Any) -> dict[str, Any]:
        if len(values) != len(self.possible_agents):
            raise ValueError(f"it gave {len(values)} values for {len(self.possible_agents)} agents")
        return dict(zip(self.possible_agents, values, strict=True))

    def _for_each(self, values: Any) -> dict[str, Any]:
        if isinstance(values, Mapping) or np.ndim(values) == 0:
            return dict.fromkeys(self.possible_agents, values)
        return self._by_agent(values)

    def reset(self, seed: int | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
        observations, info = self.env.reset(seed=seed)
        self.agents = list(self.possible_agents)
        return self._by_agent(observations), self._for_each(info)

    def step(self, actions: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        joint = tuple(actions[agent] for agent in self.possible_agents)
        observations, rewards, terminated, truncated, info = self.env.step(joint)
        terminated, truncated = bool(np.all(terminated)), bool(np.all(truncated))
        if terminated or truncated:
            self.agents = []
        outcome = (rewards, terminated, truncated, info)
        return self._by_agent(observations), *map(self._for_each, outcome)

    def _save(self) -> dict[str, Any]:
        return {"env": self._keeper.save(), "agents": list(self.agents)}

    def _restore(self, state: Mapping[str, Any]) -> None:
        self._keeper.restore(state["env"])
        self.agents = list(state["agents"])

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


def is_gymnasium_id(source: object) -> bool:
    """As "module:Name-v0", or as "Name-v0" once that is registered."""
    if not isinstance(source, str) or ".py:" in source:
        return False
    module, _, name = source.rpartition(":")
    return not name.isidentifier() and (bool(module) or name in gymnasium.registry)


def make_by_id(source: str, kwargs: Mapping[str, Any]) -> gymnasium.Env[Any, Any]:
    if ":" in source:
        refuse_general_library(source, source.partition(":")[0])
    try:
        # The checker would complain of a list of rewards.
        return gymnasium.make(source, disable_env_checker=True, **kwargs)
    except Exception as error:
        raise user_code_failed(f"making {source}", error) from error
