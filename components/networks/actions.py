"""Any supported action space as some continuous values and some categorical choices."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.distributions import Distribution

from truestep.components.envs.spaces import Leaf, Tree, leaves, lookup, nest
from truestep.components.envs.specs import action_dtype
from truestep.components.errors import SetupError
from truestep.components.networks.constants import Constants
from truestep.components.networks.preprocessor import flatten_last

# Some environments spell "no bound" as the largest float.
_NO_BOUND = 1e30
# Finite, so that a forbidden choice adds 0 * logit = 0 to the entropy, not NaN.
_FORBIDDEN = -1e9
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
# log(2 cosh x) is the mean of |x + noise| for logistic noise of scale 1/2. These Gaussians, as
# (weight, standard deviation), stand in for that noise. They are a least-squares fit, within 5e-5.
_LOGISTIC_AS_GAUSSIANS = (
    (0.32613763, 0.57748633),
    (0.56402094, 0.92221603),
    (0.10984143, 1.459307),
)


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
        self._starts = torch.tensor(starts, dtype=torch.int64)
        self._has_offsets = any(starts)
        self._equal_choices = len(set(self.choices)) == 1
        sizes = torch.tensor(self.choices, dtype=torch.int64)
        slots = torch.arange(max(self.choices, default=0))
        self._padding = slots >= sizes[:, None]
        self._columns = ((sizes.cumsum(0) - sizes)[:, None] + slots).masked_fill(self._padding, 0)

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
        """Standard Gaussian noise for the values, and standard Gumbel noise for the choices."""
        noise = {}
        if self.continuous:
            noise["gaussian"] = self.center.new_empty(*batch, self.continuous).normal_()
        if self.choices:
            waits = self.center.new_empty(*batch, *self._padding.shape).exponential_()
            noise["gumbel"] = waits.clamp_min_(1e-30).log_().neg_()
        return noise

    def logits_by_choice(self, logits: Tensor, mask: Tensor | None = None) -> Tensor:
        """Flat logits as `[..., len(choices), max(choices)]`, without forbidden values."""
        if mask is not None:
            logits = logits.masked_fill(~mask, _FORBIDDEN)
        if self._equal_choices:
            return torch.unflatten(logits, -1, (len(self.choices), self.choices[0]))
        return logits[..., self._columns].masked_fill(self._padding, 2 * _FORBIDDEN)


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


class ActionDistribution(Distribution):
    """Independent Gaussians and categoricals, as one distribution over a flat sample.

    A sample holds the Gaussian draws before any clipping or squashing, then the chosen indices.
    Scoring that, and not the action, keeps log-probabilities exact where tanh saturates, and gives
    an entropy in closed form, so the loss draws no noise. If `squashed`, the entropy is that of
    the values after tanh, where they have bounds.
    """

    arg_constraints = {}  # noqa: RUF012

    def __init__(
        self, parameters: Tensor, layout: ActionLayout, mask: Tensor | None, squashed: bool = False
    ) -> None:
        size = self._continuous = layout.continuous
        self._layout, self._dtype = layout, parameters.dtype
        self._squashed = squashed
        self._logits = None
        self._log_probabilities: Tensor | None = None
        if size:
            self.loc, self.log_scale, parameters = parameters.split_with_sizes(
                [size, size, parameters.shape[-1] - 2 * size], -1
            )
        if layout.choices:
            self._logits = layout.logits_by_choice(parameters, mask)
        event = torch.Size([size + len(layout.choices)])
        super().__init__(parameters.shape[:-1], event, validate_args=False)

    def draw(
        self, deterministic: bool = False, noise: Mapping[str, Tensor] | None = None
    ) -> tuple[Tensor | None, Tensor | None]:
        """The continuous values and the indices, each None if the space has none."""
        values, scores = self.loc if self._continuous else None, self._logits
        if not deterministic:
            if noise is None:
                noise = self._layout.draw_noise(self.batch_shape)
            if values is not None:
                values = torch.addcmul(values, self.log_scale.exp(), noise["gaussian"])
            if scores is not None:  # The Gumbel-max trick.
                scores = scores + noise["gumbel"]
        return values, None if scores is None else scores.argmax(-1)

    def join(self, values: Tensor | None, indices: Tensor | None) -> Tensor:
        parts = [_cast(part, self._dtype) for part in (values, indices) if part is not None]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        draws = [self.join(*self.draw()).detach() for _ in range(math.prod(sample_shape))]
        return torch.stack(draws).reshape(self._extended_shape(torch.Size(sample_shape)))

    @property
    def mode(self) -> Tensor:
        return self.join(*self.draw(deterministic=True))

    def log_prob(self, value: Tensor) -> Tensor:
        terms = []
        if self._continuous:
            standard = (value[..., : self._continuous] - self.loc) / self.log_scale.exp()
            terms.append((-0.5 * standard**2 - self.log_scale - _HALF_LOG_TWO_PI).sum(-1))
        if self._logits is not None:
            indices = value[..., self._continuous :, None].long()
            scores = self._normalized().expand(*indices.shape[:-1], -1)  # For several samples.
            terms.append(scores.gather(-1, indices).sum((-2, -1)))
        return sum(terms[1:], terms[0])

    def entropy(self) -> Tensor:
        terms = []
        if self._continuous:
            terms.append(self.log_scale.sum(-1) + self._continuous * (0.5 + _HALF_LOG_TWO_PI))
        if self._continuous and self._squashed:
            slopes = mean_log_slope_of_tanh(self.loc, self.log_scale)
            terms.append((slopes * self._layout.bounded).sum(-1))
        if self._logits is not None:
            terms.append(-(self._normalized().exp() * self._normalized()).sum((-2, -1)))
        return sum(terms[1:], terms[0])

    def _normalized(self) -> Tensor:
        if self._log_probabilities is None:
            assert self._logits is not None
            self._log_probabilities = self._logits.log_softmax(-1)
        return self._log_probabilities


def mean_log_slope_of_tanh(mean: Tensor, log_std: Tensor) -> Tensor:
    """The mean of `log(1 - tanh(x)^2)`, which is `2 log 2 - 2 log(2 cosh x)`, for a Gaussian x."""
    # A row for each Gaussian, since torch is slow along a short last dimension.
    weights, widths = mean.new_tensor(_LOGISTIC_AS_GAUSSIANS).split(1, -1)
    shape, mean = mean.shape, mean.flatten()
    spread = (2 * ((2 * log_std).exp().flatten() + widths**2)).sqrt()
    distance = mean / spread
    mean_absolute = mean * distance.erf() + spread * (-distance.square()).exp() / math.sqrt(math.pi)
    log_of_two_cosh: Tensor = (mean_absolute * weights).sum(0).view(shape)
    return 2 * math.log(2) - 2 * log_of_two_cosh
