"""Tasks whose reward a random walk hardly ever finds."""

import gymnasium
import numpy as np
import torch
from vmas.simulator.core import Agent, Landmark, Sphere, World
from vmas.simulator.scenario import BaseScenario
from vmas.simulator.utils import ScenarioUtils


class EmptyLake(gymnasium.Wrapper):
    """A 12x12 FrozenLake without holes or slipping. An episode has just enough steps, 22."""

    def __init__(self, size: int = 12) -> None:
        cells = "S" + "F" * (size**2 - 2) + "G"
        rows = [cells[start : start + size] for start in range(0, len(cells), size)]
        steps = 2 * (size - 1)
        super().__init__(
            gymnasium.make("FrozenLake-v1", desc=rows, is_slippery=False, max_episode_steps=steps)
        )


class NoisyLake(gymnasium.ObservationWrapper):
    """The same lake. Beside its cell, the agent sees Gaussian numbers that are new at each step."""

    def __init__(self, noise: int = 16) -> None:
        super().__init__(EmptyLake())
        self.noise = noise
        numbers = gymnasium.spaces.Box(-np.inf, np.inf, (noise,))
        self.observation_space = gymnasium.spaces.Dict(
            cell=self.env.observation_space, noise=numbers
        )

    def observation(self, cell: int) -> dict:
        return {"cell": cell, "noise": self.np_random.standard_normal(self.noise, np.float32)}


class FarGoals(BaseScenario):
    """Each agent is paid 1 when it first reaches its goal, which it cannot see.

    The agents start together in the middle of a square. Their goals are in its corners.
    """

    batched_reset = True
    half_width = 1.0
    near = 0.2
    corners = ((1, 1), (-1, -1), (1, -1), (-1, 1))

    def make_world(self, batch_dim: int, device: torch.device, **kwargs) -> World:
        self.half_width = kwargs.pop("half_width", self.half_width)
        world = World(batch_dim, device, x_semidim=self.half_width, y_semidim=self.half_width)
        agents = kwargs.pop("n_agents", 2)
        for index in range(agents):
            agent = Agent(name=f"agent_{index}", collide=False)
            agent.goal = Landmark(name=f"goal_{index}", collide=False, shape=Sphere(self.near))
            agent.identity = torch.eye(agents, device=device)[index].repeat(batch_dim, 1)
            agent.has_arrived = torch.zeros(batch_dim, dtype=torch.bool, device=device)
            world.add_agent(agent)
            world.add_landmark(agent.goal)
        ScenarioUtils.check_kwargs_consumed(kwargs)
        return world

    def reset_world_at(self, env_index: int | None = None) -> None:
        for agent, corner in zip(self.world.agents, self.corners, strict=False):
            place = self.half_width * torch.tensor(corner, device=self.world.device)
            agent.goal.set_pos(place, env_index)
            agent.has_arrived[slice(None) if env_index is None else env_index] = False

    def observation(self, agent: Agent) -> torch.Tensor:
        return torch.cat([agent.state.pos, agent.state.vel, agent.identity], -1)

    def reward(self, agent: Agent) -> torch.Tensor:
        is_near = (agent.state.pos - agent.goal.state.pos).norm(dim=-1) < self.near
        arrives = is_near & ~agent.has_arrived
        agent.has_arrived = agent.has_arrived | is_near
        return arrives.float()
