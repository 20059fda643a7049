"""Between Gymnasium's spaces, TorchRL's specs and plain data."""

import typing
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torchrl import data

from truestep.components.envs.spaces import Leaf, LeafSpace, Spaces, leaves, mask_size, nest
from truestep.components.errors import SetupError

_LEAF_SPACES: dict[str, Any] = {cls.__name__: cls for cls in typing.get_args(LeafSpace)}
_ARGUMENTS = {
    "Box": ("low", "high", "shape"),
    "Discrete": ("n", "start"),
    "MultiDiscrete": ("nvec", "start"),
}


def observation_dtype(leaf: Leaf, float64: bool = False) -> torch.dtype:
    """Bytes stay bytes, so that images are small. Floats take torch's default precision."""
    if float64 and leaf.space.dtype == np.float64:
        return torch.float64
    if leaf.space.dtype == np.uint8:
        return torch.uint8
    floating = np.issubdtype(leaf.space.dtype, np.floating)
    return torch.get_default_dtype() if floating else torch.int64


def action_dtype(leaf: Leaf) -> torch.dtype:
    """The space's own, so that an action lies in it; but torch has no wide unsigned arithmetic."""
    dtype = torch.from_numpy(np.zeros(0, leaf.space.dtype)).dtype
    return torch.int64 if dtype in (torch.uint16, torch.uint32, torch.uint64) else dtype


def observation_specs(agent: Spaces, batch: tuple[int, ...]) -> dict[str, Any]:
    parts = leaves(agent.observation, "observation")
    found = [
        data.Unbounded((*batch, *p.shape), dtype=observation_dtype(p, agent.float64)) for p in parts
    ]
    specs = {"observation": _composite(nest(parts, found), batch)}
    if agent.masked:
        size = mask_size(agent.action)
        specs["action_mask"] = data.Binary(size, (*batch, size), dtype=torch.bool)
    return specs


def action_spec(agent: Spaces, batch: tuple[int, ...]) -> Any:
    parts = leaves(agent.action, "action")
    return _composite(nest(parts, [_leaf_action_spec(leaf, batch) for leaf in parts]), batch)


def _leaf_action_spec(leaf: Leaf, batch: tuple[int, ...]) -> Any:
    shape, dtype = (*batch, *leaf.shape), action_dtype(leaf)
    if isinstance(leaf.space, spaces.Box):
        low, high = leaf.space.low, leaf.space.high
    else:
        sizes, starts = (np.reshape(values, leaf.shape) for values in leaf.choices())
        if isinstance(leaf.space, spaces.Discrete) and starts == 0:
            return data.Categorical(int(sizes), shape, dtype=dtype)
        low, high = starts, starts + sizes - 1
    bounds = (torch.tensor(bound).to(dtype).expand(shape) for bound in (low, high))
    return data.Bounded(*bounds, shape, dtype=dtype)


def _composite(tree: Any, batch: tuple[int, ...]) -> Any:
    if not isinstance(tree, dict):
        return tree
    return data.Composite({key: _composite(part, batch) for key, part in tree.items()}, shape=batch)


def space_from_spec(spec: Any) -> Space[Any]:
    """The space of an unbatched TorchRL spec."""
    if isinstance(spec, Space):
        return spec
    if isinstance(spec, data.Composite):
        return spaces.Dict([(key, space_from_spec(part)) for key, part in spec.items()])
    shape = tuple(spec.shape)
    if isinstance(spec, data.Binary):
        return spaces.MultiBinary(shape)
    if isinstance(spec, data.MultiCategorical):
        return spaces.MultiDiscrete(spec.nvec.expand(shape).cpu().numpy())
    if isinstance(spec, data.Categorical):
        return spaces.MultiDiscrete(np.full(shape, spec.n)) if shape else spaces.Discrete(spec.n)
    if isinstance(spec, data.OneHot):
        raise SetupError("a one-hot spec inside a Composite is not supported; use a Categorical")
    if isinstance(spec, data.Bounded):
        low, high = (bound.cpu().numpy() for bound in (spec.space.low, spec.space.high))
        return spaces.Box(low, high, shape, low.dtype)
    if spec.dtype == torch.uint8:
        return spaces.Box(0, 255, shape, np.uint8)
    return spaces.Box(
        -np.inf, np.inf, shape, np.float64 if spec.dtype == torch.float64 else np.float32
    )


def spaces_to_data(agent: Spaces) -> dict[str, Any]:
    """What a policy is made from, as a checkpoint can hold it."""
    plain = {name: getattr(agent, name) for name in ("masked", "agents", "marks_active", "float64")}
    return plain | {name: _to_data(getattr(agent, name)) for name in ("observation", "action")}


def spaces_from_data(stored: Mapping[str, Any]) -> Spaces:
    made = {name: _from_data(*stored[name]) for name in ("observation", "action")}
    return Spaces(**{**stored, **made})


def _to_data(space: Any) -> tuple[str, dict[str, Any]]:
    if isinstance(space, spaces.Dict):
        return "Dict", {"parts": [(name, _to_data(part)) for name, part in space.items()]}
    if isinstance(space, spaces.Tuple):
        return "Tuple", {"parts": list(enumerate(map(_to_data, space)))}
    if isinstance(space, spaces.MultiBinary):
        return "MultiBinary", {"n": space.shape}
    kind = next(name for name, cls in _LEAF_SPACES.items() if isinstance(space, cls))
    arguments = {name: getattr(space, name) for name in _ARGUMENTS[kind]}
    for side in arguments.keys() & {"low", "high"}:  # An image's would be as large as the image.
        if len(np.unique(arguments[side])) == 1:
            arguments[side] = arguments[side].flat[0]
    return kind, arguments | {"dtype": space.dtype.name}


def _from_data(kind: str, arguments: Mapping[str, Any]) -> Space[Any]:
    if kind in _LEAF_SPACES:
        leaf: Space[Any] = _LEAF_SPACES[kind](**arguments)
        return leaf
    parts = [(name, _from_data(*part)) for name, part in arguments["parts"]]
    return spaces.Dict(parts) if kind == "Dict" else spaces.Tuple(part for _, part in parts)
