"""Prioritised replay (Schaul et al., 2016) in NumPy, since TorchRL's needs its C++ extension."""

import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchrl.data.replay_buffers.samplers import Sampler

from truestep.components.optim.schedules import Clocks, Schedule

# Every row can still be drawn, and no sum overflows.
_SMALLEST_ERROR, _LARGEST_ERROR = 1e-6, 1e30
# NumPy's cost is per call, so a wide and shallow tree is the fastest.
_BRANCHES = 32

Numbers = NDArray[np.float64]


class PrioritySampler(Sampler):
    """Draws a row in proportion to its priority, `|TD error| ** alpha`.

    A new row gets the highest priority that a stored row's TD error gave it. A sample's
    "priority_weight" is `(priority / mean priority) ** -beta`, and a loss divides by the sum of
    these. Rows are drawn and weighted one by one, so four samples of 64 are the same as one of 256.

    Args:
        max_size: That of the buffer's storage.
        alpha: With 0, rows are drawn uniformly.
        beta: A number or a schedule. With 1, the weights undo the bias of the drawing.
        squared_errors: Whether the loss reports the squares of its TD errors, as TorchRL's DQN,
            DDPG and TD3 do. SAC reports their absolute values.
    """

    def __init__(
        self,
        max_size: int,
        *,
        alpha: float = 0.6,
        beta: float | Schedule = 0.4,
        squared_errors: bool = False,
    ) -> None:
        super().__init__()
        self.alpha, self.beta = alpha, beta
        self._max_size, self._squared_errors = max_size, squared_errors
        self._learner, self._clocks = "", Clocks()
        self._rows = 0
        self._trees: dict[str, _SumTree] = {}

    def serve(self, learner: str, clocks: Clocks) -> None:
        """Draw for this learner from now on, with `beta` on these clocks.

        Learners that share a buffer have their own priorities, or one that has learnt a row would
        hide it from the others.
        """
        self._learner, self._clocks = learner, clocks

    @property
    def priorities(self) -> Tensor:
        """Those of the stored rows, for the learner that is being served."""
        return torch.from_numpy(self._tree().leaves[: self._rows].copy())

    def _tree(self) -> "_SumTree":
        if self._learner not in self._trees:
            self._trees[self._learner] = _SumTree(self._max_size, np.ones(self._rows), np.zeros(0))
        return self._trees[self._learner]

    def sample(self, storage: Any, batch_size: int) -> tuple[Tensor, dict[str, Tensor]]:
        if not self._rows:
            raise RuntimeError("Cannot sample from an empty storage.")
        tree = self._tree()
        uniforms = torch.rand(batch_size, tree.depth, dtype=torch.float64, generator=self._rng)
        index = tree.draw(uniforms.numpy())
        relative = tree.leaves[index] * (self._rows / tree.total)
        weights = torch.from_numpy(relative ** -self._clocks.evaluate(self.beta))
        return torch.from_numpy(index), {"priority_weight": weights.to(torch.get_default_dtype())}

    def add(self, index: int) -> None:
        self.extend(torch.as_tensor(index))

    def extend(self, index: Tensor) -> None:
        rows = index.cpu().numpy().reshape(-1)
        self._rows = max(self._rows, int(rows.max(initial=-1)) + 1)
        for tree in self._trees.values():
            tree.set(rows, np.full(len(rows), tree.highest), measured=False)

    def update_priority(self, index: Any, priority: Any, *, storage: Any = None) -> None:
        """Take the TD errors of the rows `index`."""
        rows = torch.as_tensor(index).cpu().numpy().reshape(-1)
        errors = np.abs(torch.as_tensor(priority).detach().cpu().double().numpy().reshape(-1))
        if self._squared_errors:
            errors = np.sqrt(errors)
        errors = np.fmin(errors, _LARGEST_ERROR) + _SMALLEST_ERROR
        self._tree().set(rows, errors**self.alpha, measured=True)

    def _empty(self) -> None:
        self._rows, self._trees = 0, {}

    def state_dict(self) -> dict[str, Any]:
        learners = {
            name: [torch.tensor(values[: self._rows]) for values in (tree.leaves, tree.measured)]
            for name, tree in self._trees.items()
        }
        return {"rows": self._rows, "learners": learners}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._rows, self._trees = state_dict["rows"], {}
        for name, (priorities, measured) in state_dict["learners"].items():
            self._trees[name] = _SumTree(self._max_size, priorities.numpy(), measured.numpy())

    def dumps(self, path: str | Path) -> None:
        Path(path).mkdir(parents=True, exist_ok=True)
        torch.save(self.state_dict(), Path(path) / "priorities.pt")

    def loads(self, path: str | Path) -> None:
        self.load_state_dict(torch.load(Path(path) / "priorities.pt", weights_only=True))


class _SumTree:
    """Each node is worked out anew from its children, so the tree is a function of its leaves.

    Attributes:
        leaves: Each row's priority.
        measured: The same, but 0 for a row that has had no TD error yet.
    """

    def __init__(self, size: int, leaves: Numbers, measured: Numbers) -> None:
        self._levels, self._maxima = (
            _levels(size, leaves, np.add),
            _levels(size, measured, np.maximum),
        )
        self.leaves, self.measured = self._levels[0].reshape(-1), self._maxima[0].reshape(-1)
        self.depth = len(self._levels)

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    @property
    def highest(self) -> float:
        return float(self._maxima[-1].max()) or 1.0

    def set(self, index: NDArray[np.int64], values: Numbers, measured: bool) -> None:
        self.leaves[index], self.measured[index] = values, values * measured
        for below in range(self.depth - 1):
            index = index // _BRANCHES
            self._levels[below + 1].reshape(-1)[index] = self._levels[below][index].sum(1)
            self._maxima[below + 1].reshape(-1)[index] = self._maxima[below][index].max(1)

    def draw(self, uniforms: NDArray[np.float64]) -> NDArray[np.int64]:
        """A leaf for each row of `[rows, depth]` numbers in [0, 1). It is never one that is 0."""
        index = np.zeros(len(uniforms), np.int64)
        for level, uniform in zip(reversed(self._levels), uniforms.T, strict=True):
            ends = level[index].cumsum(1)
            index = index * _BRANCHES + (ends > (uniform * ends[:, -1])[:, None]).argmax(1)
        return index


def _levels(size: int, first_leaves: Numbers, join: np.ufunc) -> list[Numbers]:
    """From the leaves up. Each row of a level holds the children of one node of the next."""
    levels: list[Numbers] = []
    while not levels or size > 1:
        size = math.ceil(size / _BRANCHES)
        levels.append(np.zeros((size, _BRANCHES)))
    levels[0].reshape(-1)[: len(first_leaves)] = first_leaves
    for children, parents in itertools.pairwise(levels):
        parents.reshape(-1)[: len(children)] = join.reduce(children, 1)
    return levels
