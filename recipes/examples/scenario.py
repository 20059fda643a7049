"""A VMAS scenario in which the agents are rewarded for coming together."""

from typing import Any

import torch
from vmas.simulator.core import Agent, World
from vmas.simulator.scenario import BaseScenario
from vmas.simulator.utils import ScenarioUtils


class Meet(BaseScenario):
    def make_world(self, batch_dim: int, device: torch.device, **kwargs: Any) -> World:
        world = World(batch_dim, device)
        for index in range(kwargs.pop("n_agents", 2)):
            world.add_agent(Agent(name=f"agent_{index}"))
        ScenarioUtils.check_kwargs_consumed(kwargs)  # Makes a misspelt argument an error.
        return world

    def reset_world_at(self, env_index: int | None = None) -> None:
        ScenarioUtils.spawn_entities_randomly(
            self.world.agents, self.world, env_index, 0.2, (-1, 1), (-1, 1)
        )

    def offset(self, agent: Agent) -> Any:
        center = torch.stack([other.state.pos for other in self.world.agents]).mean(0)
        return center - agent.state.pos

    def observation(self, agent: Agent) -> Any:
        return torch.cat([self.offset(agent), agent.state.vel], -1)

    def reward(self, agent: Agent) -> Any:
        return -self.offset(agent).norm(dim=-1)

    def info(self, agent: Agent) -> dict[str, Any]:
        # Its value at the end of an episode is logged as agents/eval/final_info/close.
        return {"close": self.offset(agent).norm(dim=-1) < 0.2}
