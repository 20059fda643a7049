"""The environment of the stored run `images`."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Pixels(gymnasium.Env):
    """Pays for telling a bright picture from a dark one."""

    observation_space = spaces.Box(0, 255, (8, 8, 1), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.show(), {}

    def show(self):
        self.bright = int(self.np_random.integers(2))
        return self.np_random.integers(0, 100, (8, 8, 1), np.uint8) + 150 * np.uint8(self.bright)

    def step(self, action):
        reward = float(action == self.bright)
        return self.show(), reward, False, False, {}

    def state_dict(self):
        return {"bright": self.bright}

    def load_state_dict(self, state):
        self.bright = state["bright"]
