"""Small environments with known right answers. Tests name them as `toys.py:Name` too."""

import os
import signal

import gymnasium
import numpy as np
from gymnasium import spaces


def path(name):
    return f"{__file__}:{name}"


class Counter(gymnasium.Env):
    """Observes its step count and pays 1. Episodes take `length` steps."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=5, truncate=False, action_space=None):
        self.length, self.truncate, self.actions, self.closed = length, truncate, [], False
        self.action_space = action_space or self.action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.actions.append(action)
        self.count += 1
        over = self.count == self.length
        info = {"count": self.count, "text": "not a number"}
        observation = np.array([self.count], np.float32)
        return observation, 1.0, over and not self.truncate, over and self.truncate, info

    def close(self):
        self.closed = True


class Drift(gymnasium.Env):
    """`next_obs - obs = action`, plus a steady drift. It pays for staying near the origin."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, drift=0.0, bound=2.0, length=20):
        self.action_space = spaces.Box(-bound, bound, (2,))
        self.drift, self.length, self.offset = drift, length, 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.count = self.np_random.normal(size=2), 0
        return self.position + self.offset, {}

    def step(self, action):
        self.position = self.position + action
        self.offset += self.drift
        self.count += 1
        reward = -float(np.abs(self.position).sum())
        return self.position + self.offset, reward, False, self.count == self.length, {}


class SavedDrift(Drift):
    def state_dict(self):
        return {"position": self.position, "count": self.count, "offset": self.offset}

    def load_state_dict(self, state):
        vars(self).update(state)


class Faulty(Counter):
    """Goes wrong at its `at`-th step, in the way that `fault` names."""

    def __init__(self, fault, at=3, rank=None):
        super().__init__()
        self.fault, self.at, self.total = fault, at, 0
        self.armed = rank is None or os.environ.get("RANK") == str(rank)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.total += 1
        fault = self.fault if self.total == self.at and self.armed else None
        if fault == "raise":
            raise RuntimeError("the motor burnt out")
        if fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "old":
            return observation, reward, False, {}
        if fault == "nan":
            observation = observation * np.nan
        if fault == "shape":
            observation = np.zeros(3, np.float32)
        return observation, {"nan reward": np.nan, "two rewards": [1, 2]}.get(fault, reward), *rest


class Sampler(gymnasium.Env):
    """Observes random samples of any space, and insists on actions from its own."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), (action, self.action_space)
        return self.observation_space.sample(), self.np_random.normal(), False, False, {}


class Quiz(gymnasium.Env):
    """One step: a hidden bit is shown by `show`, and `answer` must read it back from the action."""

    def __init__(self, observation_space, show, action_space, answer):
        self.observation_space, self.action_space = observation_space, action_space
        self.show, self.answer = show, answer

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit = int(self.np_random.integers(2))
        return self.show(self.bit), {}

    def step(self, action):
        return self.show(self.bit), float(self.answer(action, self.bit)), True, False, {}


class Masked(gymnasium.Env):
    """Allows two of four actions, and raises on the others."""

    action_space = spaces.Discrete(4)

    def __init__(self, in_observation=False):
        self.in_observation = in_observation
        self.observation_space = spaces.Box(0, 1, (2,))
        if in_observation:
            entries = {"x": self.observation_space, "action_mask": spaces.MultiBinary(4)}
            self.observation_space = spaces.Dict(entries)

    def _observe(self):
        self.mask = self.np_random.permutation(np.array([1, 1, 0, 0], np.int8))
        x = self.np_random.random(2, np.float32)
        if self.in_observation:
            return {"x": x, "action_mask": self.mask}, {}
        return x, {"action_mask": self.mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe()

    def step(self, action):
        assert self.mask[action]
        observation, info = self._observe()
        return observation, float(action), self.np_random.random() < 0.2, False, info
