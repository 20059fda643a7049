"""Any supported action space as some continuous values and some categorical choices."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from truestep.components.constants import Constants, whole_numbers
from truestep.components.envs.spaces import Leaf, Tree, leaves, lookup, nest
from truestep.components.envs.specs import action_dtype
from truestep.components.envs.trees import flatten_last
from truestep.components.errors import SetupError

# Some environments spell "no bound" as the largest float.
_NO_BOUND = 1e30
# Finite, so that a forbidden choice adds 0 * logit = 0 to the entropy, not NaN.
_FORBIDDEN = -1e9


class ActionLayout(Constants):
    """Converts between actions and a network's view of them.

    That view is `[..., continuous]` values, on which finite bounds lie at -1 and 1, and
    `[..., len(choices)]` indices that start at 0.
    """

    def __init__(self, space: Space[Any]) -> None:
        super().__init__()
        self.space = space
        parts = leaves(space, "action")
        boxes = [leaf for leaf in parts if isinstance(leaf.space, spaces.Box)]
        self._boxes: Any = nn.ModuleList(map(_Box, boxes))
        self._discrete = [leaf for leaf in parts if not isinstance(leaf.space, spaces.Box)]
        self._discrete_forms = [(leaf.shape, action_dtype(leaf)) for leaf in self._discrete]
        self._discrete_sizes = [leaf.size for leaf in self._discrete]
        self._box_sizes = [leaf.size for leaf in boxes]
        self._order = boxes + self._discrete
        self.choices = [size for leaf in self._discrete for size in leaf.choices()[0]]
        low, high = (
            torch.tensor(
                [x for box in self._boxes for x in getattr(box, side).flatten().tolist()],
                dtype=torch.float64,
            )
            for side in ("low", "high")
        )
        self.continuous = len(low)
        self.bounded = bounded = (low > -_NO_BOUND) & (high < _NO_BOUND)
        self.all_bounded = bool(bounded.all())
        center = torch.where(bounded, (low + high) / 2, torch.zeros_like(low).clamp(low, high))
        radius = torch.where(bounded & (high > low), (high - low) / 2, 1.0)
        self.center, self.radius = (x.to(torch.get_default_dtype()) for x in (center, radius))

        starts = [start for leaf in self._discrete for start in leaf.choices()[1]]
        self._starts = whole_numbers(starts)
        self._has_offsets = any(starts)
        self._equal_choices = len(set(self.choices)) == 1

    def to_action(self, values: Tensor | None, indices: Tensor | None) -> Tree:
        """The action in the environment's units and dtypes, clipped to its bounds."""
        found = []
        if values is not None:
            pieces = _split(self.in_env_units(values), self._box_sizes)
            found += [box.clip(piece) for box, piece in zip(self._boxes, pieces, strict=True)]
        if indices is not None:
            indices = indices + self._starts if self._has_offsets else indices
            pieces = _split(indices, self._discrete_sizes)
            for piece, (shape, dtype) in zip(pieces, self._discrete_forms, strict=True):
                found.append(_cast(_shaped(piece, shape), dtype))
        return nest(self._order, found)

    def in_env_units(self, values: Tensor) -> Tensor:
        return torch.addcmul(self.center, values, self.radius)

    def values_of(self, action: Tree) -> Tensor:
        parts = [_flat(action, box.leaf) for box in self._boxes]
        values = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        return (_cast(values, self.center.dtype) - self.center) / self.radius

    def indices_of(self, action: Tree) -> Tensor:
        parts = [_flat(action, leaf).long() for leaf in self._discrete]
        return torch.cat(parts, -1) - self._starts

    def draw_noise(self, batch: Sequence[int]) -> dict[str, Tensor]:
        """Standard Gaussian noise for the values, and what `gumbel` takes for the choices."""
        noise = {}
        if self.continuous:
            noise["gaussian"] = self.center.new_empty(*batch, self.continuous).normal_()
        if self.choices:
            noise["waits"] = self.center.new_empty(
                *batch, len(self.choices), max(self.choices)
            ).exponential_()
        return noise

    def logits_by_choice(self, logits: Tensor, mask: Tensor | None = None) -> Tensor:
        """Flat logits as `[..., len(choices), max(choices)]`, without forbidden values."""
        if mask is not None:
            logits = logits.masked_fill(~mask, _FORBIDDEN)
        if self._equal_choices:
            return torch.unflatten(logits, -1, (len(self.choices), self.choices[0]))
        padding = logits.new_full((*logits.shape[:-1], max(self.choices)), 2 * _FORBIDDEN)
        parts = logits.split_with_sizes(self.choices, -1)
        return torch.stack([torch.cat([x, padding[..., x.shape[-1] :]], -1) for x in parts], -2)


def gumbel(noise: Mapping[str, Tensor]) -> Tensor:
    """Standard Gumbel noise. It is worked out where it is used, so that this part compiles."""
    return -noise["waits"].clamp_min(1e-30).log()


def _flat(action: Tree, leaf: Leaf) -> Tensor:
    values, shape = lookup(action, leaf.key), leaf.shape
    if values.shape[values.dim() - len(shape) :] != shape:
        name = leaf.describe("action")
        raise SetupError(f"{name} has shape {tuple(values.shape)}, which does not fit {leaf.space}")
    return flatten_last(values, len(shape))


# Acting is a few dozen tiny operations, so those that would change nothing are worth skipping.
def _split(values: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    return [values] if len(sizes) == 1 else values.split_with_sizes(sizes, -1)


def _shaped(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    return values if len(shape) == 1 else values.reshape(values.shape[:-1] + shape)


def _cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values if values.dtype == dtype else values.to(dtype)


class _Box(Constants):
    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        assert isinstance(leaf.space, spaces.Box)
        self.leaf, self.shape = leaf, leaf.shape
        self._dtype = action_dtype(leaf)
        # Clipping happens in a type that holds the bounds exactly, and cannot overflow.
        wide = np.float32 if leaf.space.dtype == np.float32 else np.float64
        self.low = torch.tensor(leaf.space.low.astype(wide))
        self.high = torch.tensor(leaf.space.high.astype(wide))

    def clip(self, values: Tensor) -> Tensor:
        values = _cast(_shaped(values, self.shape), self.low.dtype)
        if not self._dtype.is_floating_point:
            values = values.round()
        return _cast(values.clamp(self.low, self.high), self._dtype)
