"""A team's task whose observations are mostly noise that no agent can control."""

import torch
from vmas.scenarios.navigation import Scenario


class NoisyNavigation(Scenario):
    """navigation's observation, followed by Gaussian noise that is drawn anew at every step."""

    batched_reset = True

    def make_world(self, batch_dim: int, device: torch.device, noise: int = 32, **kwargs):
        self.noise = noise
        return super().make_world(batch_dim, device, **kwargs)

    def observation(self, agent) -> torch.Tensor:
        seen = super().observation(agent)
        return torch.cat([seen, torch.randn(len(seen), self.noise, device=seen.device)], -1)
