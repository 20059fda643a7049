"""Small tasks for the recipes that learn action values."""

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

SMALL_Q = {
    "compile": False,
    "hidden_sizes": (8,),
    "eval_episodes": 0,
    "checkpoint_every": 0,
    "preset": False,
    "num_envs": 4,
    "warmup_frames": 20,
    "frames_per_iteration": 20,
    "minibatch_size": 16,
    "updates_per_frame": 0.2,
}


class Forbidding(gymnasium.Env):
    """Numbers its actions from 5, forbids other ones at each step, and fails if one is taken."""

    observation_space = spaces.Box(0, 1, (4,))
    action_space = spaces.Discrete(4, start=5)

    def show(self):
        self.mask = self.np_random.permutation([1, 1, 0, 0]).astype(np.int8)
        return self.np_random.random(4, np.float32), {"action_mask": self.mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show()

    def step(self, action):
        assert self.mask[action - 5], "a forbidden action was taken"
        self.time += 1
        observation, info = self.show()
        return observation, float(action), self.np_random.random() < 0.1, self.time == 7, info


class Corridor(gymnasium.Env):
    """Three steps that pay 1 each. A second action would pay 100, and is never allowed."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return 0, {"action_mask": np.array([1, 0], np.int8)}

    def step(self, action):
        self.place += 1
        info = {"action_mask": np.array([1, 0], np.int8)}
        return self.place, 1.0 + 99 * action, self.place == 3, False, info


class TwoStepGame(ParallelEnv):
    """Of Rashid et al. (2018). The first agent picks the game of the second step."""

    metadata = {"name": "two_step"}  # noqa: RUF012
    possible_agents = ["agent_0", "agent_1"]  # noqa: RUF012
    payoffs = {1: [[7, 7], [7, 7]], 2: [[0, 1], [1, 8]]}  # noqa: RUF012
    observations, actions = spaces.Box(0, 1, (3,)), spaces.Discrete(2)

    def observation_space(self, agent):
        return self.observations

    def action_space(self, agent):
        return self.actions

    def for_all(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def show(self):
        return self.for_all(np.eye(3, dtype=np.float32)[self.game])

    def reset(self, seed=None, options=None):
        self.agents, self.game = list(self.possible_agents), 0
        return self.show(), self.for_all({})

    def step(self, actions):
        first, second = (int(actions[agent]) for agent in self.possible_agents)
        ends = self.game > 0
        reward = float(self.payoffs[self.game][first][second]) if ends else 0.0
        self.game = self.game or 1 + first
        self.agents = [] if ends else self.agents
        return self.show(), *map(self.for_all, (reward, ends, False, {}))


class SplitTwoStepGame(TwoStepGame):
    possible_agents = ["chooser_0", "partner_0"]  # noqa: RUF012


class Cue(TwoStepGame):
    """Each agent is shown a bit at the first step, and rewarded for giving it at the fourth."""

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        self.bits = dict(
            zip(self.agents, np.random.default_rng(seed).integers(2, size=2), strict=True)
        )
        return self.show(), self.for_all({})

    def show(self):
        signs = {agent: (2 * bit - 1) * (self.time == 0) for agent, bit in self.bits.items()}
        return {agent: np.float32([sign, self.time / 4, 0]) for agent, sign in signs.items()}

    def step(self, actions):
        self.time += 1
        ends = self.time == 4
        reward = ends * np.mean([actions[agent] == bit for agent, bit in self.bits.items()])
        self.agents = [] if ends else self.agents
        return self.show(), *map(self.for_all, (float(reward), ends, False, {}))


class Roles(TwoStepGame):
    """Both see the same, and are rewarded only for different actions."""

    def step(self, actions):
        self.agents, reward = [], float(len(set(map(int, actions.values()))) == 2)
        return self.show(), *map(self.for_all, (reward, True, False, {}))
