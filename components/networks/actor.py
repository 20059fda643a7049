"""Policies that TorchRL's losses and collectors accept, and that can also act on plain dicts."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import ExplorationType, exploration_type

from truestep.components.envs.actions import ActionLayout
from truestep.components.envs.spaces import Spaces, Tree, leaves, lookup
from truestep.components.networks.distributions import ActionDistribution
from truestep.components.networks.encoder import Encoder, orthogonal, per_agent, vector_space
from truestep.components.networks.memory import ACTOR_MEMORY, EPISODE_START, Cell, Memory

SHARED_FEATURES = "shared_features"
ACTION_NOISE = "action_noise"
ACTION_PARAMETERS = "action_parameters"


class Policy(TensorDictModuleBase):
    """A TensorDict module written as `act` and `complete`, which `LeanCollector` calls directly."""

    can_act = True

    def act(self, inputs: Tree, deterministic: bool = False) -> dict[str, Any]:
        """The entries to add for one step, among them "action".

        If the inputs hold the result of `draw_noise`, nothing is drawn here. A policy with state
        finds it in the inputs, and returns the next step's under "next".
        """
        raise NotImplementedError

    def draw_noise(self, num_envs: int) -> dict[str, Any]:
        """The random numbers for one step, as entries of the inputs of `act`."""
        return {}

    def initial_state(self, num_envs: int) -> dict[str, Any]:
        """The state with which an episode begins, as entries of the inputs of `act`."""
        return {}

    def complete(self, acted: dict[str, Any]) -> None:
        """Finish, in place, the entries of any number of steps."""

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self._is_one_frame(tensordict):
            return tensordict.update(self.forward(tensordict.unsqueeze(0).to_tensordict())[0])
        acted = self.act(tensordict, exploration_type() is not ExplorationType.RANDOM)
        mask = tensordict.get("action_mask", None)
        if mask is not None:
            acted["action_mask"] = mask
        self.complete(acted)
        return tensordict.update(acted)

    def _is_one_frame(self, tensordict: TensorDictBase) -> bool:
        """As from an environment that is not a batch. A batch may also lack its `batch_size`."""
        actor = getattr(self, "actor", self)
        spaces = getattr(actor, "spaces", None)
        if spaces is None or tensordict.dim() > len(spaces.agent_shape):
            return False
        reader = getattr(getattr(actor, "encoder", None), "preprocessor", None)
        first = leaves(getattr(reader, "input_space", spaces.observation))[0]
        seen = lookup(tensordict.get("observation"), first.key)
        return bool(seen.dim() == len(spaces.agent_shape) + len(first.shape))


class Actor(Policy):
    """A stochastic policy for any supported action space.

    It writes "action" (in the environment's units), "action_sample" (the draw that the action was
    made from), "action_log_prob" (of that draw) and "action_parameters" (of its distribution).

    Args:
        encoder: From the raw observation to features.
        spaces: The agent's spaces.
        initial_std: Of the Gaussians, in units where bounds lie at -1 and 1.
        squash: Whether draws are brought within the bounds by tanh. Otherwise they are clipped.
        share_parameters: Whether the agents of a group use one head or one each.
        memory: A recurrent cell to put between the encoder and the head. See `Memory`. Its state
            is read from "memory" and written to `("next", "memory")`.
    """

    dist_sample_keys = ("action_sample",)
    log_prob_keys = ("action_log_prob",)

    def __init__(
        self,
        encoder: Encoder,
        spaces: Spaces,
        *,
        initial_std: float = 1.0,
        squash: bool = False,
        share_parameters: bool = True,
        memory: Cell | None = None,
    ) -> None:
        super().__init__()
        self.encoder, self.spaces, self.squash = encoder, spaces, squash
        self.layout = ActionLayout(spaces.action)
        self.memory, width = None, encoder.out_features
        if memory is not None:
            self.memory = Memory(
                memory, width, agents=spaces.agents, share_parameters=share_parameters
            )
            width = self.memory.out_features
        self.head = per_agent(
            lambda: _Head(width, self.layout, initial_std),
            None if share_parameters else spaces.agents,
            vector_space(width),
        )
        # TorchRL looks for a module of this kind, to learn which entries make the distribution.
        masks = {"mask": "action_mask"} if spaces.masked else {}
        self.sampler = ProbabilisticTensorDictModule(
            in_keys={"parameters": ACTION_PARAMETERS} | masks,
            out_keys=list(self.dist_sample_keys),
            distribution_class=ActionDistribution,
            distribution_kwargs={"layout": self.layout, "squashed": squash}
            | ({} if masks else {"mask": None}),
            return_log_prob=True,
            log_prob_key=self.log_prob_keys[0],
        )
        self.in_keys = ["observation", *masks.values()]
        self.out_keys: list[Any] = [
            "action",
            *self.dist_sample_keys,
            *self.log_prob_keys,
            ACTION_PARAMETERS,
        ]
        if encoder.reads_active or (self.memory and spaces.agents):
            self.in_keys.append("active")
        if self.memory is not None:
            self.in_keys += [ACTOR_MEMORY, EPISODE_START]
            self.out_keys.append(("next", ACTOR_MEMORY))

    def get_dist(self, tensordict: Tree) -> ActionDistribution:
        """The distribution of "action_sample" under the present weights."""
        features = features_of(self.encoder, tensordict)
        if self.memory is not None:
            active = tensordict.get("active", None)
            features = self.memory(features, tensordict, ACTOR_MEMORY, active)
        return self._distribution(self.head(features), tensordict)

    def build_dist_from_params(self, tensordict: Tree) -> ActionDistribution:
        """The distribution that "action_sample" was drawn from when it was collected."""
        return self._distribution(tensordict[ACTION_PARAMETERS], tensordict)

    def initial_state(self, num_envs: int) -> dict[str, Any]:
        return {} if self.memory is None else {ACTOR_MEMORY: self.memory.blank(num_envs)}

    def act(self, inputs: Tree, deterministic: bool = False) -> dict[str, Any]:
        active = inputs.get("active", None)
        features, remembered = self._features_to_act_on(inputs["observation"], active), {}
        if self.memory is not None:
            features, state = self.memory.step(features, inputs[ACTOR_MEMORY], active)
            remembered = {"next": {ACTOR_MEMORY: state}}
        parameters = self.head(features)
        distribution = self._distribution(parameters, inputs)
        values, indices = distribution.draw(deterministic, inputs.get(ACTION_NOISE, None))
        sample = distribution.join(values, indices)
        layout = self.layout
        if self.squash and values is not None:
            values = torch.where(layout.bounded, values.tanh(), values)
        action = layout.to_action(values, indices)
        acted = {"action": action, "action_sample": sample, ACTION_PARAMETERS: parameters}
        return acted | remembered

    def _features_to_act_on(self, observation: Tree, active: Tensor | None) -> Tensor:
        features: Tensor = self.encoder(observation, active)
        return features

    def draw_noise(self, num_envs: int) -> dict[str, Any]:
        return {ACTION_NOISE: self.layout.draw_noise((num_envs, *self.spaces.agent_shape))}

    def complete(self, acted: dict[str, Any]) -> None:
        distribution = self.build_dist_from_params(acted)
        acted["action_log_prob"] = distribution.log_prob(acted["action_sample"])

    def _distribution(self, parameters: Tensor, inputs: Tree) -> ActionDistribution:
        mask = inputs["action_mask"] if self.spaces.masked else None
        return ActionDistribution(parameters, self.layout, mask, self.squash)


def features_of(encoder: Any, batch: Tree) -> Tensor:
    """The encoder's output, unless `run_shared_encoder_once` has computed it for this pass."""
    features: Tensor | None = batch.get(SHARED_FEATURES, None)
    return encode(encoder, batch) if features is None else features


