"""Taking a step back, and finding what it changed."""

import random
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.components.state import packing
from truestep.components.state.calls import DRAW_WITH_TORCH, Calls
from truestep.components.state.places import Untraceable, is_library
from truestep.components.state.slots import VALUES, Slots

_GENERATORS = (np.random.Generator, np.random.RandomState, torch.Generator, random.Random)


def numpy_state(state: Any) -> tuple[Any, ...]:
    return state[1].tobytes(), *state[2:]


class Backup:
    """The state of everything in `slots`, and of the worlds' random stream, before a step."""

    def __init__(self, slots: Slots, stream: list[Any]) -> None:
        self.slots, self._stream, self._stream_before = slots, stream, list(stream)
        self._contents: list[tuple[Any, Any]] = [
            (holder, holder.copy())
            for holder in slots.containers
            if isinstance(holder, list | deque | dict)
        ]
        tensors = [value for value in slots.values if isinstance(value, Tensor)]
        blocks = {tensor.untyped_storage() for tensor in tensors}
        self._memory = [(block, block.clone()) for block in blocks]
        classes = [value for value in slots.entered if isinstance(value, type)]
        classes = [cls for cls in classes if not is_library(cls.__module__)]
        self._classes = [(cls, set(vars(cls))) for cls in classes]
        self._arrays = [(x, x.copy()) for x in slots.values if isinstance(x, np.ndarray | set)]
        self._generators = [
            (label, value, packing.generator_state(value))
            for label, value in zip(slots.labels, slots.values, strict=True)
            if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom)
        ]

    def undo(self) -> None:
        self._stream[:] = self._stream_before
        for block, saved in self._memory:
            block.copy_(saved)
        for cls, names in self._classes:
            for name in vars(cls).keys() - names:
                delattr(cls, name)
        for array, saved in self._arrays:
            if isinstance(array, set):
                array ^= array ^ saved
            elif array.flags.writeable:
                array[...] = saved
        for _, generator, state in self._generators:
            packing.set_generator_state(generator, state)
        for holder, saved in self._contents:
            if isinstance(holder, dict):
                for key in holder.keys() - saved.keys():
                    del holder[key]
                holder.update(saved)
            else:
                holder.clear()
                holder.extend(saved)
        slots = self.slots
        for holder, key, value in zip(slots.holders, slots.keys, slots.values, strict=True):
            if isinstance(value, (Tensor, *VALUES)) and holder[key] is not value:
                holder[key] = value

    def changed_memory(self) -> set[int]:
        """The addresses of the blocks whose numbers have changed."""
        return {
            block.data_ptr()
            for block, saved in self._memory
            if not torch.equal(_bytes_of(block), _bytes_of(saved))
        }

    def foreign_draws(self, calls: Calls) -> Untraceable | None:
        """Whether numbers were drawn that a program could not draw."""
        for label, generator, state in self._generators:
            is_pythons = isinstance(generator, random.Random)  # `Calls` has the line of that draw.
            if not is_pythons and repr(packing.generator_state(generator)) != repr(state):
                reason = f"draws from the generator {label!r}"
                return Untraceable(reason, DRAW_WITH_TORCH, calls.place_of([label]))
        if numpy_state(self._stream[1]) != numpy_state(self._stream_before[1]):
            place = calls.place_of(np.random.__all__) or calls.place_of(["random"])
            return Untraceable("draws NumPy's random numbers", DRAW_WITH_TORCH, place)
        return None


def _bytes_of(block: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=block.device).set_(block)


def changed_labels(before: Slots, after: Slots) -> list[str]:
    """The attributes that had a value other than None, and now have another or another size."""
    now = after.positions()
    labels = []
    for slot, i in before.positions().items():
        was_set = before.values[i] is not None
        if was_set and slot in now and before.summaries[i] != after.summaries[now[slot]]:
            labels.append(before.labels[i])
    return labels
