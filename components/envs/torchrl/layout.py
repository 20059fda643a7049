"""Where a TorchRL environment keeps what Truestep calls an agent's observation and action."""

import dataclasses
from typing import Any

import torch
from gymnasium import Space, spaces
from tensordict import TensorDictBase
from torch import Tensor
from torchrl import data
from torchrl.envs import EnvBase

from truestep.components.envs.batched import DONE_KEYS
from truestep.components.envs.spaces import Entry, Spaces, Tree, leaves, lookup, nest
from truestep.components.envs.specs import observation_dtype, space_from_spec
from truestep.components.errors import SetupError

Key = tuple[str, ...]

TIME_LIMIT_KEY = "steps_of_limit"
"""Where the `StepCounter` of `max_episode_steps` counts."""

# TorchRL's transforms and wrappers add these for their own ends.
BOOKKEEPING = frozenset(
    {"info", "action_mask", "step_count", "is_init", "episode_reward", "traj_count", "mask"}
    | {TIME_LIMIT_KEY}
)


def as_key(key: Any) -> Key:
    return (key,) if isinstance(key, str) else tuple(key)


def group_names(env: EnvBase) -> list[str]:
    """The agent groups that act in the environment. A single agent is the group ""."""
    actions = env.full_action_spec_unbatched
    names = [
        name
        for name, spec in actions.items()
        if name != "action" and isinstance(spec, data.Composite) and spec.ndim == 1
    ]
    return names or [""]


def numeric_keys(spec: Any) -> list[Key]:
    """The keys of a Composite's tensors."""
    items = spec.items(True, True)
    return [as_key(key) for key, part in items if not isinstance(part, data.NonTensor)]


def other_entries(spec: Any) -> tuple[Entry, ...]:
    """The tensors of an unbatched observation spec that an actor might read, but for the usual."""
    keys = [k for k in numeric_keys(spec) if k[0] not in ("observation", "action_mask", "info")]
    return tuple(Entry(key, tuple(spec[key].shape), spec[key].dtype) for key in keys)


