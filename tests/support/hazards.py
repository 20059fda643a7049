"""Scenarios written to break the tracing of a step. A `# here` marks the line to be named."""

import array
import dataclasses
import functools
import itertools
import multiprocessing
import random
import time
import weakref
from collections import OrderedDict, deque
from pathlib import Path

import numpy as np
import torch
from torch import nn
from vmas.simulator.core import Agent, Landmark, Line, Sphere, World
from vmas.simulator.scenario import BaseScenario

SETTINGS = {"scale": 1.0}
steps_taken = 0


class Pair(BaseScenario):
    """Two agents that are paid for being near the origin, plus `extra()`."""

    batched_reset = True
    spread = 1.0

    def make_world(self, batch_dim, device, **kwargs):
        world = World(batch_dim, device)
        for index in range(2):
            world.add_agent(Agent(name=f"agent_{index}", shape=Sphere(0.05)))
        self.time = torch.zeros(batch_dim, device=device)
        self.prepare(world)
        return world

    def prepare(self, world):
        pass

    def reset_world_at(self, env_index=None):
        for agent in self.world.agents:
            shape = (self.world.batch_dim, 2) if env_index is None else (2,)
            agent.set_pos((torch.rand(shape) * 2 - 1) * self.spread, batch_index=env_index)
        self.time[slice(None) if env_index is None else env_index] = 0

    def post_step(self):
        self.time += 1

    def observation(self, agent):
        return torch.cat([agent.state.pos, agent.state.vel], -1)

    def reward(self, agent):
        return self.extra(agent) - agent.state.pos.norm(dim=-1)

    def extra(self, agent):
        return 0


class Counter(Pair):
    """The counter has no effect until long after the step was first traced."""

    def prepare(self, world):
        self.count = 0

    def extra(self, agent):
        self.count += 1  # here
        return float(self.count > 20)


class GlobalCounter(Pair):
    def prepare(self, world):
        global steps_taken
        steps_taken = 0

    def extra(self, agent):
        global steps_taken
        steps_taken += 1  # here
        return float(steps_taken > 20)


class ClosureCounter(Pair):
    def prepare(self, world):
        count = 0

        def tick():
            nonlocal count
            count += 1  # here
            return count

        self.tick = tick

    def extra(self, agent):
        return float(self.tick() > 20)


class ArrayCounter(Pair):
    def prepare(self, world):
        self.counts = np.zeros(1)

    def extra(self, agent):
        self.counts[0] += 1  # here
        return float(self.counts[0] > 20)


class IteratorCounter(Pair):
    def prepare(self, world):
        self.ticks = itertools.count()

    def extra(self, agent):
        return float(next(self.ticks) > 20)  # here


class GrowingList(Pair):
    def prepare(self, world):
        self.history = []

    def extra(self, agent):
        self.history.append(agent.state.pos)  # here
        return float(len(self.history) > 20)


class Flag(Pair):
    def prepare(self, world):
        self.late = False

    def extra(self, agent):
        if (self.time >= 6).any():
            self.late = True  # here
        return float(self.late)


class PythonRandom(Pair):
    def extra(self, agent):
        return float(random.random() < 0.1)  # here


class NumpyRandom(Pair):
    def extra(self, agent):
        return float(np.random.rand() < 0.1)  # here


class OwnGenerator(Pair):
    def prepare(self, world):
        self.generator = np.random.default_rng(0)

    def extra(self, agent):
        return float(self.generator.random() < 0.1)  # here


class RareRandom(Pair):
    def extra(self, agent):
        if (self.time == 7).any():
            return random.random()  # here
        return 0


class Clock(Pair):
    def extra(self, agent):
        return float(time.time() < 0)  # here


class ChangingNumber(Pair):
    def extra(self, agent):
        return agent.state.pos[0, 0].item()  # here


class ThroughNumpy(Pair):
    def extra(self, agent):
        return torch.from_numpy(agent.state.pos.numpy().sum(-1))  # here


