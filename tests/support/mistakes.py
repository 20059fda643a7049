"""Mistakes that people make in scenarios and environments, each in a copy of a sound one."""

import itertools
import time

import gymnasium
import numpy as np
import torch
from vmas.simulator.core import Agent, World
from vmas.simulator.joints import Joint
from vmas.simulator.scenario import BaseScenario
from vmas.simulator.utils import ScenarioUtils

import pettingzoo_envs


class Sound(BaseScenario):
    """An agent is paid for being near a goal, and more so as time passes."""

    def make_world(self, batch_dim, device, **kwargs):
        ScenarioUtils.check_kwargs_consumed(kwargs)
        world = World(batch_dim, device)
        world.add_agent(Agent(name="agent_0"))
        self.goal, self.time = torch.zeros(batch_dim, 2), torch.zeros(batch_dim)
        return world

    def reset_world_at(self, env_index=None):
        self.start(slice(None) if env_index is None else env_index)

    def start(self, rows):
        self.goal[rows] = torch.rand_like(self.goal[rows])
        self.time[rows] = 0

    def post_step(self):
        self.time += 1

    def observation(self, agent):
        return self.goal - agent.state.pos

    def reward(self, agent):
        return -self.observation(agent).norm(dim=-1) * self.time


class FalsyIndex(Sound):
    def reset_world_at(self, env_index=None):
        self.start(env_index if env_index else slice(None))


class FalsyIndexWithJoint(FalsyIndex):
    """The note about joints must not hide the problem."""

    def make_world(self, batch_dim, device, **kwargs):
        world = World(batch_dim, device, substeps=2)
        for index in range(2):
            world.add_agent(Agent(name=f"agent_{index}"))
        world.add_joint(Joint(*world.agents, dist=0.5))
        self.goal, self.time = torch.zeros(batch_dim, 2), torch.zeros(batch_dim)
        return world

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.world.agents[0].set_pos(torch.tensor([0.4, 0.0]), env_index)


class IgnoresIndex(Sound):
    def reset_world_at(self, env_index=None):
        self.start(slice(None))


class SharedClock(Sound):
    def start(self, rows):
        super().start(rows)
        self.clock = 0

    def post_step(self):
        super().post_step()
        self.clock += 1

    def done(self):
        return torch.full((self.world.batch_dim,), self.clock > 500)


class KeepsTime(Sound):
    def start(self, rows):
        self.goal[rows] = torch.rand_like(self.goal[rows])


class KeepsTimeInOneWorld(KeepsTime):
    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        if env_index is None:
            self.time.zero_()


class CountsStepsAndKeepsTime(KeepsTimeInOneWorld):
    """The note about a harmless count must not hide the problem."""

    def make_world(self, batch_dim, device, **kwargs):
        self.steps = 0
        return super().make_world(batch_dim, device, **kwargs)

    def post_step(self):
        super().post_step()
        self.steps += 1


class MeanOverWorlds(Sound):
    def reward(self, agent):
        return super().reward(agent) - agent.state.vel.abs().mean()


class ReadsWorld0(Sound):
    def reward(self, agent):
        return -(self.goal - agent.state.pos[0]).norm(dim=-1)


class ReadsTheGoalOfWorld0(Sound):
    """No action shows this one, since the goals stand still."""

    def observation(self, agent):
        return self.goal[0] - agent.state.pos


class ResetReadsWorld0(Sound):
    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.time[slice(None) if env_index is None else env_index] = self.time[0].clone()


class ReplacesAllRows(Sound):
    """As in VMAS's ball_trajectory, the reset of one world lacks an index on the left."""

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.distance = self.goal[slice(None) if env_index is None else env_index].norm(dim=-1)

    def reward(self, agent):
        before, self.distance = self.distance, self.observation(agent).norm(dim=-1)
        return before - self.distance


class CountsInObservation(Sound):
    def post_step(self):
        pass

    def observation(self, agent):
        self.time += 1
        return super().observation(agent)


class CountsInBatches(CountsInObservation):
    batched_reset = True


class EditsInObservation(Sound):
    def observation(self, agent):
        position = agent.state.pos
        position -= self.goal
        return position


class CountsInInfo(Sound):
    def info(self, agent):
        self.time += 1
        return {}


class GrowsAHistory(Sound):
    def make_world(self, batch_dim, device, **kwargs):
        self.history = []
        return super().make_world(batch_dim, device, **kwargs)

    def observation(self, agent):
        self.history.append(agent.state.pos.clone())
        return sum(self.history[-5:])


