"""Environments in the forms that TorchRL's and Gymnasium's users bring."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from torchrl import envs

OBSERVATION = ["observation"]


def path(name):
    return f"{__file__}:{name}"


class Far(gymnasium.Env):
    """Observations near 1,000. Each reward depends on the exact action, and so on the input."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.place = 0, 1000 + 5 * self.np_random.normal(size=2)
        return self.place.copy(), {}

    def step(self, action):
        self.steps += 1
        self.place += self.np_random.normal(size=2)
        return self.place.copy(), 100 * float(action[0]), False, self.steps == 5, {}

    def render(self):
        return np.full((8, 8, 3), 40 * self.steps, np.uint8) if self.render_mode else None


def transformed(*transforms, **options):
    return envs.TransformedEnv(envs.GymWrapper(Far(**options)), envs.Compose(*transforms))


def normalized(render_mode=None):
    """As in TorchRL's PPO tutorial."""
    norm = envs.ObservationNorm(in_keys=OBSERVATION)
    env = transformed(norm, envs.DoubleToFloat(), envs.StepCounter(), render_mode=render_mode)
    env.transform[0].init_stats(num_iter=5, reduce_dim=0, cat_dim=0)
    return env


def running():
    return transformed(envs.VecNormV2(OBSERVATION, decay=1.0, eps=0.1), envs.DoubleToFloat())


def stacked():
    halved = envs.ObservationNorm(0.0, 2.0, in_keys=[], in_keys_inv=["action"])
    centred = envs.ObservationNorm(1000.0, 5.0, OBSERVATION, standard_normal=True)
    return transformed(centred, envs.CatFrames(3, -1, OBSERVATION), halved)


def running_over_a_batch(num_envs):
    batch = envs.SerialEnv(num_envs, lambda: envs.GymWrapper(Far()))
    return envs.TransformedEnv(batch, envs.VecNormV2(OBSERVATION, decay=1.0, eps=0.1))


def watched():
    """Keeps the observation as it was under "raw", and after `init_stats` under "fixed"."""
    env = transformed(
        envs.ObservationNorm(0.0, 1.0, OBSERVATION, ["raw"]),
        envs.ObservationNorm(in_keys=OBSERVATION, out_keys=["fixed"]),
    )
    env.transform[1].init_stats(num_iter=5)
    return env.append_transform(envs.VecNormV2(OBSERVATION, decay=1.0, eps=0.1))


class Smoothed(envs.Transform):
    def __init__(self):
        super().__init__(OBSERVATION, OBSERVATION)
        self.last = torch.zeros(())

    def _apply_transform(self, observation):
        self.last = (self.last + observation) / 2
        return self.last

    def _reset(self, tensordict, tensordict_reset):
        return self._call(tensordict_reset)


class Count(gymnasium.Env):
    """Counts from 0 to `length`, and pays 1 for each step."""

    observation_space = spaces.Box(0, 99, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, length):
        self.length, self.steps_taken = length, 0

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.float32([0]), {"paid": 0.0}

    def step(self, action):
        self.count += 1
        self.steps_taken += 1
        info = {"paid": 1.0, "pair": np.array([2, 3]), "more": {"deep": 4}, "word": "text"}
        return np.float32([self.count]), 1.0, self.count == self.length, False, info


class Opaque(VectorWrapper):
    """Hides what it wraps, so that it is treated as any third party's vector env is."""


def counters(num_envs, mode="NEXT_STEP", opaque=True):
    makers = [lambda length=3 + i: Count(length) for i in range(num_envs)]
    vector = SyncVectorEnv(makers, autoreset_mode=AutoresetMode[mode])
    return Opaque(vector) if opaque else vector


def native_cartpole(num_envs):
    return gymnasium.make_vec("CartPole-v1", num_envs, vectorization_mode="vector_entry_point")
