"""A task whose observations are mostly noise that the agent cannot control."""

import gymnasium
import numpy as np


class NoisyCartPole(gymnasium.ObservationWrapper):
    """CartPole-v1's four numbers, followed by Gaussian noise that is drawn anew at every step."""

    def __init__(self, noise: int = 124) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4 + noise,))
        self._noise = noise

    def observation(self, observation: np.ndarray) -> np.ndarray:
        noise = self.np_random.standard_normal(self._noise, np.float32)
        return np.concatenate([observation, noise])
