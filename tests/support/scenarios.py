"""VMAS scenarios as a researcher would write them."""

import torch
from vmas.simulator.core import Agent, World
from vmas.simulator.scenario import BaseScenario
from vmas.simulator.utils import ScenarioUtils


def path(name):
    return f"{__file__}:{name}"


class Gather(BaseScenario):
    """Three agents are paid for being near the origin. The last may drop out at step `drop_at`."""

    def make_world(self, batch_dim, device, **kwargs):
        self.drop_at = kwargs.pop("drop_at", None)
        self.late_reward = kwargs.pop("late_reward", 0.0)
        self.constant_reward = kwargs.pop("constant_reward", None)
        self.ends = kwargs.pop("ends", None)
        self.unlike = kwargs.pop("unlike", False)
        ScenarioUtils.check_kwargs_consumed(kwargs)
        world = World(batch_dim, device)
        for index in range(3):
            world.add_agent(Agent(name=f"agent_{index}", collide=False))
        self.time = torch.zeros(batch_dim, device=device)
        return world

    def reset_world_at(self, env_index=None):
        for agent in self.world.agents:
            shape = (self.world.batch_dim, 2) if env_index is None else (2,)
            agent.set_pos(torch.rand(shape) * 2 - 1, batch_index=env_index)
        self.time[slice(None) if env_index is None else env_index] = 0

    def post_step(self):
        self.time += 1

    def observation(self, agent):
        extra = [agent.state.vel] if self.unlike and agent.name == "agent_1" else []
        return torch.cat([agent.state.pos, self.time[:, None], *extra], -1)

    def reward(self, agent):
        reward = -agent.state.pos.norm(dim=-1)
        if self.constant_reward is not None:
            reward = torch.full_like(reward, self.constant_reward)
        if self.drop_at is not None and agent.name == "agent_2":
            reward = torch.where(self.time > self.drop_at, self.late_reward, reward)
        return reward

    def done(self):
        return self.time >= torch.tensor(self.ends or torch.inf)

    def info(self, agent):
        info = {"distance": agent.state.pos.norm(dim=-1)}
        if self.drop_at is not None:
            info["active"] = (self.time < self.drop_at) | (agent.name != "agent_2")
        return info


class Hidden(Gather):
    """Its state has a number that no agent observes, and on which the reward depends."""

    def make_world(self, batch_dim, device, **kwargs):
        self.secret = torch.zeros(batch_dim, device=device)
        return super().make_world(batch_dim, device, **kwargs)

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        where = slice(None) if env_index is None else env_index
        self.secret[where] = torch.rand(self.secret[where].shape) * 2 - 1

    def reward(self, agent):
        return self.secret.clone()

    def state(self):
        return torch.stack([self.secret, self.time], -1)


class Race(BaseScenario):
    """Two sides push to the right, and at the fifth step the one that is ahead wins."""

    def make_world(self, batch_dim, device, **kwargs):
        world = World(batch_dim, device)
        for name in ("blue_0", "red_0"):
            world.add_agent(Agent(name=name, collide=False))
        self.time = torch.zeros(batch_dim, device=device)
        return world

    def reset_world_at(self, env_index=None):
        for agent in self.world.agents:
            shape = (self.world.batch_dim, 2) if env_index is None else (2,)
            agent.set_pos(torch.rand(shape) * 0.1, batch_index=env_index)
        self.time[slice(None) if env_index is None else env_index] = 0

    def post_step(self):
        self.time += 1

    def lead(self, agent):
        (other,) = (one for one in self.world.agents if one is not agent)
        return agent.state.pos[:, 0] - other.state.pos[:, 0]

    def observation(self, agent):
        return torch.stack([self.lead(agent), self.time / 5], -1)

    def reward(self, agent):
        return self.lead(agent).sign() * self.done()

    def done(self):
        return self.time >= 5

    def info(self, agent):
        return {"won": self.lead(agent) > 0}


def pushing(force):
    return lambda observation: torch.tensor([force, 0.0]).expand(len(observation), 2)


weak, fair, strong = pushing(0.0), pushing(0.3), pushing(0.6)
