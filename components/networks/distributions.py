"""The distributions of the actors."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, register_kl
from torch.nn import functional

from truestep.components.envs.actions import ActionLayout, gumbel

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


# log(2 cosh x) is the mean of |x + noise| for logistic noise of scale 1/2. These Gaussians, as
# (weight, standard deviation), stand in for that noise. They are a least-squares fit, within 5e-5.
_LOGISTIC_AS_GAUSSIANS = (
    (0.32613763, 0.57748633),
    (0.56402094, 0.92221603),
    (0.10984143, 1.459307),
)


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
                scores = scores + gumbel(noise)
        return values, None if scores is None else scores.argmax(-1)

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


@register_kl(ActionDistribution, ActionDistribution)  # type: ignore[untyped-decorator]
def _kl_divergence(p: ActionDistribution, q: ActionDistribution) -> Tensor:
    """That of the draws. Squashing is one-to-one, and so leaves it as it is."""
    terms = []
    if p._continuous:
        terms.append(_kl_of_gaussians(p, q))
    if p._logits is not None:
        terms.append((p._normalized().exp() * (p._normalized() - q._normalized())).sum((-2, -1)))
    return sum(terms[1:], terms[0])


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


class SquashedGaussian(Distribution):
    """SAC's actions: Gaussians through tanh, in the environment's units.

    Log-probabilities are on the scale where the bounds are -1 and 1. An agent that is not `active`
    has no choice, so its log-probability is 0.

    Args:
        noise: Standard Gaussian numbers that the draw is made from, so that it does not depend on
            how a batch is split. Without them, torch's generator is used.
    """

    arg_constraints = {}  # noqa: RUF012
    has_rsample = True

    def __init__(
        self,
        loc: Tensor,
        log_scale: Tensor,
        layout: ActionLayout,
        noise: Tensor | None = None,
        active: Tensor | None = None,
    ) -> None:
        self.loc, self.log_scale, self._layout = loc, log_scale, layout
        self._noise, self._active = noise, active
        super().__init__(loc.shape[:-1], torch.Size(layout.space.shape or ()), validate_args=False)

    def rsample_and_log_prob(self, sample_shape: Any = ()) -> tuple[Tensor, Tensor]:
        noise = self._noise
        if noise is None or len(sample_shape):
            noise = torch.randn_like(self.loc.expand(*sample_shape, *self.loc.shape))
        draw = torch.addcmul(self.loc, self.log_scale.exp(), noise)
        log_prob = self._log_prob(draw, noise)
        return self._as_action(draw), log_prob

    def sample_and_log_prob(self, sample_shape: Any = ()) -> tuple[Tensor, Tensor]:
        action, log_prob = self.rsample_and_log_prob(sample_shape)
        return action.detach(), log_prob

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.rsample_and_log_prob(sample_shape)[0]

    @property
    def mode(self) -> Tensor:
        return self._as_action(self.loc)

    def log_prob(self, value: Tensor) -> Tensor:
        draw = self._layout.values_of(value).clamp(-1 + 1e-6, 1 - 1e-6).atanh()
        return self._log_prob(draw, (draw - self.loc) / self.log_scale.exp())

    def _log_prob(self, draw: Tensor, noise: Tensor) -> Tensor:
        # log(1 - tanh(x)^2), in a form that stays finite where tanh saturates.
        log_slope = 2 * (math.log(2) - draw - functional.softplus(-2 * draw))
        log_prob = -(0.5 * noise**2 + self.log_scale + _HALF_LOG_TWO_PI + log_slope).sum(-1)
        return log_prob if self._active is None else log_prob * self._active[..., 0]

    def _as_action(self, draw: Tensor) -> Tensor:
        action = self._layout.in_env_units(draw.tanh())
        return action.reshape(action.shape[:-1] + self.event_shape)


@register_kl(SquashedGaussian, SquashedGaussian)  # type: ignore[untyped-decorator]
def _kl_of_squashed(p: SquashedGaussian, q: SquashedGaussian) -> Tensor:
    return _kl_of_gaussians(p, q)


def _kl_of_gaussians(
    p: ActionDistribution | SquashedGaussian, q: ActionDistribution | SquashedGaussian
) -> Tensor:
    log_ratio, distance = p.log_scale - q.log_scale, (p.loc - q.loc) / q.log_scale.exp()
    return (((2 * log_ratio).expm1() + distance**2) / 2 - log_ratio).sum(-1)
