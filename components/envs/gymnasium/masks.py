"""From the action mask that a Gymnasium environment gives to one array of flags."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from truestep.components.envs.spaces import discrete_leaves, lookup


def flat_mask(mask: Any, action_space: Space[Any], size: int, newest: bool) -> np.ndarray[Any, Any]:
    """The flags in the order of the action space, whatever the order of a mask's own keys.

    With `newest`, the mask is part of a stack of frames. A ValueError says what is wrong with it.
    """
    pieces = [(mask, size)]
    if isinstance(mask, Mapping):
        try:
            parts = discrete_leaves(action_space)
            pieces = [(lookup(mask, part.path), sum(part.choices()[0])) for part in parts]
        except (LookupError, TypeError) as error:
            raise ValueError(f"action_mask has no entry {error}") from None
    flat = [_flatten(piece, newest) for piece, _ in pieces]
    for flags, (_, needed) in zip(flat, pieces, strict=True):
        if len(flags) != needed:
            raise ValueError(f"action_mask has {len(flags)} flags where {needed} are needed")
        if ((flags != 0) & (flags != 1)).any():
            raise ValueError(f"action_mask must be 1 if allowed and 0 if not, but is {flags}")
    return np.concatenate(flat).astype(bool)


def _flatten(mask: Any, newest: bool) -> np.ndarray[Any, Any]:
    if isinstance(mask, tuple | list) and not np.isscalar(mask[0]):
        return np.concatenate([_flatten(part, newest) for part in mask])
    return np.asarray(mask[-1] if newest else mask).ravel()
