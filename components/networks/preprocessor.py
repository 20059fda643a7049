"""From raw observations of any supported space to what a network can read."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from truestep.components.envs.spaces import Leaf, Tree, leaves, lookup, select_entries
from truestep.components.networks.constants import Constants
from truestep.components.networks.normalizer import Normalizer
from truestep.components.optim.ranks import Ranks

PADDING = "padding"
"""`[rows, steps]` flags for the frames that only fill up a sequence."""

_SMALLEST_IMAGE = 8


class Preprocessor(Constants):
    """Flattens, one-hot encodes and normalises an observation, and scales its images.

    The result is a float `[..., size]` vector; or, for a lone image, `[..., channels, height,
    width]` between 0 and 1; or, for a mix, a dict of `"vector"` and each image by its path.

    Args:
        space: The raw observation space.
        normalize: Whether Box entries other than images are standardised.
        entries: The entries of a Dict space to read. By default all.
        key: Where `update` finds the observations in a batch.
        under: The path to the entries that `update` reads, if they are not at the batch's root.

    Attributes:
        input_space: The part of the raw space that is read.
        space: The space of the result.
    """

    def __init__(
        self,
        space: Space[Any],
        *,
        normalize: bool = False,
        entries: Sequence[str] | None = None,
        key: str = "observation",
        under: tuple[str, ...] = (),
    ) -> None:
        super().__init__()
        self.key, self._under = key, under
        self.input_space = select_entries(space, entries)
        parts = leaves(self.input_space, "observation")
        boxes = [leaf for leaf in parts if isinstance(leaf.space, spaces.Box)]
        self._images = {"/".join(("image", *p.key)): _Image(p) for p in boxes if _is_image(p)}
        self._numbers = [(p.key, len(p.shape)) for p in boxes if not _is_image(p)]
        one_hots = [_OneHot(leaf) for leaf in parts if not isinstance(leaf.space, spaces.Box)]
        self._one_hots = nn.ModuleList(one_hots)
        numbers = sum(leaf.size for leaf in boxes if not _is_image(leaf))
        self.normalizer = Normalizer(numbers) if normalize and numbers else None
        self._like = torch.zeros(0)  # Its dtype follows the module's.

        size = numbers + sum(one_hot.size for one_hot in one_hots)
        outputs = {name: spaces.Box(0, 1, image.shape) for name, image in self._images.items()}
        if size:
            outputs["vector"] = spaces.Box(-np.inf, np.inf, (size,))
        self.space: Space[Any] = (
            next(iter(outputs.values()))
            if len(outputs) == 1
            else spaces.Dict(list(outputs.items()))
        )
        self._only_numbers = size == numbers and not self._images

    @property
    def has_images(self) -> bool:
        return bool(self._images)

    def forward(self, observation: Tree) -> Tree:
        vector = []
        if self._numbers:
            numbers, normalizer = self._flat_numbers(observation), self.normalizer
            vector.append(numbers if normalizer is None else normalizer(numbers))
        if self._only_numbers:
            return vector[0]
        vector += [one_hot(observation).to(self._like.dtype) for one_hot in self._one_hots]
        outputs = {
            name: image(observation, self._like.dtype) for name, image in self._images.items()
        }
        if vector:
            outputs["vector"] = torch.cat(vector, -1)
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    def update(self, batch: Tree, ranks: Ranks | None = None) -> None:
        """Add a batch's observations to the statistics, without the masked or inactive ones."""
        if self.normalizer is None:
            return
        entries = lookup(batch, self._under)
        numbers = self._flat_numbers(entries[self.key])
        valid = entries.get("active", None)
        if valid is not None:
            valid = valid[..., 0]
        elif "collector" in entries:
            valid = entries["collector"].get("mask", None)
        padding = batch.get(PADDING, None)
        if padding is not None:
            numbers, valid = numbers[~padding], None if valid is None else valid[~padding]
        if valid is not None and valid.shape == numbers.shape[:-1]:
            numbers = numbers[valid]
        self.normalizer.update(numbers.reshape(-1, numbers.shape[-1]), ranks)

    def _flat_numbers(self, observation: Tree) -> Tensor:
        dtype, parts = self._like.dtype, []
        for key, dims in self._numbers:
            part = flatten_last(lookup(observation, key), dims)
            parts.append(part if part.dtype == dtype else part.to(dtype))
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def flatten_last(values: Tensor, dims: int) -> Tensor:
    """Merge the last `dims` dimensions into one, which for zero dimensions has size 1."""
    if dims == 1:
        return values
    return values.unsqueeze(-1) if dims == 0 else values.flatten(-dims)


class _OneHot(Constants):
    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self._key, self._dims = leaf.key, len(leaf.shape)
        columns = [
            (element, value)
            for element, (size, start) in enumerate(zip(*leaf.choices(), strict=True))
            for value in (
                [1] if isinstance(leaf.space, spaces.MultiBinary) else range(start, start + size)
            )
        ]
        self.size = len(columns)
        self.element, self.value = (torch.tensor(side) for side in zip(*columns, strict=True))

    def forward(self, observation: Tree) -> Tensor:
        values = flatten_last(lookup(observation, self._key), self._dims)
        return values.index_select(-1, self.element) == self.value


def _layout(shape: tuple[int, ...]) -> tuple[bool, tuple[int, int, int]]:
    """Whether channels come last, and the shape with stacked frames merged into the channels."""
    channels_last = False
    if len(shape) > 2:
        # Two equal neighbours are the height and the width. Otherwise channels are the fewest.
        first, middle, last = shape[-3:]
        channels_last = middle != last and (first == middle or last < first)
    height, width = shape[-3:-1] if channels_last else shape[-2:]
    return channels_last, (int(np.prod(shape)) // (height * width), height, width)


def _is_image(leaf: Leaf) -> bool:
    """A Box of bytes with 2 to 4 dimensions, or of pixel values with 3 or 4, at least 8 by 8."""
    assert isinstance(leaf.space, spaces.Box)
    low, high = float(leaf.space.low.min()), float(leaf.space.high.max())
    if leaf.space.dtype == np.uint8:
        plausible = 2 <= len(leaf.shape) <= 4
    else:
        plausible = 3 <= len(leaf.shape) <= 4 and low >= -1 and high <= 255
    return plausible and min(_layout(leaf.shape)[1][1:]) >= _SMALLEST_IMAGE


class _Image:
    def __init__(self, leaf: Leaf) -> None:
        assert isinstance(leaf.space, spaces.Box)
        self._key, self._dims = leaf.key, len(leaf.shape)
        self._channels_last, self.shape = _layout(leaf.shape)
        self._low = float(leaf.space.low.min())
        self._range = float(leaf.space.high.max()) - self._low or 1.0

    def __call__(self, observation: Tree, dtype: torch.dtype) -> Tensor:
        image: Tensor = lookup(observation, self._key)
        if self._channels_last:
            image = image.movedim(-1, -3)
        image = image.reshape(*image.shape[: -self._dims], *self.shape).to(dtype)
        return (image - self._low if self._low else image) / self._range
