"""Saving a PettingZoo environment that has a `state_dict`, with what lies around that."""

from collections.abc import Mapping
from typing import Any

from truestep.components.envs.gymnasium.state import data_checksums
from truestep.components.state import packing
from truestep.components.state.snapshots import StateKeeper, describe


class ParallelState:
    """The simulator's own state, its `np_random`, and all that its wrappers hold.

    Attributes:
        left_out: What the last `restore` did not bring back.
    """

    def __init__(self, parallel: Any) -> None:
        self._simulator = parallel.unwrapped
        roots = {} if parallel is self._simulator else {type(parallel).__name__: parallel}
        self._wrappers = StateKeeper(roots, outside=[self._simulator])
        self.left_out: list[str] = []

    def save(self) -> dict[str, Any]:
        generator = vars(self._simulator).get("np_random")
        return {
            "own": self._simulator.state_dict(),
            "generator": None if generator is None else packing.generator_state(generator),
            "wrappers": self._wrappers.save(),
            "checksums": data_checksums(self._simulator),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        simulator = self._simulator
        simulator.load_state_dict(state["own"])
        if state["generator"] is not None:
            packing.set_generator_state(simulator.np_random, state["generator"])
        self.left_out = [describe(record) for record in self._wrappers.restore(state["wrappers"])]
        now = data_checksums(simulator)
        self.left_out += [
            f"{type(simulator).__name__}.{name} (not in its state_dict)"
            for name, saved in state["checksums"].items()
            if now.get(name) != saved
        ]
