"""Bringing rewards to a scale that a critic can learn, without changing which policy is best."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from truestep.components.networks.normalizer import RunningMoments
from truestep.components.notices import notice
from truestep.components.optim.ranks import Ranks

# An offset is left alone up to this many times the spread of the rewards around it.
_HARMLESS_OFFSET = 5.0
# Statistics start again if they expect returns this many times larger than a batch has.
_STALE_RATIO = 100.0
_SMALLEST_SPREAD = 1e-4  # What `RunningMoments.std` gives for a constant.
_CLIP = 10.0


class RewardScaler:
    """Removes a large offset from rewards, and divides them by the spread of discounted returns.

    An offset `b` is taken off the values, not off the rewards: `r - b * (1 - gamma)` on ordinary
    steps and `r - b` on terminal ones lowers every return by exactly `b`. So no advantage changes,
    and ending an episode early is no more or less attractive than it was.

    Args:
        ranks: Statistics are those of all ranks.
        robust: Otherwise rewards are only divided, and then clipped at 10.
    """

    def __init__(self, ranks: Ranks, robust: bool = True) -> None:
        self._ranks, self._robust = ranks, robust
        self._start_again()

    def _start_again(self) -> None:
        self._returns, self._products = RunningMoments(), RunningMoments(3)
        self._open_returns: Tensor = torch.zeros(0)

    def __call__(
        self, reward: Tensor, done: Tensor, terminated: Tensor, valid: Tensor, gamma: float
    ) -> Tensor:
        """Scale `[envs, steps, ...]` rewards, which are 0 where they are not `valid`."""
        if not self._robust:
            self._add_returns(reward, done, valid, gamma)
            return (reward / float(self._returns.std)).clamp(-_CLIP, _CLIP)
        expected = float(self._returns.std) if self._returns.count else 0.0
        shifted = self._without_offset(reward, terminated, valid, gamma)
        size = self._add_returns(shifted, done, valid, gamma)
        if 0 < size * _STALE_RATIO < expected and expected > _SMALLEST_SPREAD * _STALE_RATIO:
            notice(
                f"Returns have shrunk from about {expected:.3g} to {size:.3g}, so the scaling of "
                "rewards starts again."
            )
            self._start_again()
            return self(reward, done, terminated, valid, gamma)
        return shifted / float(self._returns.std)

    def _without_offset(
        self, reward: Tensor, terminated: Tensor, valid: Tensor, gamma: float
    ) -> Tensor:
        exact = reward.cpu().double()
        share = 1 - gamma * (~terminated).cpu().double()
        products = torch.stack([exact * exact, exact * share, share * share], -1)
        self._products.update(products.reshape(-1, 3), self._ranks, valid.reshape(-1, 1))
        offset = self._offset(gamma)
        if offset == 0:
            return reward
        return (exact - offset * share).to(reward.dtype).to(reward.device).where(valid, 0.0)

    def _offset(self, gamma: float) -> float:
        """The value that best explains all rewards so far, less the part that does no harm."""
        rewards, cross, shares = self._products.mean.tolist()
        if cross == 0:
            return 0.0
        explained = cross**2 / shares
        unexplained = max(rewards - explained, 0.0)
        is_constant = unexplained < 1e-14 * rewards
        if is_constant and shares < (1 - gamma) ** 2 * (1 + 1e-9):
            return 0.0  # A cost per step, before the first goal is found, is no offset.
        harmful = max(0.0, 1 - _HARMLESS_OFFSET * (unexplained / explained) ** 0.5)
        return float(harmful * cross / shares)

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
        self._open_returns = torch.zeros(0)

    def state_dict(self) -> dict[str, Any]:
        return {
            "moments": self._returns.state_dict(),
            "open_returns": self._open_returns,
            "products": self._products.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._returns.load_state_dict(state["moments"])
        self._open_returns = state["open_returns"].clone()
        if "products" in state:  # Format 1 has none.
            self._products.load_state_dict(state["products"])
