"""Telling images from other arrays, and the range of their pixels."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from truestep.components.envs.spaces import Leaf

_SMALLEST_IMAGE = 8


def image_layout(shape: tuple[int, ...]) -> tuple[bool, tuple[int, int, int]]:
    """Whether channels come last, and the shape with stacked frames merged into the channels."""
    channels_last = False
    if len(shape) > 2:
        # Two equal neighbours are the height and the width. Otherwise channels are the fewest.
        first, middle, last = shape[-3:]
        channels_last = middle != last and (first == middle or last < first)
    height, width = shape[-3:-1] if channels_last else shape[-2:]
    return channels_last, (int(np.prod(shape)) // (height * width), height, width)


def is_image(leaf: Leaf) -> bool:
    """A Box of bytes with 2 to 4 dimensions, or of pixel values with 3 or 4, at least 8 by 8."""
    assert isinstance(leaf.space, spaces.Box)
    low, high = float(leaf.space.low.min()), float(leaf.space.high.max())
    if leaf.space.dtype == np.uint8:
        plausible = 2 <= len(leaf.shape) <= 4
    else:
        plausible = 3 <= len(leaf.shape) <= 4 and low >= -1 and high <= 255
    return plausible and min(image_layout(leaf.shape)[1][1:]) >= _SMALLEST_IMAGE


def pixel_range(space: Space[Any]) -> float:
    """What an image is divided by, so that its brightest value is 1. For all else, 1."""
    if isinstance(space, spaces.Box) and is_image(Leaf((), space)):
        return float(space.high.max()) or 1.0
    return 1.0


def flat_ranges(space: Space[Any]) -> NDArray[np.float32]:
    """The `pixel_range` of each number that Gymnasium's `flatten` gives."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.values() if isinstance(space, spaces.Dict) else space.spaces
        return np.concatenate([flat_ranges(part) for part in parts])
    return np.full(spaces.flatdim(space), pixel_range(space), np.float32)
