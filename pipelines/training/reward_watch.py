"""Warning of a reward that would drown all the others."""

import logging

import numpy as np
from numpy.typing import NDArray

_logger = logging.getLogger("truestep")

_OUTLIER_RATIO = 1e4
_ENOUGH_REWARDS = 100


class RewardWatch:
    """Says so, once, if a reward is far larger than all those before it."""

    def __init__(self) -> None:
        self._largest, self._seen, self._warned = 0.0, 0, False

    def look_at(self, rewards: NDArray[np.float64]) -> None:
        sizes = np.abs(rewards)
        largest = float(sizes.max(initial=0.0))
        is_outlier = self._seen >= _ENOUGH_REWARDS and largest > _OUTLIER_RATIO * self._largest
        if is_outlier and not self._warned:
            self._warned = True
            _logger.warning(
                f"The environment paid a reward of size {largest:.3g}, and before that none above "
                f"{self._largest:.3g}. If that is a glitch, it can spoil what is learnt."
            )
        self._largest = max(self._largest, largest)
        self._seen += int(np.count_nonzero(sizes))
