"""Actors and Q networks for SAC, TD3 and DDPG.

The actors take their noise as an input, "noise", so that it can be drawn per row before a batch
is split.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.nn import functional

from truestep.components.envs.spaces import Spaces, Tree, leaves, lookup
from truestep.components.errors import SetupError
from truestep.components.networks.actions import ActionLayout
from truestep.components.networks.actor import ACTION_NOISE, Policy
from truestep.components.networks.encoder import Encoder, Network, make_network, output_size
from truestep.components.networks.preprocessor import Preprocessor


class _ContinuousActor(Policy):
    def __init__(self, encoder: Encoder, agent: Spaces, outputs_per_value: int) -> None:
        super().__init__()
        space = agent.action
        if not isinstance(space, spaces.Box) or not np.issubdtype(space.dtype, np.floating):
            raise SetupError(
                "SAC, TD3 and DDPG differentiate through the action, so they need a Box of "
                f"floats, but the action space is {space}. Use the recipe ppo or a2c."
            )
        self.encoder, self.spaces = encoder, agent
        self.layout = ActionLayout(space)
        if not self.layout.all_bounded:
            raise SetupError(
                "SAC, TD3 and DDPG squash actions between their bounds, but the action space "
                f"{space} is unbounded. Declare the real bounds, or use the recipe ppo."
            )
        self.head = nn.Linear(encoder.out_features, outputs_per_value * self.layout.continuous)
        self.in_keys, self.out_keys = ["observation", "noise"], ["action"]

    def values(self, observation: Tree, noise: Tensor | None) -> Tensor:
        """The action on the scale where the bounds are -1 and 1."""
        raise NotImplementedError

    def act(self, inputs: Tree, deterministic: bool = False) -> dict[str, Any]:
        return {"action": self.layout.to_action(self.values(inputs["observation"], None), None)}

    def _differentiable_action(self, values: Tensor) -> Tensor:
        action = self.layout.in_env_units(values)
        return action.reshape(action.shape[:-1] + (self.spaces.action.shape or ()))


class DeterministicActor(_ContinuousActor):
    """The actor of TD3 and DDPG. Noise is added after the tanh."""

    def __init__(self, encoder: Encoder, spaces: Spaces) -> None:
        super().__init__(encoder, spaces, outputs_per_value=1)

    def values(self, observation: Tree, noise: Tensor | None) -> Tensor:
        values: Tensor = self.head(self.encoder(observation)).tanh()
        return values if noise is None else (values + noise).clamp(-1, 1)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        values = self.values(tensordict.get("observation"), tensordict.get("noise", None))
        return tensordict.set("action", self._differentiable_action(values))


class SquashedGaussianActor(_ContinuousActor):
    """The actor of SAC. Log-probabilities are on the scale where the bounds are -1 and 1."""

    dist_sample_keys = ("action",)
    log_prob_keys = ("action_log_prob",)

    def __init__(self, encoder: Encoder, spaces: Spaces) -> None:
        super().__init__(encoder, spaces, outputs_per_value=2)

    def values(self, observation: Tree, noise: Tensor | None) -> Tensor:
        mean, log_std = self._gaussian(observation)
        return (mean if noise is None else torch.addcmul(mean, log_std.exp(), noise)).tanh()

    def get_dist(self, tensordict: TensorDictBase) -> "_Sample":
        mean, log_std = self._gaussian(tensordict.get("observation"))
        noise = tensordict.get("noise", None)
        noise = torch.randn_like(mean) if noise is None else noise
        draw = torch.addcmul(mean, log_std.exp(), noise)
        # log(1 - tanh(x)^2), in a form that stays finite where tanh saturates.
        log_slope = 2 * (math.log(2) - draw - functional.softplus(-2 * draw))
        log_prob = -(0.5 * noise**2 + log_std + 0.5 * math.log(2 * math.pi) + log_slope).sum(-1)
        return _Sample(self._differentiable_action(draw.tanh()), log_prob)

    def _gaussian(self, observation: Tree) -> tuple[Tensor, Tensor]:
        mean, log_std = self.head(self.encoder(observation)).chunk(2, -1)
        return mean, log_std.clamp(-20, 2)


class _Sample:
    """All that `SACLoss` asks of a distribution."""

    def __init__(self, action: Tensor, log_prob: Tensor) -> None:
        self._drawn = action, log_prob

    def rsample_and_log_prob(self, sample_shape: Any = ()) -> tuple[Tensor, Tensor]:
        return self._drawn


class QValue(TensorDictModuleBase):
    """Writes "state_action_value".

    Args:
        preprocessor: Reads the observation.
        layout: The actor's.
        network: Reads the preprocessed observation, with the action appended to its vector. Unless
            it has a single output, a linear head follows.
        always_head: Add the head also to a network with a single output.
        copy_network: Whether a ready module is copied, so that it can start several Q networks.
    """

    def __init__(
        self,
        preprocessor: Preprocessor,
        layout: ActionLayout,
        network: Network,
        *,
        always_head: bool = False,
        copy_network: bool = True,
    ) -> None:
        super().__init__()
        self.preprocessor, self.layout = preprocessor, layout
        space = _with_action(preprocessor.space, layout.continuous)
        self.network = make_network(network, space, fresh=copy_network)
        features = output_size(self.network, space, (2,))
        self.head = nn.Identity() if features == 1 and not always_head else nn.Linear(features, 1)
        self.in_keys, self.out_keys = ["observation", "action"], ["state_action_value"]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        inputs = self.preprocessor(tensordict.get("observation"))
        action = self.layout.values_of(tensordict.get("action"))
        if not self.preprocessor.has_images:
            inputs = torch.cat([inputs, action], -1)
        else:
            inputs = inputs if isinstance(inputs, dict) else {"image": inputs}
            inputs["vector"] = torch.cat([inputs.get("vector", action[..., :0]), action], -1)
        return tensordict.set("state_action_value", self.head(self.network(inputs)))


def _with_action(space: Space[Any], size: int) -> Space[Any]:
    is_vector = len(space.shape or ()) == 1
    parts = (
        dict(space.items())
        if isinstance(space, spaces.Dict)
        else {"vector" if is_vector else "image": space}
    )
    size += (parts["vector"].shape or (0,))[0] if "vector" in parts else 0
    parts["vector"] = spaces.Box(-np.inf, np.inf, (size,))
    return parts["vector"] if is_vector else spaces.Dict(list(parts.items()))


class Explorer(Policy):
    """An actor as it behaves while collecting: uniformly at random at first, then with noise.

    It has a generator of its own, so what it does is independent of how updates are split.

    Attributes:
        warming_up: Whether actions are uniformly random. The pipeline sets it.
    """

    def __init__(self, actor: _ContinuousActor, *, noise_std: float = 1.0, seed: int = 0) -> None:
        super().__init__()
        self.actor, self.noise_std, self.warming_up = actor, noise_std, False
        self._some_entry = leaves(actor.spaces.observation)[0].key
        self.generator = np.random.default_rng(seed)
        self.in_keys, self.out_keys = ["observation"], ["action"]

    def act(self, inputs: Tree, deterministic: bool = False) -> dict[str, Any]:
        if deterministic:
            return self.actor.act(inputs)
        if ACTION_NOISE in inputs:
            noise = inputs[ACTION_NOISE]
        else:
            num_envs = len(lookup(inputs["observation"], self._some_entry))
            noise = self.draw_noise(num_envs)[ACTION_NOISE]
        values = noise if self.warming_up else self.actor.values(inputs["observation"], noise)
        return {"action": self.actor.layout.to_action(values, None)}

    def draw_noise(self, num_envs: int) -> dict[str, Any]:
        layout = self.actor.layout
        shape = (num_envs, *self.actor.spaces.agent_shape, layout.continuous)
        if self.warming_up:
            noise = self.generator.uniform(-1, 1, shape)
        else:
            noise = self.generator.normal(0, self.noise_std, shape)
        return {
            ACTION_NOISE: torch.from_numpy(noise).to(layout.center.dtype).to(layout.center.device)
        }
