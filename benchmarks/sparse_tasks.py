"""Tasks whose reward a random walk hardly ever finds."""

import gymnasium
import numpy as np
import torch
from vmas.simulator.core import Agent, Landmark, Line, World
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


class Detour(BaseScenario):
    """Two agents start above a wall. Each is paid 1 for coming back some way below it.

    The only gap is at the wall's far end, so an agent has to go there and then turn back. It sees
    its position, and its velocity only with `sees_velocity`.
    """

    batched_reset = True

    def make_world(self, batch_dim: int, device: torch.device, **kwargs) -> World:
        self.sees_velocity = kwargs.pop("sees_velocity", False)
        ScenarioUtils.check_kwargs_consumed(kwargs)
        world = World(batch_dim, device, x_semidim=0.5, y_semidim=0.25)
        world.add_landmark(Landmark(name="wall", shape=Line(length=0.8)))
        for index in range(2):
            agent = Agent(name=f"agent_{index}")
            agent.has_arrived = torch.zeros(batch_dim, dtype=torch.bool, device=device)
            world.add_agent(agent)
        return world

    def reset_world_at(self, env_index: int | None = None) -> None:
        device = self.world.device
        self.world.landmarks[0].set_pos(torch.tensor([-0.2, 0.0], device=device), env_index)
        for agent, x in zip(self.world.agents, (-0.45, -0.3), strict=True):
            agent.set_pos(torch.tensor([x, 0.2], device=device), env_index)
            agent.has_arrived[slice(None) if env_index is None else env_index] = False

    def observation(self, agent: Agent) -> torch.Tensor:
        state = agent.state
        return torch.cat([state.pos, state.vel], -1) if self.sees_velocity else state.pos.clone()

    def reward(self, agent: Agent) -> torch.Tensor:
        x, y = agent.state.pos.unbind(-1)
        arrives = (x < -0.1) & (y < 0) & ~agent.has_arrived
        agent.has_arrived = agent.has_arrived | arrives
        return arrives.float()