class VaryingShape(Pair):
    def extra(self, agent):
        return agent.state.pos[agent.state.pos > 0].sum()  # here


class UnknownOperator(Pair):
    def extra(self, agent):
        return torch.lgamma(self.time)  # here


class SharedMemory(Pair):
    def prepare(self, world):
        self.both = torch.zeros(world.batch_dim, 2)
        self.left = self.both[:, 0]

    def extra(self, agent):
        self.left += 1  # here
        return self.both.sum(-1)


class NewMemory(Pair):
    def extra(self, agent):
        self.time.data = self.time + 1e-4  # here
        return 0


class Sparse(Pair):
    def prepare(self, world):
        self.links = torch.eye(2).to_sparse()


class Network(Pair):
    """A queue of past positions, read by a module."""

    def prepare(self, world):
        self.network = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1))
        self.past = deque([torch.zeros(world.batch_dim, 2)] * 2, maxlen=2)

    def extra(self, agent):
        self.past.append(agent.state.pos)
        with torch.no_grad():
            return self.network(torch.cat(list(self.past), -1))[:, 0]


class Branch(Pair):
    def extra(self, agent):
        if (self.time % 5 == 4).any():
            return torch.rand(self.world.batch_dim)
        return 0


class TorchRandom(Pair):
    def extra(self, agent):
        noise = torch.zeros_like(self.time).uniform_(-1, 1) + torch.randn_like(self.time)
        return noise + torch.randint(5, self.time.shape)


class TwoNames(Pair):
    """One tensor under two names, a view that outlives its step, and a tensor in a tuple."""

    def prepare(self, world):
        self.total = self.same = torch.zeros(world.batch_dim)
        self.earlier = torch.zeros(world.batch_dim)
        self.kept = (torch.zeros(world.batch_dim),)

    def pre_step(self):
        self.earlier = self.world.agents[0].state.pos[:, 1]

    def extra(self, agent):
        self.total += 1
        self.kept[0].add_(self.earlier)
        return self.same + self.kept[0]


class TensorInList(Pair):
    def extra(self, agent):
        return torch.tensor([self.time[0], 1.0]).sum()


class NearnessPenalty(Pair):
    """The penalty reaches further than the test for nearness that it sits behind."""

    def post_step(self):
        super().post_step()
        first, second = self.world.agents
        second.state.pos = first.state.pos + torch.where(self.time % 2 == 0, 0.01, 0.3)[:, None]

    def extra(self, agent):
        penalty = torch.zeros(self.world.batch_dim)
        if self.world.collides(*self.world.agents):
            distance = self.world.get_distance(*self.world.agents)
            penalty[distance < 1] -= 1
        return penalty


class NearnessInPython(NearnessPenalty):
    def extra(self, agent):
        penalty = 0
        if self.world.collides(*self.world.agents):
            penalty -= 1
        return penalty


class BeyondTheEnd(Pair):
    """A line pushes an agent that lies just beyond its end only if they count as near."""

    def prepare(self, world):
        world.add_landmark(Landmark("line", collide=True, shape=Line(1.0)))

    def pre_step(self):
        gap = torch.where(self.time % 2 == 0, 0.003, -0.003)
        self.world.agents[0].state.pos = torch.stack([0.55 + gap, 0 * gap], -1)


class Curriculum(Pair):
    """Reads what a test sets from outside."""

    bonus, limit, mode = 0.0, 0.1, "near"

    def extra(self, agent):
        extra = torch.full((self.world.batch_dim,), -self.bonus) * SETTINGS["scale"]
        extra[agent.state.pos[:, 0] > 0] += 3 * self.bonus
        if self.limit > 0.3 or self.mode == "far":
            extra += 10
        return extra


class EpisodeCounter(Pair):
    """Each start depends on the world's own past, so none can be made ahead."""

    def prepare(self, world):
        self.distance = torch.zeros(world.batch_dim)

    def post_step(self):
        self.distance = self.distance + 1

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.world.agents[0].state.pos[:, 0] = self.distance


