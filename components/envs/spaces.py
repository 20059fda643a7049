"""Gymnasium spaces as lists of leaves. This module imports no torch, so env workers stay light.

A value of a Dict or Tuple space is stored as nested mappings with string keys (a Tuple's are
"0", "1", ...), which is what a TensorDict can hold.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space

from truestep.components.errors import SetupError

Tree = Any
"""A tensor, or nested mappings of tensors."""

LeafSpace = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


# TorchRL's specs cannot have entries named like their attributes or their constructor's arguments.
RESERVED_NAMES = frozenset(
    {"batch_size", "device", "dtype", "names", "shape", "space"}
    | {"self", "cls", "data_cls", "step_mdp_static"}
)

# From here on, neighbouring float32 numbers are more than 0.001 apart.
LARGE = 2**14


def stored_name(name: object) -> str:
    return f"{name}_" if name in RESERVED_NAMES else str(name)


@dataclass(frozen=True)
class Entry:
    """A tensor that a TorchRL environment gives. Its shape is that for one environment."""

    key: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype


_TO_FIT = ("observation", "action", "masked", "agents")


@dataclass(frozen=True)
class Spaces:
    """What one agent sees and does.

    Attributes:
        observation: One agent's observation space.
        action: One agent's action space.
        masked: Whether observations come with an `action_mask`.
        agents: The size of the group, whose tensors are `[batch, agents, ...]`. None for a
            single-agent environment, whose tensors have no such dimension.
        observed_as: For a TorchRL environment, its own key of each leaf of the observation.
        other_entries: For a TorchRL environment, the tensors that it gives besides "observation".
        state: The space of the environment's own "state", a vector at the root of its batches
            that all groups share. None if it has none.
        marks_active: Whether observations come with "active", since agents may be absent.
        float64: Whether float64 observations are stored as such, since they are too large to round.
    """

    observation: Space[Any]
    action: Space[Any]
    masked: bool = False
    agents: int | None = None
    state: spaces.Box | None = None
    observed_as: tuple[tuple[str, ...], ...] = ()
    other_entries: tuple[Entry, ...] = ()
    marks_active: bool = False
    float64: bool = False

    @property
    def agent_shape(self) -> tuple[int, ...]:
        return () if self.agents is None else (self.agents,)

    def fits(self, other: "Spaces") -> bool:
        """Whether a policy for one can act in the other."""
        return all(getattr(self, name) == getattr(other, name) for name in _TO_FIT)

    def misfit(self, needed: "Spaces") -> str:
        """Where it does not fit, as words that follow "it has"."""
        name = next(x for x in _TO_FIT if getattr(self, x) != getattr(needed, x))
        hint = " (is frame_stack the same?)" if name == "observation" else ""
        return f"{name}={getattr(self, name)}, where {getattr(needed, name)} is needed{hint}"


@dataclass(frozen=True)
class Leaf:
    """A part of a space that is one array."""

    path: tuple[Any, ...]
    space: LeafSpace

    @property
    def key(self) -> tuple[str, ...]:
        return tuple(map(stored_name, self.path))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.space.shape or ())

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    def choices(self) -> tuple[list[int], list[int]]:
        """For each element of a discrete leaf: how many values it has, and the first of them."""
        if isinstance(self.space, spaces.Discrete):
            return [int(self.space.n)], [int(self.space.start)]
        if isinstance(self.space, spaces.MultiDiscrete):
            return self.space.nvec.ravel().tolist(), self.space.start.ravel().tolist()
        return [2] * self.size, [0] * self.size

    def describe(self, role: str) -> str:
        return role + "".join(f"[{part!r}]" for part in self.path)


def leaves(space: Space[Any], role: str = "space") -> list[Leaf]:
    found = list(_walk(space, (), role))
    if not found:
        raise SetupError(f"the {role} space {space} is empty")
    return found


def _walk(space: Space[Any], path: tuple[Any, ...], role: str) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for name, part in parts:
            yield from _walk(part, (*path, name), role)
    elif isinstance(space, LeafSpace):
        yield Leaf(path, space)
    else:
        where = "".join(f"[{part!r}]" for part in path)
        kind = type(space)
        name = kind.__name__ if isinstance(space, Space) else f"{kind.__module__}.{kind.__name__}"
        raise SetupError(
            f"the {role}{where} space is a {name}, which is not supported. Use Gymnasium's Box, "
            "Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of these."
        )


def readable_part(space: Space[Any]) -> Space[Any]:
    """The space without those entries of its Dicts that are not made of arrays."""
    if not isinstance(space, spaces.Dict):
        return space
    parts = [(name, readable_part(part)) for name, part in space.items() if _has_arrays(part)]
    return spaces.Dict(parts)


def unreadable_entries(space: Space[Any]) -> list[str]:
    """What `readable_part` leaves out. Nothing if it would leave nothing, which is an error."""
    if not (isinstance(space, spaces.Dict) and _has_arrays(space)):
        return []
    found = []
    for name, part in space.items():
        if _has_arrays(part):
            found += [f"[{name!r}]{inner}" for inner in unreadable_entries(part)]
        else:
            found.append(f"[{name!r}] (a {type(part).__name__})")
    return found


def _has_arrays(space: Space[Any]) -> bool:
    if isinstance(space, spaces.Dict):
        return not space.spaces or any(map(_has_arrays, space.values()))
    if isinstance(space, spaces.Tuple):
        return all(map(_has_arrays, space))
    return isinstance(space, LeafSpace)


def lookup(tree: Any, path: Iterable[Any]) -> Any:
    for part in path:
        tree = tree[part]
    return tree


def nest(parts: Iterable[Leaf], values: Iterable[Any]) -> Tree:
    """The stored form of a value, from its leaves."""
    tree: dict[str, Any] = {}
    for leaf, value in zip(parts, values, strict=True):
        if not leaf.path:
            return value
        *parents, last = leaf.key
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[last] = value
    return tree


def unnest(space: Space[Any], tree: Tree) -> Any:
    """A stored value in the environment's own form, with its tuples and its own keys."""
    if isinstance(space, spaces.Dict):
        return {name: unnest(part, tree.get(stored_name(name), {})) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(unnest(part, tree.get(str(i), {})) for i, part in enumerate(space))
    return tree


def select_entries(space: Space[Any], names: Iterable[str] | None) -> Space[Any]:
    """A Dict space with only the entries `names`. None keeps the whole space."""
    if names is None:
        return space
    entries: Mapping[str, Any] = space.spaces if isinstance(space, spaces.Dict) else {}
    for name in names:
        if name not in entries:
            have = f"its entries are {list(entries)}" if entries else "it is not a Dict"
            raise SetupError(f"the observation space has no entry {name!r}: {have}")
    return spaces.Dict([(name, part) for name, part in entries.items() if name in names])


def discrete_leaves(space: Space[Any]) -> list[Leaf]:
    return [leaf for leaf in leaves(space) if not isinstance(leaf.space, spaces.Box)]


def mask_size(action_space: Space[Any]) -> int:
    """The length of an action mask: one flag for each value of each discrete element."""
    return sum(sum(leaf.choices()[0]) for leaf in discrete_leaves(action_space))


def is_too_large_to_round(space: Space[Any], observation: Any) -> bool:
    """Whether a float64 part of an observation is so large that float32 would blur it."""
    wide = (leaf for leaf in leaves(space, "observation") if leaf.space.dtype == np.float64)
    return any(np.abs(lookup(observation, leaf.path)).max(initial=0) >= LARGE for leaf in wide)


def stacked_space(space: Space[Any], frames: int) -> Space[Any]:
    """Choices and flags stay what they are, where Gymnasium would make amounts of them."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, stacked_space(part, frames)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(stacked_space(part, frames) for part in space)
    if isinstance(space, spaces.MultiDiscrete):
        sizes, starts = (np.stack([values] * frames) for values in (space.nvec, space.start))
        return spaces.MultiDiscrete(sizes, space.dtype, start=starts)
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary((frames, *space.shape))
    return batch_space(space, frames)
