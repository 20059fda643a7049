"""Tasks that cannot be solved from one observation."""

import gymnasium
import numpy as np
import torch
from vmas.simulator.core import Agent, Landmark, World
from vmas.simulator.scenario import BaseScenario
from vmas.simulator.utils import ScenarioUtils


class CartPoleWithoutVelocities(gymnasium.ObservationWrapper):
    """CartPole-v1, with zeros for the speeds of the cart and of the pole."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation * np.array([1, 0, 1, 0], np.float32)


class GlimpsedGoals(BaseScenario):
    """Each agent is shown its goal on the first step only, and is paid 1 on each step near it.

    An agent sees its position and not its velocity. All start at the origin and pass through each
    other. They cannot move on the first step, so they cannot keep the goal in their position.
    """

    batched_reset = True
    near = 0.25

    def make_world(self, batch_dim: int, device: torch.device, **kwargs) -> World:
        world = World(batch_dim, device)
        for index in range(kwargs.pop("n_agents", 2)):
            agent = Agent(name=f"agent_{index}", collide=False, u_multiplier=3.0)
            agent.goal = Landmark(name=f"goal_{index}", collide=False)
            world.add_agent(agent)
            world.add_landmark(agent.goal)
        ScenarioUtils.check_kwargs_consumed(kwargs)
        self.has_begun = torch.zeros(batch_dim, 1, device=device)
        return world

    def reset_world_at(self, env_index: int | None = None) -> None:
        shape = (self.world.batch_dim,) if env_index is None else ()
        for agent in self.world.agents:
            angle = 2 * torch.pi * torch.rand(shape, device=self.world.device)
            agent.goal.set_pos(0.7 * torch.stack([angle.cos(), angle.sin()], -1), env_index)
        self.has_begun[slice(None) if env_index is None else env_index] = 0

    def process_action(self, agent: Agent) -> None:
        agent.action.u = agent.action.u * self.has_begun

    def post_step(self) -> None:
        self.has_begun = torch.ones_like(self.has_begun)

    def observation(self, agent: Agent) -> torch.Tensor:
        return torch.cat([agent.state.pos, agent.goal.state.pos * (1 - self.has_begun)], -1)

    def reward(self, agent: Agent) -> torch.Tensor:
        return ((agent.state.pos - agent.goal.state.pos).norm(dim=-1) < self.near).float()