@dataclasses.dataclass(eq=False, repr=False)
class Box:
    content: float = 0.0


class Level(Pair):
    """Pays a level that `raise_level` changes from outside. Each subclass keeps it elsewhere."""

    def prepare(self, world):
        self.box = Box()

    def raise_level(self):
        self.box.content = 5.0


class AsDict(Level):
    def extra(self, agent):
        return sum(dataclasses.asdict(self.box).values())


class AsTuple(Level):
    def extra(self, agent):
        return sum(dataclasses.astuple(self.box))


class DictOrder(Level):
    def prepare(self, world):
        self.levels = OrderedDict(easy=0.0, hard=5.0)

    def raise_level(self):
        self.levels.move_to_end("easy")

    def extra(self, agent):
        return next(iter(self.levels.values()))


class SetOfAgents(Level):
    def prepare(self, world):
        self.team = set(world.agents)

    def raise_level(self):
        self.world.agents[0].mass = 5.0

    def extra(self, agent):
        return sum(member.mass for member in self.team)


class SharedValue(Level):
    def prepare(self, world):
        self.level = multiprocessing.Value("d", 0.0, lock=False)

    def raise_level(self):
        self.level.value = 5.0

    def extra(self, agent):
        return self.level.value


class ArrayArray(Level):
    def prepare(self, world):
        self.level = array.array("d", [0.0])

    def raise_level(self):
        self.level[0] = 5.0

    def extra(self, agent):
        return self.level[0]


class WeakRef(Level):
    def prepare(self, world):
        self.box = Box()
        self.level = weakref.ref(self.box)

    def extra(self, agent):
        return self.level().content


class CachedLevel(Level):
    def prepare(self, world):
        self.box = Box()
        self.level = functools.cache(lambda: self.box.content)

    def raise_level(self):
        super().raise_level()
        self.level.cache_clear()

    def extra(self, agent):
        return self.level()


class SetOfObjects(Level):
    def prepare(self, world):
        self.box = Box()
        self.level = {self.box}

    def extra(self, agent):
        return sum(box.content for box in self.level)


class ArrayOfObjects(SetOfObjects):
    def prepare(self, world):
        self.box = Box()
        self.level = np.array([self.box])


class TensorInSet(Pair):
    """A step that is taken back and repeated would count twice."""

    def prepare(self, world):
        self.counts = {Box(torch.zeros(world.batch_dim))}

    def extra(self, agent):
        (box,) = self.counts  # here
        box.content += 1
        return box.content


class Decay(Pair):
    """The write changes nothing while the rate is 1."""

    bonus, rate = 1.0, 1.0

    def extra(self, agent):
        self.bonus *= self.rate  # here
        return self.bonus


class LevelByAssignment(Pair):
    """Each episode pays the level that its reset found."""

    def prepare(self, world):
        self.level = torch.zeros(world.batch_dim)
        self.episode_level = torch.zeros(world.batch_dim)

    def raise_level(self):
        self.level = self.level + 5

    def read_level(self):
        return self.level

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.episode_level = self.read_level()


class LevelByTo(LevelByAssignment):
    def read_level(self):
        return self.level.to(self.world.device)


class LastLength(LevelByAssignment):
    def raise_level(self):
        self.level = torch.full_like(self.level, 5.0)

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.level = torch.zeros_like(self.level)


class LevelInFile(LevelByAssignment):
    def prepare(self, world):
        super().prepare(world)
        Path("level.txt").write_text("0")

    def raise_level(self):
        Path("level.txt").write_text("5")

    def read_level(self):
        random.random()  # A draw is harmless, and must not hide the call after it.
        return torch.full_like(self.time, float(Path("level.txt").read_text()))


class LevelInSharedValue(LevelByAssignment):
    def prepare(self, world):
        super().prepare(world)
        self.shared = multiprocessing.Value("d", 0.0)

    def raise_level(self):
        self.shared.value = 5.0

    def read_level(self):
        return torch.full_like(self.time, self.shared.value)
