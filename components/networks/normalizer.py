"""Running means and variances that agree across ranks."""

import torch
from torch import Tensor

from truestep.components.constants import Constants
from truestep.components.errors import EnvError
from truestep.components.ranks import Ranks


class RunningMoments:
    """The exact count, mean and variance of all the rows seen so far, on all ranks."""

    def __init__(self, size: int = 1) -> None:
        self.count = 0.0
        self.mean = torch.zeros(size, dtype=torch.float64)
        self.variance = torch.ones(size, dtype=torch.float64)

    def update(
        self, rows: Tensor, ranks: Ranks | None = None, valid: Tensor | None = None
    ) -> Tensor:
        """Add this rank's `[rows, size]` values, where `valid`, and those of the other ranks.

        Returns the mean square of what was added.
        """
        ranks = ranks or Ranks()
        rows = rows.detach().cpu().double()  # Not every device has float64.
        valid = None if valid is None else valid.cpu()
        weights = torch.ones_like(rows) if valid is None else valid.expand_as(rows).double()
        rows = rows if valid is None else rows.where(valid, 0.0)
        added, total = ranks.sum(torch.stack([weights.sum(0), rows.sum(0)]))
        mean = total / added.clamp_min(1)
        squares = ranks.sum(((rows - mean) ** 2 * weights).sum(0))
        if not squares.isfinite().all():
            raise EnvError(
                "an observation, a return or an advantage is NaN or too large for its dtype, and "
                "would spoil the running statistics for good"
            )
        # The pairwise update of Chan, Golub and LeVeque, which stays accurate far from zero.
        count = self.count + added
        share, shift = added / count.clamp_min(1), mean - self.mean
        spread = self.variance * self.count + squares + shift**2 * self.count * share
        self.variance = torch.where(count > 0, spread / count, self.variance)
        self.mean = self.mean + shift * share
        self.count = float(count.max())
        mean_square: Tensor = squares / added.clamp_min(1) + mean**2
        return mean_square

    @property
    def std(self) -> Tensor:
        return (self.variance + 1e-8).sqrt()

    def state_dict(self) -> Tensor:
        return torch.stack([torch.full_like(self.mean, self.count), self.mean, self.variance])

    def load_state_dict(self, state: Tensor) -> None:
        count, self.mean, self.variance = state.cpu().to(torch.float64, copy=True)
        self.count = float(count[0])


class Normalizer(Constants):
    """Standardises its input by running moments that change only when `update` is called."""

    def __init__(self, size: int, clip: float = 10.0) -> None:
        super().__init__()
        self.moments = RunningMoments(size)
        self.clip = clip
        self._mean, self._std = torch.zeros(size), torch.ones(size)
        self._rest_of_mean = torch.zeros(size)  # What rounding has taken off it.

    def forward(self, *parts: Tensor) -> Tensor:
        """Of the parts, joined along their last dimension."""
        if all(part.dtype == self._mean.dtype for part in parts):
            centered = (parts[0] if len(parts) == 1 else torch.cat(parts, -1)) - self._mean
        else:
            sizes = [part.shape[-1] for part in parts]
            means, rests = (x.split_with_sizes(sizes) for x in (self._mean, self._rest_of_mean))
            centered = torch.cat(list(map(_centered, parts, means, rests)), -1)
        return (centered / self._std).clamp(-self.clip, self.clip)

    def update(self, rows: Tensor, ranks: Ranks | None = None) -> None:
        self.moments.update(rows, ranks)
        self._refresh()

    def _refresh(self) -> None:
        self._mean.copy_(self.moments.mean.to(self._mean.dtype))
        self._rest_of_mean.copy_(self.moments.mean - self._mean.cpu())
        self._std.copy_(self.moments.std.to(self._std.dtype))

    def get_extra_state(self) -> Tensor:
        return self.moments.state_dict()

    def set_extra_state(self, state: Tensor) -> None:
        if state.shape[1] != len(self._mean):
            raise RuntimeError(
                f"statistics of {state.shape[1]} inputs do not fit {len(self._mean)}"
            )
        self.moments.load_state_dict(state)
        self._refresh()


def _centered(values: Tensor, mean: Tensor, rest: Tensor) -> Tensor:
    """The mean comes off before rounding, in which 1e9 and 1e9 + 1 would become one number."""
    if values.is_floating_point():
        return (values - mean).to(mean.dtype) - rest
    whole = mean.round()
    return (values.long() - whole.long()).to(mean.dtype) - (mean - whole) - rest