class Layout:
    """One group's entries in a TorchRL environment.

    The observation is the entry "observation". Without one, it is the only entry, or a Dict of all
    of them. The action is found in the same way, and is an index where the spec is one-hot.

    Args:
        env: Only its specs are read.
        group: The group's name.
        only: The entries to make the observation of, in place of "observation".

    Attributes:
        spaces: Those of one agent.
        observed: The key of each leaf of the observation.
        others: The keys, within the group, of the other tensors that the environment gives.
        unread: The names of those that look like observations.
    """

    def __init__(self, env: EnvBase, group: str = "", only: set[Key] | None = None) -> None:
        self.root: Key = (group,) if group else ()
        seen, acted = env.full_observation_spec_unbatched, env.full_action_spec_unbatched
        if group:
            seen, acted = seen[group], acted[group]
        self.agent_shape = tuple(acted.shape)
        given = [key for key in numeric_keys(seen) if key[0] != "info"]
        names = list(dict.fromkeys(key[0] for key in given if key[0] not in BOOKKEEPING))
        chosen = ["observation"] if "observation" in names else names
        if only is not None:
            chosen = [name for name in names if any(key[len(self.root)] == name for key in only)]
        if not chosen or not acted.keys():
            raise SetupError(
                f"the environment needs an observation and an action, but it gives {list(seen)} "
                f"and takes {list(acted)}"
            )
        is_bare = len(names) == 1 or chosen == ["observation"]
        where, observation = self._part(seen, chosen, is_bare)
        self._observation_leaves = leaves(observation, "observation")
        self.observed = [(*where, *leaf.path) for leaf in self._observation_leaves]
        self.others = [key for key in given if key[0] != "observation"]
        self.unread = [name for name in names if name not in (*chosen, "active", *DONE_KEYS)]

        where, action = self._part(acted, list(acted.keys()), len(acted.keys()) == 1, indices=True)
        self._action_leaves = leaves(action, "action")
        self.action_keys = [(*where, *leaf.path) for leaf in self._action_leaves]
        self._action_specs = [acted[key[len(self.root) :]] for key in self.action_keys]
        agents = self.agent_shape[0] if group else None
        masked, keys = ("action_mask",) in given, tuple(k[len(self.root) :] for k in self.observed)
        self.spaces: Spaces = Spaces(
            observation,
            action,
            masked,
            agents,
            observed_as=keys,
            other_entries=other_entries(seen),
            marks_active=bool(group) and "active" in seen,
        )

    def _part(
        self, spec: Any, names: list[str], is_bare: bool, indices: bool = False
    ) -> tuple[Key, Space[Any]]:
        """Where the entries `names` lie, and their space."""
        if is_bare:
            return (*self.root, names[0]), self._space(spec[names[0]], indices)
        return self.root, spaces.Dict([(n, self._space(spec[n], indices)) for n in names])

    def _space(self, spec: Any, indices: bool) -> Space[Any]:
        if isinstance(spec, data.Composite):
            parts = [(n, x) for n, x in spec.items() if not isinstance(x, data.NonTensor)]
            return spaces.Dict([(name, self._space(part, indices)) for name, part in parts])
        if isinstance(spec, data.Stacked):
            raise SetupError("the agents of a group must have the same specs: change group_map")
        spec = spec[0] if self.agent_shape else spec
        if not isinstance(spec, data.OneHot):
            return space_from_spec(spec)
        if indices:
            return space_from_spec(spec.to_categorical_spec())
        return spaces.MultiBinary(tuple(spec.shape))

    def ignore_mask(self) -> None:
        self.others = [key for key in self.others if key != ("action_mask",)]
        self.spaces = dataclasses.replace(self.spaces, masked=False)

    def read(self, entries: TensorDictBase) -> dict[str, Any]:
        """The group's inputs for a policy: "observation", and the others under their own keys."""
        parts = zip(self.observed, self._observation_leaves, strict=True)
        values = [
            entries.get(key).to(observation_dtype(leaf, self.spaces.float64)) for key, leaf in parts
        ]
        inputs = {"observation": nest(self._observation_leaves, values)}
        for key in self.others:
            value = entries.get((*self.root, *key), None)
            if value is not None:
                branch = inputs
                for name in key[:-1]:
                    branch = branch.setdefault(name, {})
                branch[key[-1]] = value
        return inputs

    def observation_entries(self, observation: Tree) -> dict[Key, Tensor]:
        """The reverse of `read`, for the observation."""
        parts = zip(self.observed, self._observation_leaves, strict=True)
        return {key: lookup(observation, leaf.key) for key, leaf in parts}

    def action_entries(self, action: Tree, batch_dims: int = 1) -> dict[Key, Tensor]:
        """A batch of actions as the environment takes it. A one-hot action may be one already."""
        entries = {}
        for key, leaf, spec in self._each_action():
            value = lookup(action, leaf.key)
            if isinstance(spec, data.OneHot) and value.shape[batch_dims:] != spec.shape:
                value = _one_hot(value, leaf.choices()[0], spec)
            entries[key] = value.to(spec.dtype).reshape(*value.shape[:batch_dims], *spec.shape)
        return entries

    def action_from(self, entries: TensorDictBase) -> Tree:
        """The reverse of `action_entries`."""
        values = []
        for key, leaf, spec in self._each_action():
            value = entries.get(key)
            if isinstance(spec, data.OneHot):
                pieces = value.long().split(leaf.choices()[0], -1)
                value = torch.stack([piece.argmax(-1) for piece in pieces], -1)
                value = value if leaf.shape else value[..., 0]
            values.append(value)
        return nest(self._action_leaves, values)

    def _each_action(self) -> list[tuple[Key, Any, Any]]:
        return list(zip(self.action_keys, self._action_leaves, self._action_specs, strict=True))


def _one_hot(indices: Tensor, sizes: list[int], spec: Any) -> Tensor:
    columns = indices.unbind(-1) if isinstance(spec, data.MultiOneHot) else [indices]
    flags = [
        column[..., None] == torch.arange(size, device=indices.device)
        for column, size in zip(columns, sizes, strict=False)
    ]
    return torch.cat(flags, -1)
