"""A group's deterministic policy as a plain module on raw observations."""

import copy
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from tensordict import TensorDict
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torchrl.envs import ExplorationType, set_exploration_type

from truestep.components.data.collector import initial_state
from truestep.components.envs.spaces import (
    Spaces,
    discrete_leaves,
    leaves,
    lookup,
    mask_size,
    nest,
    unnest,
)
from truestep.components.envs.torchrl.envs import TorchRLEnvs
from truestep.components.envs.torchrl.transforms import EnvTransforms
from truestep.components.networks.actor import Policy
from truestep.components.networks.encoder import PerAgent
from truestep.components.policies.adapter import names_of_other_entries, names_read
from truestep.components.policies.raw_policy import on_raw_observations

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
"""A policy's positional arguments and its keyword arguments."""


class Deployed(nn.Module):
    """Maps a batch of observations to actions, or with `state` to actions and the next state.

    Args:
        actor: It is copied to the CPU.
        agent: The spaces that it acts in.
        takes_active: Whether the actor is told which agents are active.
    """

    def __init__(self, actor: nn.Module, agent: Spaces, takes_active: bool = False) -> None:
        super().__init__()
        self.actor = copy.deepcopy(actor).cpu().eval().requires_grad_(False)
        self.agent, self._input_space = agent, _input_space(actor, agent)
        self.takes_active = takes_active

    @property
    def shares_parameters(self) -> bool:
        return not any(isinstance(module, PerAgent) for module in self.actor.modules())

    def example_inputs(self) -> Inputs:
        """For the first step of two episodes: a batch of one would be taken for a constant."""
        agent, parts = self.agent, leaves(self._input_space)
        batch = (2, *agent.agent_shape)
        zeros = [torch.from_numpy(np.zeros((*batch, *p.shape), p.space.dtype)) for p in parts]
        arguments = [unnest(self._input_space, nest(parts, zeros))]
        if agent.masked and not has_mask_entry(agent.observation):
            arguments.append(torch.ones(*batch, mask_size(agent.action), dtype=torch.bool))
        keywords: dict[str, Any] = {}
        if self.takes_active:
            keywords["active"] = torch.ones(batch, dtype=torch.bool)
        if state := initial_state(self.actor, 2):
            keywords["state"] = pytree.tree_map(torch.clone, state)
        return tuple(arguments), keywords

    def forward(
        self,
        observation: Any,
        action_mask: Tensor | None = None,
        *,
        active: Tensor | None = None,
        state: dict[str, Any] | None = None,
    ) -> Any:
        parts = leaves(self._input_space)
        inputs = {"observation": nest(parts, [lookup(observation, leaf.path) for leaf in parts])}
        if self.agent.masked:
            if action_mask is None:
                action_mask = self._flat_mask(observation["action_mask"])
            inputs["action_mask"] = action_mask != 0
        if active is not None:
            inputs["active"] = (active != 0).unsqueeze(-1)
        acted = self._act(inputs | (state or {}))
        action = unnest(self.agent.action, acted["action"])
        return action if state is None else (action, {key: acted["next"][key] for key in state})

    def _act(self, inputs: dict[str, Any]) -> Any:
        if isinstance(self.actor, Policy):
            return self.actor.act(inputs, deterministic=True)
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            return self.actor(TensorDict(inputs))

    def _flat_mask(self, mask: Any) -> Tensor:
        action, batch_dims = self.agent.action, 1 + len(self.agent.agent_shape)
        if isinstance(mask, dict):
            mask = [lookup(mask, leaf.path) for leaf in discrete_leaves(action)]
        flags = [part.flatten(batch_dims) for part in pytree.tree_leaves(mask)]
        # Of stacked frames, the last is the present one.
        frames = sum(part.shape[-1] for part in flags) // mask_size(action)
        return torch.cat([part.unflatten(-1, (frames, -1))[..., -1, :] for part in flags], -1)


def deploy(
    actor: Any, group: str, env: Any, agent: Spaces | None, transforms: EnvTransforms | None
) -> Deployed:
    """A group's actor in `env`, with the transforms in front of it. `env` may be unknown."""
    takes_active = agent is not None and agent.marks_active and "active" in actor.in_keys
    others = names_of_other_entries(env.groups[group]) if isinstance(env, TorchRLEnvs) else None
    if transforms is None and others and others & names_read(actor):
        transforms = env.transforms  # There are none, but the entries get their own names.
    if transforms is None:
        return Deployed(actor, agent or actor.spaces, takes_active)
    return Deployed(*on_raw_observations(actor, transforms, group), takes_active)


def has_mask_entry(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Dict) and "action_mask" in space.spaces


def _input_space(actor: nn.Module, agent: Spaces) -> Space[Any]:
    """What the actor reads: a privileged critic's entries are not needed to act."""
    preprocessor = getattr(getattr(actor, "encoder", None), "preprocessor", None)
    space: Space[Any] = getattr(preprocessor, "input_space", agent.observation)
    if agent.masked and has_mask_entry(agent.observation):
        whole: Any = agent.observation
        names = {*space.keys(), "action_mask"}  # type: ignore[attr-defined]
        return spaces.Dict([(name, part) for name, part in whole.items() if name in names])
    return space


def resized(inputs: Any, batch: tuple[int, ...]) -> Any:
    """Example inputs for another number of episodes and agents, by repeating those it has."""

    def resize(tensor: Tensor) -> Tensor:
        for dim, size in enumerate(batch):
            tensor = tensor.index_select(dim, torch.arange(size) % tensor.shape[dim])
        return tensor

    return pytree.tree_map(resize, inputs)
