"""Actors for SAC, TD3 and DDPG, and their exploration.

The actors take their noise as an input, "noise", so that it can be drawn per row before a batch
is split.
"""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym_spaces
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.distributions import Categorical
from torchrl.data import Composite, Unbounded

from truestep.components.envs.actions import ActionLayout
from truestep.components.envs.spaces import Spaces, Tree, leaves, lookup
from truestep.components.errors import SetupError
from truestep.components.networks.actor import ACTION_NOISE, ACTION_PARAMETERS, Policy, features_of
from truestep.components.networks.distributions import SquashedGaussian
from truestep.components.networks.encoder import Encoder, orthogonal, per_agent, vector_space


def linear_head(inputs: int, outputs: int, agents: int | None, share: bool) -> nn.Module:
    """A group's starts near zero, since its rewards tend to be far below a random layer's outputs.

    An actor would otherwise chase the critic's initial noise until its tanh saturates.
    """
    if agents is None:
        return nn.Linear(inputs, outputs)
    return per_agent(
        lambda: orthogonal(nn.Linear(inputs, outputs), gain=0.01),
        None if share else agents,
        vector_space(inputs),
    )


class OffPolicyActor(Policy):
    """A linear head on an encoder, whose outputs a subclass turns into actions.

    Args:
        encoder: From the raw observation to features. With None, a subclass gives the outputs.
        spaces: The agent's spaces.
        share_parameters: Whether the agents of a group use one head or one each.

    Attributes:
        noise_shape: Of the standard Gaussian noise that one frame's action is drawn with.
    """

    is_stochastic = True
    _outputs_per_value = 1

    def __init__(
        self, encoder: Encoder | None, spaces: Spaces, *, share_parameters: bool = True
    ) -> None:
        super().__init__()
        self._require_suitable(spaces.action)
        self.spaces, self.layout = spaces, ActionLayout(spaces.action)
        size = self.layout.continuous + sum(self.layout.choices)
        self.noise_shape = (*spaces.agent_shape, size)
        self.in_keys, self.out_keys = ["observation", "noise"], ["action"]
        if encoder is not None:
            self.in_keys += ["active"] if encoder.reads_active else []
            self.encoder = encoder
            outputs = self._outputs_per_value * size
            self.head = linear_head(encoder.out_features, outputs, spaces.agents, share_parameters)

    def _require_suitable(self, space: gym_spaces.Space[Any]) -> None:
        raise NotImplementedError

    def _outputs(self, inputs: Tree) -> Tensor:
        outputs: Tensor = self.head(features_of(self.encoder, inputs))
        return outputs

    def draw(self, inputs: Tree, noise: Tensor | None) -> Tree:
        """The action that this noise gives, or without noise the deterministic one."""
        raise NotImplementedError

    def random_action(self, inputs: Tree, noise: Tensor) -> Tree:
        """A uniformly random action, from noise that is uniform between -1 and 1."""
        raise NotImplementedError

    def act(self, inputs: Tree, deterministic: bool = False) -> dict[str, Any]:
        noise = None if deterministic else inputs.get(ACTION_NOISE, None)
        return {"action": self.draw(inputs, noise)}


class _ContinuousActor(OffPolicyActor):
    def _require_suitable(self, space: gym_spaces.Space[Any]) -> None:
        if not isinstance(space, gym_spaces.Box) or not np.issubdtype(space.dtype, np.floating):
            raise SetupError(
                "DDPG, TD3 and continuous SAC differentiate through the action, so they need a Box "
                f"of floats, but the action space is {space}. SAC also takes a Discrete space, and "
                "the on-policy recipes take any. For continuous actions in VMAS, set "
                "continuous_actions: true, and in mpe2, env_kwargs: {continuous_actions: true}."
            )
        if not ActionLayout(space).all_bounded:
            raise SetupError(
                "SAC, TD3 and DDPG squash actions between their bounds, but the action space "
                f"{space} is unbounded. Declare the real bounds, or use an on-policy recipe."
            )

    def values(
        self, observation: Tree, noise: Tensor | None, active: Tensor | None = None
    ) -> Tensor:
        """The action on the scale where the bounds are -1 and 1."""
        raise NotImplementedError

    def _values_for(self, inputs: Tree, noise: Tensor | None) -> Tensor:
        if "active" in self.in_keys:
            return self.values(inputs["observation"], noise, inputs.get("active", None))
        return self.values(inputs["observation"], noise)

    def draw(self, inputs: Tree, noise: Tensor | None) -> Tree:
        return self.layout.to_action(self._values_for(inputs, noise), None)

    def random_action(self, inputs: Tree, noise: Tensor) -> Tree:
        return self.layout.to_action(noise, None)

    def _differentiable_action(self, values: Tensor) -> Tensor:
        action = self.layout.in_env_units(values)
        return action.reshape(action.shape[:-1] + (self.spaces.action.shape or ()))


class DeterministicActor(_ContinuousActor):
    """The actor of TD3 and DDPG. Noise is added after the tanh."""

    is_stochastic = False

    def values(
        self, observation: Tree, noise: Tensor | None, active: Tensor | None = None
    ) -> Tensor:
        values = self._without_noise({"observation": observation, "active": active})
        return values if noise is None else (values + noise).clamp(-1, 1)

    def _without_noise(self, inputs: Tree) -> Tensor:
        return self._outputs(inputs).tanh()

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        values = self._values_for(tensordict, tensordict.get("noise", None))
        return tensordict.set("action", self._differentiable_action(values))


