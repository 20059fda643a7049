"""A trained policy outside training: in a loop of the user's own, or in Truestep's environments."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from truestep.components.envs.spaces import Spaces, Tree, leaves, lookup, nest, unnest
from truestep.components.errors import SetupError
from truestep.components.networks.actor import Policy
from truestep.pipelines.exporting.deployed import Deployed, resized
from truestep.pipelines.exporting.saved_program import SavedProgram


class LoadedPolicy:
    """Maps one observation or a batch, as NumPy or torch, to actions of the same kind.

    For a group, one observation is `[agents, ...]`. A policy with memory keeps it between calls.
    """

    def __init__(self, policy: Deployed | SavedProgram, is_group: bool) -> None:
        self._function, self._batch_dims = policy, 2 if is_group else 1
        # The number of agents is None if any will do.
        if isinstance(policy, Deployed):
            policy.takes_active = is_group and "active" in cast(Any, policy.actor).in_keys
            examples = policy.example_inputs()
            self._agents = None if policy.shares_parameters else policy.agent.agents
        else:
            examples, self._agents = policy.example_inputs, policy.agents if is_group else None
        self._may_read_active = is_group and isinstance(policy, SavedProgram)
        (self._observation, *mask), self._keywords = examples
        self._takes_mask = bool(mask)
        self._state: Any = None

    def __call__(self, observation: Any, action_mask: Any = None, active: Any = None) -> Any:
        """The deterministic action.

        Args:
            observation: As the environment gives it. Entries that the policy does not read may
                be there or not.
            action_mask: Needed if the environment gives one in its info.
            active: For each agent, whether it takes part. By default all do.
        """
        given = _entries_read(observation, self._observation)
        first = next(iter(pytree.tree_leaves(given, _is_array)))
        batch = self._batch_shape(given)
        is_single = len(batch) < self._batch_dims
        batch = (1, *batch) if is_single else batch
        if self._agents is not None and batch[1] != self._agents:
            raise SetupError(f"this policy is for {self._agents} agents, but got {batch[1]}")

        def as_batch(values: Any, example: Tensor) -> Tensor:
            shape = (*batch, *example.shape[self._batch_dims :])
            return _as_tensor(values).to("cpu", example.dtype).reshape(shape)

        arguments = [pytree.tree_map(as_batch, given, self._observation, is_leaf=_is_array)]
        if self._takes_mask != (action_mask is not None):
            wanted = "needs the action_mask of the info" if self._takes_mask else "takes no mask"
            raise SetupError(f"this policy {wanted} as its second argument")
        if self._takes_mask:
            arguments.append(_flat_mask(action_mask, batch))
        keywords = {}
        if "active" not in self._keywords and self._may_read_active and active is not None:
            if not _as_tensor(active).all():
                raise SetupError(
                    "active: the policy's file cannot be told of inactive agents, since there were "
                    "none in training. Give load_policy the run's build=."
                )
        elif "active" in self._keywords:
            flags = torch.ones(batch) if active is None else active
            keywords["active"] = as_batch(flags, self._keywords["active"])

        def as_given(action: Tensor) -> Any:
            action = action[0] if is_single else action
            return action.to(first.device) if isinstance(first, Tensor) else action.numpy()[()]

        return pytree.tree_map(as_given, self._act(arguments, keywords, batch))

    def _batch_shape(self, given: Any) -> tuple[int, ...]:
        found = set()
        examples = pytree.tree_leaves(self._observation)
        for values, example in zip(pytree.tree_leaves(given, _is_array), examples, strict=True):
            shape, own = tuple(np.shape(values)), tuple(example.shape[self._batch_dims :])
            leading = len(shape) - len(own)
            if shape[leading:] != own or leading not in (self._batch_dims - 1, self._batch_dims):
                one = ("agents", *own) if self._batch_dims == 2 else own
                raise SetupError(
                    f"the policy takes an observation of shape {one}, or a batch of them, but got "
                    f"{shape}. With frame_stack, it takes the stack."
                )
            found.add(shape[:leading])
        if len(found) > 1:
            raise SetupError(f"the observation's entries have different batch sizes: {found}")
        return found.pop()

    @torch.no_grad()
    def _act(self, arguments: list[Any], keywords: dict[str, Any], batch: tuple[int, ...]) -> Any:
        if "state" not in self._keywords:
            return self._function(*arguments, **keywords)
        if self._state is None:
            self._state = resized(self._keywords["state"], batch)
        if self._remembered_batch() != batch:
            raise SetupError(
                f"the policy remembers a batch of shape {self._remembered_batch()}, but got one "
                f"of {batch}: call reset() first"
            )
        action, self._state = self._function(*arguments, **keywords, state=self._state)
        return action

    def _remembered_batch(self) -> tuple[int, ...]:
        return tuple(pytree.tree_leaves(self._state)[0].shape[: self._batch_dims])

    def reset(self, finished: Any = None) -> None:
        """Clear the memory, as when an episode begins; in a batch, only where `finished`."""
        if finished is None or self._state is None:
            self._state = None
            return
        flags, batch = _as_tensor(finished).cpu().bool().reshape(-1), self._remembered_batch()
        if len(flags) != batch[0]:
            raise SetupError(f"reset got {len(flags)} flags for a batch of {batch[0]}")

        def cleared(state: Tensor, blank: Tensor) -> Tensor:
            return torch.where(flags.view(-1, *[1] * (state.dim() - 1)), blank, state)

        self._state = pytree.tree_map(cleared, self._state, resized(self._keywords["state"], batch))


class LoadedGroups(dict[str, LoadedPolicy]):
    """Each group's policy by its name. It can be called with observations by group."""

    def __call__(
        self,
        observations: Mapping[str, Any],
        action_masks: Mapping[str, Any] | None = None,
        active: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        if not isinstance(observations, Mapping) or not observations.keys() <= self.keys():
            raise SetupError(f"give the observations in a dict, by the groups {list(self)}")
        masks, active = action_masks or {}, active or {}
        return {
            name: self[name](seen, masks.get(name), active.get(name))
            for name, seen in observations.items()
        }

    def reset(self, finished: Any = None) -> None:
        """Clear every group's memory."""
        for policy in self.values():
            policy.reset(finished)


def _is_array(value: object) -> bool:
    return isinstance(value, list)  # Of numbers. pytree would go into it.


def _as_tensor(values: Any) -> Tensor:
    return values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


def _entries_read(observation: Any, example: Any) -> Any:
    if isinstance(example, Tensor):
        return list(observation) if isinstance(observation, tuple) else observation
    names = example.keys() if isinstance(example, dict) else range(len(example))
    try:
        found = {name: _entries_read(observation[name], example[name]) for name in names}
    except (LookupError, TypeError):
        raise SetupError(
            f"the policy takes an observation with the entries {list(names)}"
        ) from None
    return found if isinstance(example, dict) else tuple(found.values())


def _flat_mask(mask: Any, batch: tuple[int, ...]) -> Tensor:
    """Gymnasium gives a tuple of masks where an action has several parts."""
    parts = mask if isinstance(mask, tuple) else (mask,)
    return torch.cat([_as_tensor(part).cpu().reshape(*batch, -1) != 0 for part in parts], -1)


class ExportedPolicy(Policy):
    """Stands in for an actor that was given in Python, which a run's record cannot rebuild."""

    def __init__(self, path: Path, agent: Spaces) -> None:
        super().__init__()
        self._module = program = SavedProgram(path)
        self.spaces = agent
        (observation, *mask), self._keywords = program.example_inputs
        self._takes_mask = bool(mask)
        self._entries = list(observation) if isinstance(observation, dict) else None
        self.in_keys, self.out_keys = ["observation"], ["action"]

    def initial_state(self, num_envs: int) -> dict[str, Any]:
        return dict(resized(self._keywords.get("state", {}), (num_envs, *self.spaces.agent_shape)))

    def act(self, inputs: Tree, deterministic: bool = False) -> dict[str, Any]:
        observation = unnest(self.spaces.observation, inputs["observation"])
        if self._entries is not None:
            # A TorchRL environment may give some of them beside its "observation".
            is_inside = isinstance(observation, dict) and observation.keys() >= {*self._entries}
            source = observation if is_inside else inputs
            observation = {name: source[name] for name in self._entries}
        arguments = [observation, inputs["action_mask"]] if self._takes_mask else [observation]
        keywords = {}
        if "active" in self._keywords:
            batch = pytree.tree_leaves(arguments)[0].shape[:2]
            keywords["active"] = inputs.get("active", torch.ones(*batch, 1, dtype=torch.bool))[
                ..., 0
            ]
        if "state" not in self._keywords:
            return self._as_entries(self._module(*arguments, **keywords))
        state = {key: inputs[key] for key in self._keywords["state"]}
        action, state = self._module(*arguments, **keywords, state=state)
        return self._as_entries(action) | {"next": state}

    def _as_entries(self, action: Any) -> dict[str, Any]:
        parts = leaves(self.spaces.action)
        return {"action": nest(parts, [lookup(action, leaf.path) for leaf in parts])}


def has_weights(program: SavedProgram, actor_state: Mapping[str, Any]) -> bool:
    """Whether the program was exported from an actor with that `state_dict`."""
    # With transforms, the actor lies a level deeper.
    own = {re.sub(r"^(actor\.)+", "", key): value for key, value in program.weights.items()}
    return all(torch.equal(own[key], actor_state[key]) for key in own.keys() & actor_state)


def loaded_policies(found: Mapping[str, Deployed | SavedProgram]) -> LoadedPolicy | LoadedGroups:
    policies = {group: LoadedPolicy(one, bool(group)) for group, one in found.items()}
    return policies[""] if "" in policies else LoadedGroups(policies)
