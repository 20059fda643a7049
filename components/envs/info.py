"""Sums of what environments report in their info. This module imports no torch."""

import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

NUMBERS = (float, int, np.floating, np.integer, np.bool_, Real)
LONGEST_VECTOR = 16


class InfoSums:
    """The sum and the count of each number, by metric key.

    A vector's elements get the keys "name/0", "name/1" and so on. What cannot be logged, such as
    text or an image, gets a count of 0.
    """

    def __init__(self) -> None:
        self._sums: dict[str, list[float]] = {}

    def add(self, prefix: str, info: Mapping[Any, Any]) -> None:
        """Add the info of one environment's step."""
        for name, value in info.items():
            if isinstance(value, NUMBERS):
                self._add(f"{prefix}/{name}", float(value), 1)
            elif isinstance(value, Mapping):
                self.add(f"{prefix}/{name}", value)
            elif name != "action_mask" and value is not None:
                self.add_rows(f"{prefix}/{name}", [value])

    def add_rows(self, key: str, rows: Any) -> None:
        """Add several values of one entry, which are stacked along the first dimension."""
        try:
            values = np.asarray(rows)
        except (TypeError, ValueError, RuntimeError):  # Ragged, or a tensor that NumPy cannot read.
            values = np.array([None])
        if len(values) == 0:
            return
        if values.dtype.kind not in "biuf" or values[0].size > LONGEST_VECTOR:
            self._add(key, 0.0, 0)
            return
        totals = values.sum(0, dtype=np.float64).ravel().tolist()
        for index, total in enumerate(totals):
            self._add(f"{key}/{index}" if len(totals) > 1 else key, total, len(values))

    def _add(self, key: str, total: float, count: int) -> None:
        pair = self._sums.setdefault(key, [0, 0])
        pair[0] += total
        pair[1] += count

    def merge(self, sums: Mapping[str, Any]) -> None:
        for key, (total, count) in sums.items():
            self._add(key, total, count)

    def pop(self) -> dict[str, tuple[float, float]]:
        sums, self._sums = self._sums, {}
        return {key: (total, count) for key, (total, count) in sums.items()}


class FinalInfo:
    """The numbers in the info at the last step of episodes, by the keys of `InfoSums`.

    Attributes:
        sums: Over all episodes.
        first: By environment, those of the first episode that ended in it.
    """

    def __init__(self) -> None:
        self.sums = InfoSums()
        self.first: dict[int, dict[str, float]] = {}

    def add(self, env: int, sums: Mapping[str, tuple[float, float]]) -> None:
        """Add one episode. Each entry counts once, as its mean over the agents that gave it."""
        means = {key: total / count for key, (total, count) in sums.items() if count}
        self.sums.merge({key: (mean, 1) for key, mean in means.items()})
        self.first.setdefault(env, means)

    def merge(self, other: "FinalInfo", env: int = 0) -> None:
        """Add the episodes of `other`, whose environments are numbered from `env` here."""
        self.sums.merge(other.sums.pop())
        self.first = {env + n: means for n, means in other.first.items()} | self.first

    def pop(self) -> "FinalInfo":
        popped = FinalInfo()
        popped.merge(self)
        self.first = {}
        return popped


def sums_of(info: Mapping[Any, Any]) -> dict[str, tuple[float, float]]:
    """Those of one environment's step."""
    sums = InfoSums()
    sums.add("info", info)
    return sums.pop()


def final_key(key: str, phase: str) -> str:
    """From "GROUP/info/KEY" to "GROUP/train/final_info/KEY", where `phase` is "train"."""
    return re.sub(r"^((?:\w+/)?)info/", rf"\1{phase}/final_info/", key, count=1)
