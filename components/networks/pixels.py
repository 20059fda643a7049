"""Scaling the pixels in a flat vector, where a `Preprocessor` can no longer tell what they are."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from truestep.components.networks.preprocessor import Preprocessor


def pixel_range(space: Space[Any]) -> float:
    """What an image is divided by, so that its brightest value is 1. For all else, 1."""
    if isinstance(space, spaces.Box) and Preprocessor(space).has_images:
        return float(space.high.max()) or 1.0
    return 1.0


def flat_ranges(space: Space[Any]) -> NDArray[np.float32]:
    """The `pixel_range` of each number that Gymnasium's `flatten` gives."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.values() if isinstance(space, spaces.Dict) else space.spaces
        return np.concatenate([flat_ranges(part) for part in parts])
    return np.full(spaces.flatdim(space), pixel_range(space), np.float32)
