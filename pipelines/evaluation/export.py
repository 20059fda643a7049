"""The deterministic policy as a file that needs only torch."""

import contextlib
import copy
import io
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from tensordict import TensorDict
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torchrl.envs import ExplorationType, Transform, set_exploration_type

from truestep.components.envs.any_env import each_transform
from truestep.components.envs.collector import initial_state
from truestep.components.envs.spaces import (
    Spaces,
    Tree,
    discrete_leaves,
    leaves,
    lookup,
    mask_size,
    nest,
    unnest,
)
from truestep.components.errors import SetupError
from truestep.components.networks.actor import Policy
from truestep.components.notices import notice
from truestep.pipelines.learner import Learner


def policy_file(group: str) -> str:
    return f"policy-{group}.pt2" if group else "policy.pt2"


def exported_files(
    learners: Mapping[str, Learner], groups: Mapping[str, Spaces], transforms: Transform | None
) -> dict[str, bytes]:
    """The policies' files by name. A policy that cannot be exported is left out, with a notice."""
    files = {}
    for name, learner in learners.items():
        try:
            agent: Any = groups.get(name) or learner.actor.spaces
            files[policy_file(name)] = export_policy(learner.actor, agent)
        except Exception as error:  # A user's network may fail to trace in any way.
            cause = str(error).strip().partition("\n")[0]
            notice(
                f"{policy_file(name)} was not written, because the policy cannot be exported "
                f"({type(error).__name__}: {cause}). Its weights are in the checkpoint."
            )
    if files and transforms is not None:
        names = ", ".join(type(each).__name__ for each in each_transform(transforms))
        notice(
            f"The exported policy lacks the environment's transforms ({names}): apply them first."
        )
    return files


def export_policy(actor: nn.Module, agent: Spaces) -> bytes:
    """A `torch.export` archive that maps a batch of raw observations to actions.

    Where the mask comes from the environment's info, it is a second argument.
    """
    if initial_state(actor, 1):
        raise SetupError("it keeps state between steps")
    deployed = _Deployed(copy.deepcopy(actor).cpu().eval().requires_grad_(False), agent)
    # A batch of one would be taken for a constant.
    batch = (2, *agent.agent_shape)
    parts = leaves(deployed.input_space)
    zeros = [torch.from_numpy(np.zeros((*batch, *p.shape), p.space.dtype)) for p in parts]
    inputs = [unnest(deployed.input_space, nest(parts, zeros))]
    if agent.masked and not _has_mask_entry(agent.observation):
        inputs.append(torch.ones(*batch, mask_size(agent.action), dtype=torch.bool))
    rows = torch.export.Dim("batch")
    # A failed export prints whole graphs.
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        program = torch.export.export(
            deployed,
            tuple(inputs),
            dynamic_shapes=pytree.tree_map(lambda _: {0: rows}, tuple(inputs)),
        )
    # The policy converts its inputs itself, so float32 and float64 observations may both pass.
    for node in list(program.graph.nodes):
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            program.graph.erase_node(node)
    archive = io.BytesIO()
    torch.export.save(program, archive)
    return archive.getvalue()


def _has_mask_entry(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Dict) and "action_mask" in space.spaces


def _input_space(actor: nn.Module, agent: Spaces) -> Space[Any]:
    """What the actor reads: a privileged critic's entries are not needed to act."""
    preprocessor = getattr(getattr(actor, "encoder", None), "preprocessor", None)
    space: Space[Any] = getattr(preprocessor, "input_space", agent.observation)
    if agent.masked and _has_mask_entry(agent.observation):
        whole: Any = agent.observation
        names = {*space.keys(), "action_mask"}  # type: ignore[attr-defined]
        return spaces.Dict([(name, part) for name, part in whole.items() if name in names])
    return space


class _Deployed(nn.Module):
    def __init__(self, actor: nn.Module, agent: Spaces) -> None:
        super().__init__()
        self.actor, self._agent = actor, agent
        self.input_space = _input_space(actor, agent)

    def forward(self, observation: Any, action_mask: Tensor | None = None) -> Any:
        parts = leaves(self.input_space)
        values = [lookup(observation, leaf.path) for leaf in parts]
        inputs = {"observation": nest(parts, values)}
        if self._agent.masked:
            if action_mask is None:
                action_mask = self._flat_mask(observation["action_mask"])
            inputs["action_mask"] = action_mask != 0
        if isinstance(self.actor, Policy):
            action = self.actor.act(inputs, deterministic=True)["action"]
        else:
            with set_exploration_type(ExplorationType.DETERMINISTIC):
                action = self.actor(TensorDict(inputs))["action"]
        return unnest(self._agent.action, action)

    def _flat_mask(self, mask: Any) -> Tensor:
        action = self._agent.action
        if isinstance(mask, dict):
            mask = [lookup(mask, leaf.path) for leaf in discrete_leaves(action)]
        flags = [part.flatten(1) for part in pytree.tree_leaves(mask)]
        # Of stacked frames, the last is the present one.
        frames = sum(part.shape[1] for part in flags) // mask_size(action)
        return torch.cat([part.unflatten(1, (frames, -1))[:, -1] for part in flags], 1)


class ExportedPolicy(Policy):
    """An exported policy, acting in Truestep's environments again."""

    def __init__(self, path: Path, agent: Spaces) -> None:
        super().__init__()
        program = torch.export.load(path)
        self._module = program.module().forward
        self._agent, self._weights = agent, program.state_dict
        observation = program.example_inputs[0][0]
        self._entries = list(observation) if isinstance(observation, dict) else None
        self.in_keys, self.out_keys = ["observation"], ["action"]

    def has_weights(self, actor_state: Mapping[str, Any]) -> bool:
        """Whether this was exported from an actor with that `state_dict`."""
        own = {key.removeprefix("actor."): value for key, value in self._weights.items()}
        return all(torch.equal(own[key], actor_state[key]) for key in own.keys() & actor_state)

    def act(self, inputs: Tree, deterministic: bool = False) -> dict[str, Any]:
        observation = unnest(self._agent.observation, inputs["observation"])
        if self._entries is not None:
            observation = {name: observation[name] for name in self._entries}
        masked = self._agent.masked and not _has_mask_entry(self._agent.observation)
        action = self._module(observation, *([inputs["action_mask"]] if masked else []))
        parts = leaves(self._agent.action)
        return {"action": nest(parts, [lookup(action, leaf.path) for leaf in parts])}
