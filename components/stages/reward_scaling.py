"""Bringing rewards to a scale that a critic can learn, without changing which policy is best."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from truestep.components.networks.normalizer import RunningMoments
from truestep.components.notices import notice
from truestep.components.ranks import Ranks

# An offset is left alone up to this many times the spread of the rewards around it. From twice as
# many on, all of it goes. In between a share does, so that the critic's targets never jump.
_HARMLESS_OFFSET = 5.0
# Statistics start again if they expect returns this many times larger than a batch has.
_STALE_RATIO = 100.0
_FIRST_PATIENCE = 3  # For so many batches in a row, and after each time for four times as many.
_SMALLEST_SPREAD = 1e-4  # What `RunningMoments.std` gives for a constant.


class RewardScaler:
    """Removes a large offset from rewards, and divides them by the spread of discounted returns.

    An offset `b` is taken off the values, not off the rewards: `r - b * (1 - gamma)` on ordinary
    steps and `r - b` on terminal ones lowers every return by exactly `b`. So no advantage changes,
    and ending an episode early is no more or less attractive than it was. While all episodes have
    had one length, no action has decided about that, and the mean reward is taken off instead.

    Args:
        ranks: Statistics are those of all ranks.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._lengths = _Lengths(ranks)
        self._quiet_batches, self._patience = 0, _FIRST_PATIENCE
        self._start_again()

    def _start_again(self) -> None:
        self._returns, self._products = RunningMoments(), RunningMoments(4)
        self._open_returns: Tensor = torch.zeros(0)

    def __call__(
        self, reward: Tensor, done: Tensor, terminated: Tensor, valid: Tensor, gamma: float
    ) -> Tensor:
        """Scale `[envs, steps, ...]` rewards, which are 0 where they are not `valid`."""
        self._lengths.add(done, terminated, valid)
        expected = float(self._returns.std) if self._returns.count else 0.0
        shifted = self._without_offset(reward, terminated, valid, gamma)
        size = self._add_returns(shifted, done, valid, gamma)
        is_quiet = size > 0 and expected > _STALE_RATIO * max(size, _SMALLEST_SPREAD)
        self._quiet_batches = self._quiet_batches + 1 if is_quiet else 0
        if self._quiet_batches >= self._patience:
            notice(
                f"Returns have shrunk from about {expected:.3g} to {size:.3g}, so the scaling of "
                "rewards starts again."
            )
            self._quiet_batches, self._patience = 0, 4 * self._patience
            self._start_again()
            shifted = self._without_offset(reward, terminated, valid, gamma)
            self._add_returns(shifted, done, valid, gamma)
        return shifted / float(self._returns.std)

    def _without_offset(
        self, reward: Tensor, terminated: Tensor, valid: Tensor, gamma: float
    ) -> Tensor:
        exact = reward.cpu().double()
        k = 1 - gamma * (~terminated).cpu().double()  # What a constant value of 1 pays.
        products = torch.stack([exact, exact * exact, exact * k, k * k], -1)
        self._products.update(products.reshape(-1, 4), self._ranks, valid.reshape(-1, 1))
        mean, square, cross, k_square = self._products.mean.tolist()
        if self._lengths.are_equal:
            k, cross, k_square = torch.ones_like(k), mean, 1.0
        if cross == 0:
            return reward
        explained = cross**2 / k_square
        unexplained = max(square - explained, 0.0)
        if unexplained < 1e-14 * square and self._lengths.longest > 1:
            return reward  # A cost per step, before the first goal is found, is no offset.
        spreads = (explained / unexplained) ** 0.5 if unexplained else math.inf
        share = min(spreads / _HARMLESS_OFFSET - 1, 1.0)
        if share <= 0:
            return reward
        shifted: Tensor = exact - share * k * cross / k_square
        return shifted.to(reward.dtype).to(reward.device).where(valid, 0.0)

    def _add_returns(self, reward: Tensor, done: Tensor, valid: Tensor, gamma: float) -> float:
        """Add the discounted returns so far to the statistics. Gives their root mean square."""
        running = self._open_returns.to(reward)
        if running.shape != reward[:, 0].shape:
            running = torch.zeros_like(reward[:, 0])
        returns = []
        for now, carried in zip(reward.unbind(1), (~done * gamma).unbind(1), strict=True):
            returns.append(running + now)
            running = returns[-1] * carried
        self._open_returns = running
        rows = torch.stack(returns, 1).reshape(-1, 1)
        return float(self._returns.update(rows, self._ranks, valid.reshape(-1, 1)).sqrt())

    def forget_open_episodes(self) -> None:
        self._open_returns = self._lengths.open = torch.zeros(0)

    def state_dict(self) -> dict[str, Any]:
        return {
            "moments": self._returns.state_dict(),
            "open_returns": self._open_returns,
            "products": self._products.state_dict(),
            "lengths": (self._lengths.open, self._lengths.shortest, self._lengths.longest),
            "waiting": (self._quiet_batches, self._patience),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._returns.load_state_dict(state["moments"])
        self._open_returns = state["open_returns"].clone()
        if "products" in state:  # Format 1 has none of these.
            self._products.load_state_dict(state["products"])
            self._lengths.open, self._lengths.shortest, self._lengths.longest = state["lengths"]
            self._quiet_batches, self._patience = state["waiting"]


class _Lengths:
    """Whether any episode has gone on past a step at which another one terminated.

    Attributes:
        open: The steps that each open episode has had.
        shortest: Of the episodes that terminated.
        longest: That any episode is known to last at least.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.open, self.shortest, self.longest = torch.zeros(0), math.inf, 0.0

    @property
    def are_equal(self) -> bool:
        return self.longest <= self.shortest

    def add(self, done: Tensor, terminated: Tensor, valid: Tensor) -> None:
        if not self.are_equal:
            return
        done, terminated, valid = (x.cpu().flatten(2) for x in (done, terminated, valid))
        if self.open.shape != done[:, :1].shape:
            self.open = torch.zeros(done[:, :1].shape, dtype=torch.int64)
        steps = torch.arange(1, done.shape[1] + 1).view(1, -1, 1)
        starts = torch.cat([-self.open, torch.where(done, steps, -self.open)], 1).cummax(1).values
        lengths = steps - starts[:, :-1]
        self.open = done.shape[1] - starts[:, -1:]
        ended, at_least = lengths[terminated & valid], (lengths + ~terminated)[valid]
        shortest = float(ended.min()) if len(ended) else math.inf
        longest = float(at_least.max()) if len(at_least) else 0.0
        for other_shortest, other_longest in self._ranks.gather((shortest, longest)):
            self.shortest = min(self.shortest, other_shortest)
            self.longest = max(self.longest, other_longest)
