"""Any supported action space as some continuous values and some categorical choices."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.distributions import Distribution

from truestep.components.envs.spaces import Leaf, Tree, leaves, lookup, nest
from truestep.components.envs.specs import action_dtype
from truestep.components.networks.preprocessor import flatten_last

# Some environments spell "no bound" as the largest float.
_NO_BOUND = 1e30
# Finite, so that a forbidden choice adds 0 * logit = 0 to the entropy, not NaN.
_FORBIDDEN = -1e9
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class ActionLayout(nn.Module):
    """Converts between actions and a network's view of them.

    That view is `[..., continuous]` values, on which finite bounds lie at -1 and 1, and
    `[..., len(choices)]` indices that start at 0.
    """

    center: Tensor
    radius: Tensor
    bounded: Tensor
    starts: Tensor
    columns: Tensor
    padding: Tensor

    def __init__(self, space: Space[Any]) -> None:
        super().__init__()
        self.space = space
        parts = leaves(space, "action")
        self._boxes: Any = nn.ModuleList(_Box(p) for p in parts if isinstance(p.space, spaces.Box))
        self._discrete = [leaf for leaf in parts if not isinstance(leaf.space, spaces.Box)]
        self._discrete_forms = [(p.size, p.shape, action_dtype(p)) for p in self._discrete]
        self._order = [box.leaf for box in self._boxes] + self._discrete
        self.choices = [size for leaf in self._discrete for size in leaf.choices()[0]]
        low, high = (
            torch.tensor(
                [x for box in self._boxes for x in getattr(box, side).flatten().tolist()],
                dtype=torch.float64,
            )
            for side in ("low", "high")
        )
        self.continuous = len(low)
        bounded = (low > -_NO_BOUND) & (high < _NO_BOUND)
        self.all_bounded = bool(bounded.all())
        sizes, slots = (
            torch.tensor(self.choices, dtype=torch.int64),
            torch.arange(max(self.choices, default=0)),
        )
        padding = slots >= sizes[:, None]
        dtype = torch.get_default_dtype()
        buffers = {
            "center": torch.where(
                bounded, (low + high) / 2, torch.zeros_like(low).clamp(low, high)
            ).to(dtype),
            "radius": torch.where(bounded & (high > low), (high - low) / 2, 1.0).to(dtype),
            "bounded": bounded,
            "starts": torch.tensor(
                [s for p in self._discrete for s in p.choices()[1]], dtype=torch.int64
            ),
            "columns": ((sizes.cumsum(0) - sizes)[:, None] + slots).masked_fill(padding, 0),
            "padding": padding,
        }
        for name, value in buffers.items():
            self.register_buffer(name, value, persistent=False)

    def to_action(self, values: Tensor | None, indices: Tensor | None) -> Tree:
        """The action in the environment's units and dtypes, clipped to its bounds."""
        found = []
        if values is not None:
            pieces = self.in_env_units(values).split([box.size for box in self._boxes], -1)
            found += [box(piece) for box, piece in zip(self._boxes, pieces, strict=True)]
        if indices is not None:
            forms = self._discrete_forms
            pieces = (indices + self.starts).split([size for size, _, _ in forms], -1)
            for piece, (_, shape, dtype) in zip(pieces, forms, strict=True):
                found.append(piece.reshape(piece.shape[:-1] + shape).to(dtype))
        return nest(self._order, found)

    def in_env_units(self, values: Tensor) -> Tensor:
        return torch.addcmul(self.center, values, self.radius)

    def values_of(self, action: Tree) -> Tensor:
        parts = [flatten_last(lookup(action, b.leaf.key), len(b.shape)) for b in self._boxes]
        return (torch.cat(parts, -1).to(self.center.dtype) - self.center) / self.radius

    def indices_of(self, action: Tree) -> Tensor:
        parts = [flatten_last(lookup(action, p.key), len(p.shape)).long() for p in self._discrete]
        return torch.cat(parts, -1) - self.starts

    def logits_by_choice(self, logits: Tensor, mask: Tensor | None = None) -> Tensor:
        """Flat logits as `[..., len(choices), max(choices)]`, without forbidden values."""
        if mask is not None:
            logits = logits.masked_fill(~mask, _FORBIDDEN)
        if len(set(self.choices)) == 1:
            return torch.unflatten(logits, -1, (len(self.choices), self.choices[0]))
        return logits[..., self.columns].masked_fill(self.padding, 2 * _FORBIDDEN)


class _Box(nn.Module):
    low: Tensor
    high: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        assert isinstance(leaf.space, spaces.Box)
        self.leaf, self.shape, self.size = leaf, leaf.shape, leaf.size
        self._dtype = action_dtype(leaf)
        # Clipping happens in a type that holds the bounds exactly, and cannot overflow.
        wide = np.float32 if leaf.space.dtype == np.float32 else np.float64
        for side in ("low", "high"):
            bound = torch.tensor(getattr(leaf.space, side).astype(wide))
            self.register_buffer(side, bound, persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        values = values.reshape(values.shape[:-1] + self.shape).to(self.low.dtype)
        if not self._dtype.is_floating_point:
            values = values.round()
        return values.clamp(self.low, self.high).to(self._dtype)


class ActionDistribution(Distribution):
    """Independent Gaussians and categoricals, as one distribution over a flat sample.

    A sample holds the Gaussian draws before any clipping or squashing, then the chosen indices.
    Scoring that, and not the action, keeps log-probabilities exact where tanh saturates, and gives
    an entropy in closed form, so the loss draws no noise.
    """

    arg_constraints = {}  # noqa: RUF012

    def __init__(self, parameters: Tensor, layout: ActionLayout, mask: Tensor | None) -> None:
        size = self._continuous = layout.continuous
        self._dtype = parameters.dtype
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

    def draw(self, deterministic: bool = False) -> tuple[Tensor | None, Tensor | None]:
        """The continuous values and the indices, each None if the space has none."""
        values = indices = None
        if self._continuous:
            values = self.loc
            if not deterministic:
                values = torch.addcmul(values, self.log_scale.exp(), torch.randn_like(values))
        if self._logits is not None:
            scores = self._logits
            if not deterministic:  # The Gumbel-max trick.
                scores = scores - torch.empty_like(scores).exponential_().clamp_min_(1e-30).log_()
            indices = scores.argmax(-1)
        return values, indices

    def join(self, values: Tensor | None, indices: Tensor | None) -> Tensor:
        parts = [part.to(self._dtype) for part in (values, indices) if part is not None]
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
            terms.append(self._normalized().gather(-1, indices).sum((-2, -1)))
        return sum(terms[1:], terms[0])

    def entropy(self) -> Tensor:
        terms = []
        if self._continuous:
            terms.append(self.log_scale.sum(-1) + self._continuous * (0.5 + _HALF_LOG_TWO_PI))
        if self._logits is not None:
            terms.append(-(self._normalized().exp() * self._normalized()).sum((-2, -1)))
        return sum(terms[1:], terms[0])

    def _normalized(self) -> Tensor:
        if self._log_probabilities is None:
            assert self._logits is not None
            self._log_probabilities = self._logits.log_softmax(-1)
        return self._log_probabilities