def encode(encoder: Any, batch: Tree) -> Tensor:
    """The encoder's output for the entries of the batch that it reads."""
    run = getattr(encoder, "with_heads", encoder)  # A two-headed network runs as a whole.
    features: Tensor = run(batch[encoder.preprocessor.key], batch.get("active", None))
    return features


class _Head(nn.Module):
    """Gives the means, the log standard deviations and the logits, in that order."""

    def __init__(self, in_features: int, layout: ActionLayout, initial_std: float) -> None:
        super().__init__()
        self._sizes = [layout.continuous, sum(layout.choices)]
        self.linear = orthogonal(nn.Linear(in_features, sum(self._sizes)), gain=0.01)
        log_std = torch.full((layout.continuous,), math.log(initial_std))
        self.log_std = nn.Parameter(log_std) if layout.continuous else None

    def forward(self, features: Tensor) -> Tensor:
        outputs: Tensor = self.linear(features)
        if self.log_std is None:
            return outputs
        means, logits = outputs.split_with_sizes(self._sizes, -1)
        return torch.cat([means, self.log_std.expand_as(means), logits], -1)


class GroupPolicy(Policy):
    """One policy for each agent group. Each sees the entries under its group's name."""

    def __init__(self, policies: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self._names = list(policies)
        self.policies = nn.ModuleList(policies.values())
        self.can_act = all(getattr(policy, "can_act", False) for policy in self.policies)
        self.in_keys, self.out_keys = (
            [(name, key) for name, policy in policies.items() for key in getattr(policy, keys)]
            for keys in ("in_keys", "out_keys")
        )

    @property
    def warming_up(self) -> bool:
        """Whether some group still acts at random, as off-policy ones do at first."""
        return any(getattr(policy, "warming_up", False) for policy in self.policies)

    def act(self, inputs: Tree, deterministic: bool = False) -> dict[str, Any]:
        acted = {name: policy.act(inputs[name], deterministic) for name, policy in self._items()}
        states = {name: own.pop("next") for name, own in acted.items() if "next" in own}
        return acted | {"next": states} if states else acted

    def draw_noise(self, num_envs: int) -> dict[str, Any]:
        return self._by_group("draw_noise", num_envs)

    def initial_state(self, num_envs: int) -> dict[str, Any]:
        return self._by_group("initial_state", num_envs)

    def _by_group(self, method: str, num_envs: int) -> dict[str, Any]:
        found = {
            name: getattr(policy, method)(num_envs)
            for name, policy in self._items()
            if hasattr(policy, method)
        }
        return {name: entries for name, entries in found.items() if entries}

    def complete(self, acted: dict[str, Any]) -> None:
        for name, policy in self._items():
            policy.complete(acted[name])

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        for name, policy in self._items():
            policy(tensordict.get(name))
        return tensordict

    def _items(self) -> list[tuple[str, Any]]:
        return list(zip(self._names, self.policies, strict=True))


def joint_policy(actors: Mapping[str, nn.Module]) -> nn.Module:
    """The policy of all groups together. A single agent is the group without a name."""
    return actors[""] if "" in actors else GroupPolicy(actors)