class Ring:
    def __init__(self, worlds):
        self.rows, self.last = torch.zeros(5, worlds, 2), 0

    def add(self, row):
        self.last = (self.last + 1) % 5
        self.rows[self.last] = row


class KeepsARing(Sound):
    """No mistake: it reads only the newest entry of its history, and never the time of day."""

    AGE = 0

    def make_world(self, batch_dim, device, **kwargs):
        self.ring = Ring(batch_dim)
        return super().make_world(batch_dim, device, **kwargs)

    def start(self, rows):
        super().start(rows)
        self.began = time.time()

    def observation(self, agent):
        self.ring.add(agent.state.pos)
        return super().observation(agent)

    def reward(self, agent):
        self.began = time.time()
        return (agent.state.pos - self.ring.rows[self.ring.last - self.AGE]).norm(dim=-1)


class ReadsItsRing(KeepsARing):
    AGE = 1


class NoisySensor(Sound):
    """No mistake: its observation keeps a reading that nothing else depends on."""

    def observation(self, agent):
        self.reading = super().observation(agent) + torch.rand_like(self.goal)
        return self.reading


class OneStartForAll(Sound):
    def start(self, rows):
        super().start(rows)
        self.goal[rows] = torch.rand(2)


class OneGoalForAll(OneStartForAll):
    def start(self, rows):
        super().start(rows)
        position = self.world.agents[0].state.pos
        position[rows] = torch.rand_like(position[rows])


class NormWithoutDim(Sound):
    def reward(self, agent):
        return -self.observation(agent).norm()


class JoinsAlongWorlds(Sound):
    def observation(self, agent):
        return torch.cat([self.goal, agent.state.pos])


class DividesByZero(Sound):
    def observation(self, agent):
        return agent.state.vel / agent.state.vel.norm(dim=-1, keepdim=True)


class Squeezes(Sound):
    def observation(self, agent):
        return super().observation(agent).squeeze()


class UnseededGenerator(Sound):
    def start(self, rows):
        super().start(rows)
        self.goal[rows] += np.random.default_rng().random()


class SeedsEachReset(Sound):
    def start(self, rows):
        torch.manual_seed(0)
        super().start(rows)


class HidesState(Sound):
    def make_world(self, batch_dim, device, **kwargs):
        self.winds = itertools.count()
        return super().make_world(batch_dim, device, **kwargs)

    def post_step(self):
        self.time += next(self.winds)


class ShortStateDict(HidesState):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class UnsafeBatches(Sound):
    batched_reset = True

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        if env_index is None:
            self.scale = float(torch.rand(()))

    def reward(self, agent):
        return self.scale * super().reward(agent)


class IgnoresArguments(Sound):
    def make_world(self, batch_dim, device, **kwargs):
        return super().make_world(batch_dim, device)


class LeavesTorch(Sound):
    def reward(self, agent):
        return torch.tensor(np.tanh(super().reward(agent).numpy()))


GENERATOR, STARTS = np.random.default_rng(0), 0


class UsesGlobals(FalsyIndex):
    def start(self, rows):
        global STARTS
        STARTS += 1
        super().start(rows)
        self.goal[rows] += GENERATOR.random() + STARTS


class Walk(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-100, 100, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.draw()
        return np.array([0, self.place], np.float32), {}

    def draw(self):
        return self.np_random.random()

    def step(self, action):
        self.place += action
        return np.array([0, self.place], np.float32), self.place, False, False, {}


class WalksOut(Walk):
    observation_space = gymnasium.spaces.Box(-1, 1, (2,))


class DrawsGlobally(Walk):
    def draw(self):
        return np.random.rand()


class ReadsTheClock(Walk):
    def draw(self):
        return time.perf_counter_ns() % 9973 / 200


class KeepsItsClock(Walk):
    """Every episode but the first lasts one step."""

    time = 0

    def step(self, action):
        self.time += 1
        observation, reward, *_ = super().step(action)
        return observation, reward, False, self.time >= 3, {}


class OneSeedForAll(Walk):
    def reset(self, seed=None, options=None):
        return super().reset(seed=None if seed is None else 0)


class KeepsItsPrize(pettingzoo_envs.Doors):
    def step(self, actions):
        self.prize *= 0.9
        return super().step(actions)
