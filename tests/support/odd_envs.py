"""Environments and wrappers that keep state in odd places, and ways to compare their runs.

This module imports no torch, so that a worker which runs one of them starts without it.
"""

import collections
import dataclasses
import enum
import itertools
import multiprocessing
import pickle
import random
import sys

import gymnasium
import numpy as np
from gymnasium import spaces


def stored(state):
    """The state as it comes back from a checkpoint, which can hold only these types."""
    for value in contents(state):
        plain = type(value) in (type(None), bool, int, float, str, bytes, list, tuple, set, dict)
        assert plain or is_array(value), type(value)
    return pickle.loads(pickle.dumps(state))


def is_array(value):
    return isinstance(value, np.ndarray | np.generic) or type(value).__name__ == "Tensor"


def contents(value):
    yield value
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple | set):
        for item in value:
            yield from contents(item)


def play(envs, steps, seed=0):
    """Everything that the envs return under seeded random actions, as nested lists."""
    import torch

    seen = []
    for step in range(steps):
        torch.manual_seed(1000 * seed + step)
        result = envs.advance(envs.full_action_spec.rand())
        seen.append(_as_lists(result))
        if result["done"].any():
            seen.append(_as_lists(envs.restart(result["done"][:, 0])))
    return seen


def _as_lists(tree):
    return {k: _as_lists(v) for k, v in tree.items()} if isinstance(tree, dict) else tree.tolist()


def resumed(make, before, after=30, make_again=None):
    """Whether envs restored after `before` steps go on like the saved ones, and what they miss."""
    whole = make()
    whole.restart()
    play(whole, before)
    state = stored(whole.save_simulators())
    expected = play(whole, after, seed=1)
    whole.close()
    second = (make_again or make)()
    try:
        second.restore_simulators(state)
        return play(second, after, seed=1) == expected, second.unrestored
    finally:
        second.close()


class Walk(gymnasium.Env):
    """A noisy walk in episodes of 7 steps."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.count = self.np_random.normal(size=2), 0
        return self.position, {}

    def step(self, action):
        self.position = self.position + action + self.np_random.normal(size=2)
        self.count += 1
        return self.position, float(self.position.sum()), self.count == 7, False, {}


class SavedWalk(Walk):
    def state_dict(self):
        return {"position": self.position, "count": self.count}

    def load_state_dict(self, state):
        self.position, self.count = state["position"], state["count"]


class Mood(enum.Enum):
    CALM, ANGRY = 1, 2


@dataclasses.dataclass(frozen=True)
class Level:
    bonus: float


class Slotted:
    __slots__ = ("total",)


Pair = collections.namedtuple("Pair", "first second")
LEVELS = [Level(1.0), Level(2.0), Level(4.0)]


def counter():
    count = 0

    def following():
        nonlocal count
        count += 1
        return count

    return following


class Hoarder(gymnasium.Wrapper):
    """Its rewards depend on state of many kinds, which it carries from episode to episode."""

    def __init__(self, env):
        super().__init__(env)
        self.visits, self.seen = collections.Counter(), set()
        self.by_level = collections.defaultdict(list)
        self.mood, self.slotted, self.following = Mood.CALM, Slotted(), counter()
        self.slotted.total = 0.0
        self.buffer, self.lazy = np.zeros(6), None
        self.rng = np.random.default_rng()
        self.bonus = self.small

    def small(self):
        return 0.5

    def large(self):
        return 5.0

    def reset(self, **options):
        self.level = LEVELS[self.rng.integers(3)]
        self.mood = Mood(self.rng.integers(1, 3))
        self.bonus = self.large if self.rng.random() < 0.5 else self.small
        self.window = self.buffer[self.rng.integers(3) :][:3]
        self.episodes = getattr(self, "episodes", 0) + 1
        return super().reset(**options)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        cell = tuple(np.sign(observation).astype(np.int64))
        self.visits[cell] += 1
        self.seen.add(round(float(observation[0]), 1))
        self.by_level[self.level].append(reward)
        self.slotted.total += self.level.bonus
        self.buffer += np.arange(6)
        self.lazy = self.lazy or Pair(random.Random(1), collections.deque(maxlen=3))
        self.lazy.second.append(self.lazy.first.random())
        parts = [self.visits[cell], len(self.seen), len(self.by_level[self.level]), self.episodes]
        parts += [self.slotted.total, self.mood.value, self.following(), self.bonus()]
        return observation, reward + sum([*parts, *self.window, *self.lazy.second]) / 7, *rest


class Curriculum(gymnasium.Wrapper):
    def reset(self, **options):
        self.unwrapped.gravity *= 1.1
        return super().reset(**options)


class OwnTotal(gymnasium.RewardWrapper):
    """Its state_dict covers itself, and not the environment inside."""

    total = 0.0

    def reward(self, reward):
        self.total += reward
        return self.total

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Ticker(gymnasium.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.ticks = itertools.count()

    def reward(self, reward):
        return next(self.ticks)


class Chancy(Walk):
    """Observes every source of chance, as drawn when it was made and as drawn now."""

    observation_space = spaces.Box(-np.inf, np.inf, (12,), np.float64)

    def __init__(self, worker=False):
        self.worker, self.action_space = worker, spaces.Box(-1, 1, (2,))
        self.first = self.draw()

    def draw(self):
        drawn = [0] * 6
        if hasattr(self, "first"):
            own = self.action_space, self.observation_space
            drawn[:3] = self.np_random.random(), *(space.sample()[0] for space in own)
        if self.worker:
            import torch

            drawn[3:] = np.random.rand(), random.random(), torch.rand(())
        return drawn

    def reset(self, **options):
        super().reset(**options)
        return np.array([*self.first, *self.draw()], float), {}

    def step(self, action):
        return np.array([*self.first, *self.draw()], float), *super().step(action)[1:]


class SavedChancy(Chancy, SavedWalk):
    pass


class Quits(Walk):
    def __init__(self, where):
        self.where = where
        if where == "making" or (where == "worker" and multiprocessing.parent_process()):
            sys.exit()

    def reset(self, **options):
        return sys.exit() if self.where == "reset" else super().reset(**options)

    def step(self, action):
        sys.exit(0)
