"""The environments of the stored runs."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from torchrl import envs
from vmas.simulator.core import Agent, World
from vmas.simulator.scenario import BaseScenario


def normalized():
    base = envs.GymWrapper(gymnasium.make("CartPole-v1"), categorical_action_encoding=True)
    return envs.TransformedEnv(base, envs.VecNormV2(in_keys=["observation"], decay=0.99))


def stand_still(observation):
    return torch.zeros(len(observation), 2)


class Tire(BaseScenario):
    """Agents are rewarded near the origin. The last is inactive from step 4, and worlds end early."""

    batched_reset = True

    def make_world(self, batch_dim, device, **kwargs):
        world = World(batch_dim, device)
        for index in range(2):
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
        return torch.cat([agent.state.pos, self.time[:, None]], -1)

    def reward(self, agent):
        return -agent.state.pos.norm(dim=-1)

    def done(self):
        return self.time >= 7 + 3 * self.world.agents[0].state.pos[:, 0]

    def info(self, agent):
        return {"active": (self.time < 4) | (agent.name == "agent_0")}


class Relay(ParallelEnv):
    """Each runner names the number that it sees. One leaves after 3 steps, and the other after 7."""

    metadata = {"name": "relay"}  # noqa: RUF012
    possible_agents = ("runner_0", "runner_1")

    def observation_space(self, agent):
        return spaces.Discrete(3)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.np_random = np.random.default_rng(seed)
        self.agents, self.time = list(self.possible_agents), 0
        return self._show(self.agents), {agent: {} for agent in self.agents}

    def _show(self, agents):
        self.shown = {agent: int(self.np_random.integers(3)) for agent in agents}
        return dict(self.shown)

    def step(self, actions):
        self.time += 1
        rewards = {agent: float(action == self.shown[agent]) for agent, action in actions.items()}
        ends = {agent: self.time >= (3 if agent == "runner_0" else 7) for agent in actions}
        self.agents = [agent for agent in actions if not ends[agent]]
        infos = {agent: {} for agent in actions}
        return self._show(actions), rewards, ends, dict.fromkeys(actions, False), infos

    def state_dict(self):
        return {"agents": list(self.agents), "time": self.time, "shown": dict(self.shown)}

    def load_state_dict(self, state):
        vars(self).update(state)
