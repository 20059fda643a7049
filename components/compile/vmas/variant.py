"""A program for one path through a step's Python code, with the conditions under which it holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.components.compile.native import memory_of
from truestep.components.compile.vmas.kernel import Program
from truestep.components.compile.vmas.runtime_scalars import Formula
from truestep.components.state.slots import layout
from truestep.components.state.watch import Watch

# A tensor's size, strides and offset within another.
View = tuple[tuple[int, ...], tuple[int, ...], int]
Layout = tuple[tuple[int, ...], torch.dtype]


@dataclass
class Variant:
    """
    The program's tensors are numbered: first those from `sources`, then the new ones of `batches`,
    then the results.

    Attributes:
        key: The same in every process for this path and this Python state.
        arguments: The layout of each argument.
        sources: For each input a slot's number, an argument's name, or a function of the scalars.
        sizes: Of the inputs, in bytes.
        draws: The inputs that are random numbers.
        written: The inputs that the step changes in place.
        aliases: Pairs of slots that were traced as one tensor.
        batches: The layout and the number of new tensors that are allocated together.
        assignments: A slot, the number of the tensor that it gets, and which view of that.
        branches: The guards that stand for a branch. The others say where the kernel is exact.
        places: The scenario's line for each of the program's guards.
    """

    key: str
    watch: Watch
    arguments: list[Any]
    program: Program
    sources: list[Any]
    sizes: list[int]
    written: list[int]
    aliases: list[tuple[int, int]]
    batches: list[tuple[Layout, int]]
    assignments: list[tuple[int, int, View | None]]
    results: dict[Any, Layout]
    draws: list[int]
    decisions: list[tuple[Formula, Any, str]]
    branches: set[int]
    places: list[str]
    # The line of the branch that went the other way in the latest run, if one did.
    failed_at: str = field(default="", init=False)

    was_inexact: bool = field(default=False, init=False)
    # Whether it has been seen to hold right after a step of its own, as it then always does.
    follows_itself: bool = field(default=False, init=False)

    def fits(self, settings: Sequence[float]) -> bool:
        """Whether the Python state is what it was traced with."""
        self.failed_at = ""
        if not self.watch.holds():
            return False
        for formula, result, place in self.decisions:
            if formula(settings) != result:
                self.failed_at = place
                return False
        return True

    def run(
        self, arguments: dict[Any, Tensor], settings: Sequence[float], stream: list[Any]
    ) -> dict[Any, Tensor] | None:
        """Take the step and give its results, or change nothing and give None."""
        self.failed_at, self.was_inexact = "", False
        if list(map(layout, arguments.values())) != self.arguments or not self.fits(settings):
            return None
        if not self.draws:
            return self._run(arguments, settings)
        outside = torch.get_rng_state()
        torch.set_rng_state(stream[0])
        try:
            results = self._run(arguments, settings)
            if results is not None:
                stream[0] = torch.get_rng_state()
            return results
        finally:
            torch.set_rng_state(outside)

    def _run(
        self, arguments: dict[Any, Tensor], settings: Sequence[float]
    ) -> dict[Any, Tensor] | None:
        values = self.watch.values
        originals = [
            values[x] if type(x) is int else x(settings) if callable(x) else arguments[x]
            for x in self.sources
        ]
        if not self.accepts(originals):
            return None
        tensors = [tensor.contiguous() for tensor in originals]
        for (shape, dtype), count in self.batches:
            tensors += torch.empty((count, *shape), dtype=dtype).unbind()
        results = {key: torch.empty(size, dtype=kind) for key, (size, kind) in self.results.items()}

        failed = self.program.run([tensor.data_ptr() for tensor in (*tensors, *results.values())])
        if failed is not None:
            self.failed_at, self.was_inexact = self.places[failed], failed not in self.branches
            return None
        for number in self.written:
            if tensors[number] is not originals[number]:
                originals[number].copy_(tensors[number])
        self.assign(tensors)
        return results

    def accepts(self, inputs: Sequence[Tensor]) -> bool:
        """Whether they have the sizes that the kernel trusts, and share memory only as traced."""
        values = self.watch.values
        if [tensor.nbytes for tensor in inputs] != self.sizes or overlapping(inputs, self.written):
            return False
        return all(same_memory(values[i], values[j]) for i, j in self.aliases)

    def touched_slots(self) -> list[int]:
        """Those whose tensors it reads or replaces."""
        return [x for x in self.sources if type(x) is int] + [x for x, _, _ in self.assignments]

    def assign(self, tensors: Sequence[Tensor]) -> None:
        """Give the slots their new tensors, from all of the program's."""
        for slot, number, view in self.assignments:
            self.watch.set(slot, viewed(tensors[number], view))


def viewed(tensor: Tensor, view: View | None) -> Tensor:
    if view is None:
        return tensor
    return tensor.as_strided(view[0], view[1], tensor.storage_offset() + view[2])


def same_memory(first: Tensor, second: Tensor) -> bool:
    return memory_of(first) == memory_of(second)


def overlapping(tensors: Sequence[Tensor], written: list[int]) -> bool:
    """Whether a change to one of the `written` tensors would show in another of the tensors."""
    if not written:
        return False
    starts = np.array([tensor.data_ptr() for tensor in tensors])
    ends = starts + [x.nbytes if x.is_contiguous() else _extent(x) for x in tensors]
    overlaps = (starts[written, None] < ends) & (starts < ends[written, None])
    return bool(overlaps.sum(1).max() > 1)


def _extent(tensor: Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize
