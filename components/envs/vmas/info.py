"""The sums of what a VMAS scenario reports in its infos."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from truestep.components.envs.info import InfoSums

# Steps are summed this many at a time, which is quick and keeps memory flat over a long batch.
_STEPS_PER_SUM = 100


class WorldInfo:
    """Takes the entries of a group's active agents together, as "group/info/name".

    Args:
        members: The indices of each group's agents in `simulator`.
    """

    def __init__(self, simulator: Any, members: Mapping[str, list[int]]) -> None:
        self._checked = simulator.scenario
        self._group_of = {simulator.agents[i].name: g for g, own in members.items() for i in own}
        self._waiting: dict[tuple[str, int], list[Tensor]] = defaultdict(list)
        self._sums, self._steps = InfoSums(), 0

    def add(self, infos: Mapping[str, Any], seen: Mapping[str, Any]) -> None:
        """
        Args:
            infos: One step's, by group, position and name, as `[worlds, size]` tensors.
            seen: The observations before that step, which say who acted.
        """
        for group, by_position in infos.items():
            active = seen[group].get("active")
            for position, info in by_position.items():
                for name, value in info.items():
                    kept = value if active is None else value[active[:, position, 0]]
                    self._waiting[f"{group}/info/{name}", value.shape[1]].append(kept)
        self._steps += 1
        if self._steps % _STEPS_PER_SUM == 0:
            self._sum()

    def _sum(self) -> None:
        for (key, _), pieces in self._waiting.items():
            self._sums.add_rows(key, torch.cat(pieces).detach().cpu().double().numpy())
        self._waiting.clear()

    def pop(self) -> dict[str, tuple[float, float]]:
        self._sum()
        self._steps = 0  # So that a resumed run rounds its sums in the same way.
        unlogged = (f"{self._group_of[agent]}/info/{key}" for agent, key in self._checked.unlogged)
        return dict.fromkeys(unlogged, (0.0, 0.0)) | self._sums.pop()