class SquashedGaussianActor(_ContinuousActor):
    """The actor of SAC. Log-probabilities are on the scale where the bounds are -1 and 1."""

    dist_sample_keys = ("action",)
    log_prob_keys = ("action_log_prob",)
    _outputs_per_value = 2

    def values(
        self, observation: Tree, noise: Tensor | None, active: Tensor | None = None
    ) -> Tensor:
        mean, log_std = self._gaussian({"observation": observation, "active": active})
        return (mean if noise is None else torch.addcmul(mean, log_std.exp(), noise)).tanh()

    def get_dist(self, tensordict: Tree) -> SquashedGaussian:
        """The distribution of "action". It draws with the batch's "noise", if there is any."""
        return self._distribution(*self._gaussian(tensordict), tensordict)

    def get_dist_params(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.copy().set(ACTION_PARAMETERS, torch.cat(self._gaussian(tensordict), -1))

    def build_dist_from_params(self, tensordict: Tree) -> SquashedGaussian:
        mean, log_std = tensordict[ACTION_PARAMETERS].chunk(2, -1)
        return self._distribution(mean, log_std, tensordict)

    def _distribution(self, mean: Tensor, log_std: Tensor, inputs: Tree) -> SquashedGaussian:
        noise, active = inputs.get("noise", None), inputs.get("active", None)
        return SquashedGaussian(mean, log_std, self.layout, noise, active)

    @property
    def spec(self) -> Composite:
        """One agent's actions, from which TorchRL's losses take their usual target entropy."""
        return Composite(action=Unbounded(self.spaces.action.shape))

    def _gaussian(self, inputs: Tree) -> tuple[Tensor, Tensor]:
        mean, log_std = self._outputs(inputs).chunk(2, -1)
        return mean, log_std.clamp(-20, 2)


class CategoricalActor(OffPolicyActor):
    """The actor of SAC for a Discrete space. A masked action has probability 0."""

    def __init__(
        self, encoder: Encoder | None, spaces: Spaces, *, share_parameters: bool = True
    ) -> None:
        super().__init__(encoder, spaces, share_parameters=share_parameters)
        self.in_keys += ["action_mask"] if spaces.masked else []

    def _require_suitable(self, space: gym_spaces.Space[Any]) -> None:
        if not isinstance(space, gym_spaces.Discrete):
            raise SetupError(
                f"SAC needs a Box of floats or a Discrete space, but the action space is {space}. "
                "The on-policy recipes take any."
            )

    def get_dist(self, tensordict: Tree) -> Categorical:
        """That of the action's index. Its logits are finite, as `DiscreteSACLoss` needs."""
        logits = self._allowed(self._outputs(tensordict), tensordict)
        if (active := tensordict.get("active", None)) is not None:  # No choice, so no entropy.
            logits = logits.where(active, -1e9 * torch.arange(logits.shape[-1]).to(logits))
        return Categorical(logits=logits, validate_args=False)

    def draw(self, inputs: Tree, noise: Tensor | None) -> Tree:
        scores = self._outputs(inputs)
        if noise is not None:  # The Gumbel-max trick, with Gaussian noise turned into Gumbel's.
            scores = scores - (-torch.special.log_ndtr(noise)).clamp_min(1e-30).log()
        return self._best(scores, inputs)

    def random_action(self, inputs: Tree, noise: Tensor) -> Tree:
        return self._best(noise, inputs)

    def _best(self, scores: Tensor, inputs: Tree) -> Tree:
        return self.layout.to_action(None, self._allowed(scores, inputs).argmax(-1, keepdim=True))

    def _allowed(self, scores: Tensor, inputs: Tree) -> Tensor:
        mask = inputs["action_mask"] if self.spaces.masked else None
        return self.layout.logits_by_choice(scores, mask).squeeze(-2)


class Explorer(Policy):
    """An actor as it behaves while collecting: uniformly at random at first, then with noise.

    It has a generator of its own, so what it does is independent of how updates are split.

    Attributes:
        noise_std: Schedule it with `stepper.schedule(explorer, "noise_std", schedule)`.
        warming_up: Whether actions are uniformly random. The pipeline sets it.
    """

    def __init__(self, actor: OffPolicyActor, *, noise_std: float = 1.0, seed: int = 0) -> None:
        super().__init__()
        self.actor, self.warming_up = actor, False
        # A tensor, since a Python number that changes would make graphs be compiled again.
        self.noise_std = torch.tensor(noise_std, dtype=torch.float64, device="cpu")
        self._some_entry = leaves(actor.spaces.observation)[0].key
        self.generator = np.random.default_rng(seed)
        self.in_keys = [key for key in actor.in_keys if key != "noise"]
        self.out_keys = ["action"]

    def act(self, inputs: Tree, deterministic: bool = False) -> dict[str, Any]:
        if deterministic:
            return self.actor.act(inputs, deterministic=True)
        if ACTION_NOISE in inputs:
            noise = inputs[ACTION_NOISE]
        else:
            num_envs = len(lookup(inputs["observation"], self._some_entry))
            noise = self.draw_noise(num_envs)[ACTION_NOISE]
        draw = self.actor.random_action if self.warming_up else self.actor.draw
        return {"action": draw(inputs, noise)}

    def draw_noise(self, num_envs: int) -> dict[str, Any]:
        shape, like = (num_envs, *self.actor.noise_shape), self.actor.layout.center
        if self.warming_up:
            noise = self.generator.uniform(-1, 1, shape)
        else:
            noise = self.generator.normal(0, float(self.noise_std), shape)
        return {ACTION_NOISE: torch.from_numpy(noise).to(like.dtype).to(like.device)}
