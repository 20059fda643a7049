"""Small tasks with one right answer, on which a careless default learns or reports another."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from tensordict import TensorDict
from torchrl import data, envs
from vmas.simulator.core import Agent, Landmark, World
from vmas.simulator.scenario import BaseScenario


def path(name):
    return f"{__file__}:{name}"


class Game(ParallelEnv):
    """Two agents that see a constant. A subclass says who is there and what they get."""

    metadata = {"name": "game"}  # noqa: RUF012
    possible_agents = ("agent_0", "agent_1")
    observations, actions, steps = spaces.Box(0, 1, (1,)), spaces.Discrete(2), 4

    def observation_space(self, agent):
        return self.observations

    def action_space(self, agent):
        return self.actions

    def show(self, agents):
        return {agent: np.full(1, self.time / self.steps, np.float32) for agent in agents}

    def reset(self, seed=None, options=None):
        self.time = 0
        self.agents = self.present({})
        return self.show(self.agents), {agent: {} for agent in self.agents}

    def present(self, actions):
        return list(self.possible_agents)

    def step(self, actions):
        self.time += 1
        self.agents = self.present(actions) if self.time < self.steps else []
        here = dict.fromkeys([*actions, *self.agents])
        ends = {agent: agent not in self.agents for agent in here}
        infos = {agent: {} for agent in here}
        return self.show(here), self.rewards(), ends, dict.fromkeys(here, False), infos


class PrizeAfterLeaving(Game):
    def present(self, actions):
        return list(self.possible_agents[: 2 if self.time < 2 else 1])

    def rewards(self):
        return dict.fromkeys(self.possible_agents, 10.0 * (self.time == self.steps))


class PrizeOnJoining(Game):
    def present(self, actions):
        return list(self.possible_agents[: 1 if self.time < 2 else 2])

    def rewards(self):
        return {"agent_0": 0.0, "agent_1": 6.0 * (self.time == 2)}


class LongGame(Game):
    steps = 150

    def rewards(self):
        return dict.fromkeys(self.possible_agents, float(self.time == self.steps))


class LargeState(LongGame):
    def state(self):
        return np.zeros(1000, np.float32)


class StateAsAttribute(LongGame):
    """As the rock-paper-scissors of PettingZoo's tutorial, whose `state` is no method."""

    observations = spaces.Discrete(4)

    def show(self, agents):
        self.state = dict.fromkeys(agents, np.array(3))
        return self.state


class DropOut(BaseScenario):
    """Five steps that cost 0.2 each, or 1 once an agent has dropped out by pushing to the right.

    Agents cannot see who has dropped out.
    """

    def make_world(self, batch_dim, device, **kwargs):
        world = World(batch_dim, device)
        for index in range(2):
            world.add_agent(Agent(name=f"agent_{index}", collide=False))
        self.time, self.out = torch.zeros(batch_dim), torch.zeros(batch_dim, dtype=torch.bool)
        return world

    def reset_world_at(self, env_index=None):
        worlds = slice(None) if env_index is None else env_index
        self.time[worlds], self.out[worlds] = 0, False

    def post_step(self):
        self.cost = torch.where(self.out, 1.0, 0.2)
        self.time += 1
        self.out |= self.world.agents[0].action.u[:, 0] > 0

    def observation(self, agent):
        return torch.stack([self.time / 5, torch.full_like(self.time, agent.name == "agent_0")], -1)

    def reward(self, agent):
        return -self.cost

    def done(self):
        return self.time >= 5

    def info(self, agent):
        return {"active": ~self.out | (agent.name != "agent_0")}


class Nap(DropOut):
    """Every step gives 1. The first agent is inactive for the second of four."""

    def reward(self, agent):
        return torch.ones_like(self.time)

    def done(self):
        return self.time >= 4

    def info(self, agent):
        return {"active": (self.time != 1) | (agent.name != "agent_0")}


class Alias(BaseScenario):
    """`spot` is the goal's position itself, or a view of it. Worlds end at different times."""

    def make_world(self, batch_dim, device, **kwargs):
        self.batched_reset, self.is_view = kwargs.pop("together"), kwargs.pop("view")
        world = World(batch_dim, device)
        world.add_agent(Agent(name="agent_0", collide=False))
        self.goal = Landmark(name="goal", collide=False)
        world.add_landmark(self.goal)
        self.time = torch.zeros(batch_dim)
        return world

    def reset_world_at(self, env_index=None):
        shape = (self.world.batch_dim, 2) if env_index is None else (2,)
        self.goal.set_pos(torch.rand(shape), batch_index=env_index)
        self.spot = self.goal.state.pos[:, :1] if self.is_view else self.goal.state.pos
        self.time[slice(None) if env_index is None else env_index] = 0

    def post_step(self):
        self.time += 1
        self.goal.state.pos.add_(0.01)

    def observation(self, agent):
        return torch.cat([self.spot[:, :1], self.goal.state.pos[:, :1]], -1)

    def reward(self, agent):
        return self.time * 0

    def done(self):
        return self.time >= 2 + torch.arange(len(self.time))


class Bandit(gymnasium.Env):
    """The first arm gives 2, and the second 60 one time in ten."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        reward = 60.0 * (self.np_random.random() < 0.1) if action else 2.0
        return np.ones(1, np.float32), reward, True, False, {}


class FarFromZero(gymnasium.Env):
    """Say whether the observation is 1e9 or 1e9 + 1."""

    action_space = spaces.Discrete(2)

    def __init__(self, dtype="float64"):
        self.observation_space = spaces.Box(0, 2e9, (1,), np.dtype(dtype))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return np.array([10**9 + self.cue], self.observation_space.dtype), {}

    def step(self, action):
        seen = np.array([10**9 + self.cue], self.observation_space.dtype)
        return seen, float(action == self.cue), True, False, {}


class Steps(gymnasium.Env):
    """Each step gives 1, or with `remembers` the number of episodes that this copy has begun."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)
    all_steps = 0

    def __init__(self, length=5, remembers=False):
        self.length, self.remembers, self.episodes = length, remembers, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.episodes = 0, self.episodes + 1
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        Steps.all_steps += 1
        reward = self.episodes if self.remembers else 1
        return np.zeros(1, np.float32), reward, self.time >= self.length, False, {}

    def state_dict(self):
        return {"time": self.time, "episodes": self.episodes}

    def load_state_dict(self, state):
        vars(self).update(state)


class Native(envs.EnvBase):
    """Written for TorchRL itself. It ends after `steps`, and then gives 1."""

    def __init__(self, steps=3, goal=False, agents=None):
        super().__init__()
        self.steps, self.group = steps, ("agents",) if agents else ()
        shape = (agents,) if agents else ()

        def own(**entries):
            specs = data.Composite(entries, shape=shape)
            return data.Composite(agents=specs) if agents else specs

        seen = {name: data.Unbounded((*shape, 1)) for name in ["observation", *["goal"] * goal]}
        specs = own(**seen)
        if agents:
            specs["state"] = data.Unbounded((7,))
        self.observation_spec = specs
        self.full_action_spec = own(action=data.Categorical(2, shape))
        self.full_reward_spec = own(reward=data.Unbounded((*shape, 1)))

    def _reset(self, tensordict=None):
        self.time = 0
        return self.observation_spec.one().update(self.full_done_spec.zero())

    def _step(self, tensordict):
        self.time += 1
        done = torch.tensor([self.time >= self.steps])
        rewards = self.full_reward_spec.one() * float(done)
        return self.observation_spec.one().update(rewards).update(TensorDict(done=done))

    def _set_seed(self, seed):
        pass
