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
