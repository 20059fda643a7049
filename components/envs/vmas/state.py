"""The state of a VMAS simulation: saving it, and keeping some worlds through a reset."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from truestep.components.envs import format_1
from truestep.components.envs.batched import NotRestored
from truestep.components.envs.trees import choose_rows
from truestep.components.state.snapshots import StateKeeper, describe
from truestep.components.state.walk import Place, make_tuple, walk


def state_roots(scenario: Any) -> dict[str, Any]:
    # The entities come first, so that a goal which is one of them is known by its place among them.
    return {"entities": list(scenario.world.entities), "scenario": scenario}


def world_tensors(roots: Mapping[str, Any], num_worlds: int) -> list[Place]:
    """The place of every tensor that has a row for each world. A parameter has none."""
    return [
        place
        for place in walk(roots, plain=False)
        if type(place.value) is Tensor and place.value.shape[:1] == (num_worlds,)
    ]


class WorldRows:
    """A copy of every tensor under `roots` that has a row for each world."""

    def __init__(self, roots: Mapping[str, Any], num_worlds: int) -> None:
        self._saved = [(place, place.value.clone()) for place in world_tensors(roots, num_worlds)]

    def put_back(self, worlds: Tensor, in_place: bool = False) -> None:
        """Tensors that share memory, and did when they were copied, go on sharing it.

        `in_place` is for tensors that something outside `roots` may share.
        """
        by_memory: dict[int, dict[int, list[tuple[Place, Tensor, Tensor]]]] = defaultdict(dict)
        for place, before in self._saved:
            with contextlib.suppress(LookupError):  # The reset has removed it.
                now = place.get()
                if isinstance(now, Tensor) and now.shape == before.shape:
                    sharing = by_memory[storage_of(now)].setdefault(storage_of(place.value), [])
                    sharing.append((place, now, before))
        for memory, by_earlier_memory in by_memory.items():
            # Where the reset has written into a tensor, it can be written into again.
            was_written = by_earlier_memory.keys() == {memory}
            for sharing in by_earlier_memory.values():
                _put_back(
                    sharing, worlds, was_written or (in_place and len(by_earlier_memory) == 1)
                )


def _put_back(sharing: list[tuple[Place, Tensor, Tensor]], worlds: Tensor, in_place: bool) -> None:
    storage = sharing[0][1].untyped_storage()
    storage = storage if in_place or len(sharing) == 1 else storage.clone()
    made: dict[int, Tensor] = {}
    for place, now, before in sharing:
        if id(now) not in made:
            made[id(now)] = chosen = choose_rows(worlds, before.to(now.dtype), now)
            if (in_place or len(sharing) > 1) and 0 not in now.stride():  # It is not expanded.
                layout = now.storage_offset(), now.shape, now.stride()
                target = now if in_place else now.new_empty(0).set_(storage, *layout)
                made[id(now)] = target.copy_(chosen)
        place.set(made[id(now)])


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class ScenarioState:
    """Saves and restores a scenario that has just been made, by the walk and its `state_dict`."""

    def __init__(self, scenario: Any) -> None:
        self._scenario = scenario
        # As tensors report it: "cuda" is "cuda:0" there.
        self._device = torch.empty(0, device=scenario.world.device).device
        self._keeper = StateKeeper(state_roots(scenario), home=self._device)
        self._entities = [entity.name for entity in scenario.world.entities]

    def save(self) -> dict[str, Any]:
        state = {"entities": self._entities, "snapshot": self._keeper.save(), "own": None}
        if hasattr(self._scenario, "state_dict"):
            state["own"] = copy.deepcopy(self._scenario.state_dict())
        return state

    def restore(self, state: Mapping[str, Any]) -> list[str]:
        """Describes what was out of reach, or raises `NotRestored`."""
        if state.get("entities", self._entities) != self._entities:
            raise NotRestored("the scenario's entities have changed")
        missed = []
        try:
            if "snapshot" in state:
                missed = self._keeper.restore(state["snapshot"])
            else:
                format_1.restore_scenario(self._scenario, state, self._on_device)
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise NotRestored(f"the scenario's attributes have changed ({error!r})") from error
        if state["own"] is None:
            return [describe(record) for record in missed]
        try:
            self._scenario.load_state_dict(self._on_device(copy.deepcopy(state["own"])))
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise NotRestored(f"the scenario's load_state_dict raised {cause}") from error
        return []  # What the walk cannot reach is the state_dict's to hold.

    def _on_device(self, value: Any) -> Any:
        """A checkpoint is read onto the CPU."""
        if isinstance(value, Tensor):
            is_bytes = value.dtype == torch.uint8 and value.dim() == 1
            if is_bytes and len(value) != self._scenario.world.batch_dim:
                return value  # The state of a generator, which torch wants on the CPU.
            return value.to(self._device)
        if isinstance(value, dict):
            return {key: self._on_device(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return make_tuple(type(value), [self._on_device(item) for item in value])
        return value
