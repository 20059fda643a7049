"""Small tasks for networks with memory or attention, and a way to look at what they learn from."""

import contextlib

import gymnasium
import numpy as np
import torch

import scenarios
from helpers import SMALL

# Ten steps per rollout, in sequences of four: the last of each environment is half padding.
RAGGED = SMALL | {
    "num_envs": 3,
    "frames_per_batch": 30,
    "sequence_length": 4,
    "memory": "gru",
    "memory_size": 5,
}
# The third agent drops out after three steps of an episode's seven.
TEAM = RAGGED | {
    "env": scenarios.path("Gather"),
    "env_kwargs": {"drop_at": 3},
    "max_episode_steps": 7,
    "normalize_observations": True,
}
ATTENTION = {"actor_network": "attention", "critic_network": "attention"}


def path(name):
    return f"{__file__}:{name}"


class Wander(gymnasium.Env):
    """Random observations and action masks, in episodes of random lengths."""

    observation_space = gymnasium.spaces.Box(-1, 1, (3,))
    action_space = gymnasium.spaces.Discrete(3, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe()

    def step(self, action):
        assert self.mask[action - 1]
        observation, info = self._observe()
        terminated, truncated = self.np_random.random(2) < 0.12
        return observation, float(action), terminated, truncated, info

    def _observe(self):
        self.mask = np.arange(3) != self.np_random.integers(3)
        return self.np_random.uniform(-1, 1, 3).astype(np.float32), {"action_mask": self.mask}


class Pictures(Wander):
    observation_space = gymnasium.spaces.Box(0, 255, (8, 8, 3), np.uint8)

    def _observe(self):
        return self.np_random.integers(256, size=(8, 8, 3), dtype=np.uint8), super()._observe()[1]


class PaddedSet(gymnasium.Env):
    """Up to five items, a mask, and a Tuple under a name that a batch cannot store as it is."""

    observation_space = gymnasium.spaces.Dict(
        items=gymnasium.spaces.Box(1000, 1001, (5, 2), np.float64),
        mask=gymnasium.spaces.MultiBinary(5),
        shape=gymnasium.spaces.Tuple([gymnasium.spaces.Discrete(3)]),
    )
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action[0]), False, False, {}


class Recall(gymnasium.Env):
    """Shows a bit, then nothing for three steps, and pays 1 if the last action repeats the bit."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit, self.time = int(self.np_random.integers(2)), 0
        return np.array([2 * self.bit - 1], np.float32), {}

    def step(self, action):
        self.time += 1
        done = self.time == 4
        return np.zeros(1, np.float32), float(done and action == self.bit), done, False, {}


class Filmed(gymnasium.Env):
    """Always shows the same, and pays the action, so only memory can change a reward."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 25}  # noqa: RUF012
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), float(action[0]), False, False, {}

    def render(self):
        return np.zeros((4, 4, 3), np.uint8)


def built(recipe, settings, **parts):
    return contextlib.closing(recipe.build(recipe.Config(**settings), **parts))


def staged(learner, batch):
    """The rows that a learner's stages make of a batch."""
    batch = batch.copy()
    for stage in learner.stages:
        batch = stage(batch)
    return batch


def gradient(module, loss):
    parameters = list(module.parameters())
    found = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return torch.cat([part.flatten() for part in found])
