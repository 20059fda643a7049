"""From raw observations of any supported space to what a network can read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from truestep.components.constants import Constants, whole_numbers
from truestep.components.envs.pixels import image_layout, is_image
from truestep.components.envs.spaces import Leaf, Tree, leaves, lookup, nest, select_entries, unnest
from truestep.components.envs.specs import observation_dtype
from truestep.components.envs.trees import flatten_last
from truestep.components.networks.normalizer import Normalizer
from truestep.components.ranks import Ranks

PADDING = "padding"
"""`[rows, steps]` flags for the frames that only fill up a sequence."""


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
        agent_ids: The size of the group, if each agent's index is to follow the vector, one-hot.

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
        agent_ids: int = 0,
    ) -> None:
        super().__init__()
        self.key, self._under = key, under
        self.input_space = select_entries(space, entries)
        parts = leaves(self.input_space, "observation")
        boxes = [leaf for leaf in parts if isinstance(leaf.space, spaces.Box)]
        self._images = {"/".join(("image", *p.key)): _Image(p) for p in boxes if is_image(p)}
        self._numbers = [(p.key, len(p.shape)) for p in boxes if not is_image(p)]
        one_hots = [_OneHot(leaf) for leaf in parts if not isinstance(leaf.space, spaces.Box)]
        self._one_hots = nn.ModuleList(one_hots)
        numbers = sum(leaf.size for leaf in boxes if not is_image(leaf))
        self.normalizer = Normalizer(numbers) if normalize and numbers else None
        self._like = torch.zeros(0)  # Its dtype follows the module's.

        self._ids = torch.eye(agent_ids) if agent_ids else None
        size = numbers + sum(one_hot.size for one_hot in one_hots) + agent_ids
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
            vector.append(self._numbers_for_the_network(observation))
        if self._only_numbers:
            return vector[0]
        vector += [one_hot(observation).to(self._like.dtype) for one_hot in self._one_hots]
        outputs = {
            name: image(observation, self._like.dtype) for name, image in self._images.items()
        }
        if self._ids is not None:
            batch = vector[0].shape[:-1] if vector else next(iter(outputs.values())).shape[:-3]
            vector.append(self._ids.expand(*batch, -1))
        if vector:
            outputs["vector"] = torch.cat(vector, -1)
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    def update(self, batch: Tree, ranks: Ranks | None = None) -> None:
        """Add a batch's observations to the statistics, without the masked or inactive ones."""
        if self.normalizer is None:
            return
        entries = lookup(batch, self._under)
        numbers = torch.cat([x.cpu().double() for x in self._flat_numbers(entries[self.key])], -1)
        valid = entries.get("active", None)
        if valid is not None:
            valid = valid[..., 0]
        elif "collector" in entries:
            valid = entries["collector"].get("mask", None)
        padding = batch.get(PADDING, None)
        if padding is not None:
            numbers, valid = numbers[~padding.cpu()], None if valid is None else valid[~padding]
        if valid is not None and valid.shape == numbers.shape[:-1]:
            numbers = numbers[valid.cpu()]
        self.normalizer.update(numbers.reshape(-1, numbers.shape[-1]), ranks)

    def _flat_numbers(self, observation: Tree) -> list[Tensor]:
        return [flatten_last(lookup(observation, key), dims) for key, dims in self._numbers]

    def _numbers_for_the_network(self, observation: Tree) -> Tensor:
        parts, dtype = self._flat_numbers(observation), self._like.dtype
        if self.normalizer is not None:
            normalized: Tensor = self.normalizer(*parts)
            return normalized
        parts = [part if part.dtype == dtype else part.to(dtype) for part in parts]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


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
        elements, values = zip(*columns, strict=True)
        self.element, self.value = torch.tensor(elements), whole_numbers(values)

    def forward(self, observation: Tree) -> Tensor:
        values = flatten_last(lookup(observation, self._key), self._dims)
        return values.index_select(-1, self.element) == self.value


class _Image:
    def __init__(self, leaf: Leaf) -> None:
        assert isinstance(leaf.space, spaces.Box)
        self._key, self._dims = leaf.key, len(leaf.shape)
        self._channels_last, self.shape = image_layout(leaf.shape)
        self._low = float(leaf.space.low.min())
        self._range = float(leaf.space.high.max()) - self._low or 1.0

    def __call__(self, observation: Tree, dtype: torch.dtype) -> Tensor:
        image: Tensor = lookup(observation, self._key)
        if self._channels_last:
            image = image.movedim(-1, -3)
        image = image.reshape(*image.shape[: -self._dims], *self.shape).to(dtype)
        return (image - self._low if self._low else image) / self._range


@dataclass(frozen=True)
class KeepStructure:
    """Marks a network that reads a Dict or Tuple observation as it is, and not as one vector.

    Each entry keeps its name, its shape and its values, behind a batch dimension: nothing is
    standardised, scaled or one-hot encoded. Flags are `bool`, and other whole numbers are `int64`,
    except bytes.

    Args:
        network: A module, or a function that makes one from the observation's space.
    """

    network: nn.Module | Callable[[Any], nn.Module]


class StructuredPreprocessor(Preprocessor):
    """Gives the entries of an observation in the types that `KeepStructure` describes."""

    def __init__(self, space: Space[Any], *, entries: Sequence[str] | None = None) -> None:
        super().__init__(space, entries=entries)
        self.space = self.input_space
        self._parts = leaves(self.space)

    def forward(self, observation: Tree) -> Tree:
        values = [
            lookup(observation, leaf.key).to(input_dtype(leaf, self._like.dtype))
            for leaf in self._parts
        ]
        return unnest(self.space, nest(self._parts, values))


def input_dtype(leaf: Leaf, floats: torch.dtype) -> torch.dtype:
    """The type in which a network is given this part of its input space."""
    if isinstance(leaf.space, spaces.MultiBinary) or leaf.space.dtype == np.bool_:
        return torch.bool
    stored = observation_dtype(leaf)
    return floats if stored.is_floating_point else stored
