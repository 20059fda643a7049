"""PettingZoo environments as a researcher would write them."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


def path(name):
    return f"{__file__}:{name}"


class Doors(ParallelEnv):
    """Each agent opens the door that it is shown, as often as it has keys, and then leaves.

    A right door pays 1. One wrong door is locked, and trying it is an error. The last agent joins
    after the first step. The best return of the group, a mean over its agents, is 2.
    """

    metadata = {"name": "doors", "render_modes": ["rgb_array"]}  # noqa: RUF012
    DOORS = 4

    def __init__(self, mask_in="info", render_mode=None):
        self.possible_agents = ["walker_0", "walker_1", "walker_2"]
        self.mask_in, self.render_mode, self.prize = mask_in, render_mode, 1.0
        self._seen = spaces.Box(0, 3, (self.DOORS + 1,))
        if mask_in == "observation":
            mask = spaces.MultiBinary(self.DOORS)
            self._seen = spaces.Dict(observation=self._seen, action_mask=mask)
        self._doors = spaces.Discrete(self.DOORS)
        self.np_random = np.random.default_rng()

    def observation_space(self, agent):
        return self._seen

    def action_space(self, agent):
        return self._doors

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        self.agents, self.time = self.possible_agents[:2], 0
        self.keys = dict(zip(self.possible_agents, self.np_random.permutation(3) + 1, strict=True))
        return self._show(self.agents)

    def _show(self, agents):
        self.right, self.locked, observations, infos = {}, {}, {}, {}
        for agent in agents:
            self.right[agent], self.locked[agent] = self.np_random.permutation(self.DOORS)[:2]
            seen = np.append(np.eye(self.DOORS)[self.right[agent]], self.keys[agent])
            mask = (np.arange(self.DOORS) != self.locked[agent]).astype(np.int8)
            observations[agent], infos[agent] = seen.astype(np.float32), {"keys": self.keys[agent]}
            if self.mask_in == "info":
                infos[agent]["action_mask"] = mask
            else:
                observations[agent] = {"observation": observations[agent], "action_mask": mask}
        return observations, infos

    def step(self, actions):
        assert set(actions) == set(self.agents), "an absent agent was sent an action"
        rewards = {}
        for agent, door in actions.items():
            assert door != self.locked[agent], "a locked door was tried"
            rewards[agent] = self.prize * float(door == self.right[agent])
            self.keys[agent] -= 1
        self.time += 1
        here = self.agents + (["walker_2"] if self.time == 1 else [])
        terminations = {agent: self.keys[agent] == 0 for agent in here}
        self.agents = [agent for agent in here if not terminations[agent]]
        observations, infos = self._show(here)
        rewards = dict.fromkeys(here, 0.0) | rewards
        return observations, rewards, terminations, dict.fromkeys(here, False), infos

    def state(self):
        parts = [
            np.append(np.arange(self.DOORS) == self.right.get(agent), self.keys[agent])
            for agent in self.possible_agents
        ]
        return np.concatenate(parts).astype(np.float32)

    def render(self):
        return np.full((16, 16, 3), 60 * self.time, np.uint8)


class SavedDoors(Doors):
    SAVED = ("agents", "time", "keys", "right", "locked")

    def state_dict(self):
        return {name: getattr(self, name) for name in self.SAVED}

    def load_state_dict(self, state):
        vars(self).update(state)


class ForgetfulDoors(SavedDoors):
    SAVED = ("agents", "keys", "right", "locked")


class Script(ParallelEnv):
    """At step 1 red_0 terminates and blue_0 joins, at 2 red_1 is truncated, and at 4 blue_0 is.

    An agent sees 10 times the step plus its number, and is paid the step.
    """

    metadata = {"name": "script"}  # noqa: RUF012
    ENDS = {"red_0": 1, "red_1": 2, "blue_0": 4}  # noqa: RUF012

    def __init__(self):
        self.possible_agents = list(self.ENDS)

    def observation_space(self, agent):
        return spaces.Box(0, 100, (1,))

    def action_space(self, agent):
        return spaces.Box(-1, 1, (2,)) if agent == "blue_0" else spaces.Discrete(3, start=1)

    def _observe(self, agents):
        number = self.possible_agents.index
        return {a: np.array([10 * self.time + number(a) + 1], np.float32) for a in agents}

    def reset(self, seed=None, options=None):
        self.agents, self.time = ["red_0", "red_1"], 0
        return self._observe(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(self.action_space(agent).contains(x) for agent, x in actions.items())
        self.time += 1
        here = self.agents + (["blue_0"] if self.time == 1 else [])
        self.agents = [agent for agent in here if self.ENDS[agent] > self.time]
        terminations = {a: a not in self.agents and a == "red_0" for a in here}
        truncations = {a: a not in self.agents and a != "red_0" for a in here}
        rewards, infos = dict.fromkeys(here, self.time), {a: {"time": self.time} for a in here}
        return self._observe(here), rewards, terminations, truncations, infos
