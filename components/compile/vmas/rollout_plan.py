"""The memory of a native rollout, and the copies that rollout.cpp makes at each step."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.components.compile.function import CompiledFunction
from truestep.components.compile.tiles.program import TileProgram
from truestep.components.compile.vmas.variant import Variant, viewed
from truestep.components.envs import trees

Copy = tuple[int, ...]
# The columns of a `Copy` that change from call to call.
TO, FROM = 0, 1


class NotNative(Exception):
    """The steps are taken one at a time, which gives the same result."""


def copy(to: Tensor, source: Tensor, to_step: int = 0, from_step: int = 0) -> Copy:
    """Between tensors of one shape and type, whose rows are each a block of memory."""
    if (to.shape, to.dtype) != (source.shape, source.dtype):
        raise NotNative
    if to.is_contiguous() and source.is_contiguous():
        return to.data_ptr(), source.data_ptr(), to.nbytes, 1, 0, 0, to_step, from_step
    return (*by_world(to, source)[:6], to_step, from_step)


def by_world(to: Tensor, source: Tensor) -> Copy:
    is_alike = (to.shape, to.dtype) == (source.shape, source.dtype)
    if not (is_alike and to[0].is_contiguous() and source[0].is_contiguous()):
        raise NotNative
    strides = [tensor.stride(0) * tensor.itemsize for tensor in (to, source)]
    return to.data_ptr(), source.data_ptr(), to[0].nbytes, len(to), *strides, 0, 0


def _blank(tensor: Tensor) -> Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype)


class Side:
    """The tensors of every second step.

    Attributes:
        inputs: The step's, by their number among its sources.
        others: Tensors of the scenario that resets change and the step does not read.
        frame: What the collector stores of the step.
    """

    def __init__(
        self,
        env: Any,
        variant: Variant,
        acting: CompiledFunction,
        current: dict[str, Any],
        noise: dict[str, Any],
        sources: Sequence[Tensor | None],
        others: Sequence[Tensor],
    ) -> None:
        from truestep.components.envs.vmas.reading import nest  # It imports VMAS.

        assert isinstance(acting.run, TileProgram)
        self.current = trees.mapped(_blank, current)
        self.noise = trees.mapped(lambda stacked: _blank(stacked[0]), noise)
        given = trees.leaves(trees.merge(self.current, self.noise))
        if [(tensor.shape, tensor.dtype) for tensor in given] != acting.layouts:
            raise NotNative
        outputs = [torch.zeros(shape, dtype=dtype) for shape, dtype in acting.run.layouts]
        self.same_branches, acted = outputs[-1], trees.filled(acting.form, iter(outputs))
        addresses = [tensor.data_ptr() for tensor in (*given, *acting.state, *outputs)]
        self.acting_buffers = acting.run.addresses(addresses, 1)
        memory = acted.pop("next", {})
        frame = trees.merge(self.current, acted)

        self.inputs = [
            frame[key[0]][key[1]] if source is None else _blank(source)
            for key, source in zip(variant.sources, sources, strict=True)
        ]
        self.others = [_blank(tensor) for tensor in others]
        self.batches = [
            torch.zeros(n, *shape, dtype=dtype) for (shape, dtype), n in variant.batches
        ]
        flat = {key: torch.zeros(size, dtype=kind) for key, (size, kind) in variant.results.items()}
        self._flat_results, self.results = list(flat.values()), nest(flat)
        terminated = self.results["terminated"]
        flags = {
            "done": _blank(terminated),
            "terminated": terminated,
            "truncated": _blank(terminated),
        }
        self.following = trees.merge(env.following(self.results) | flags, memory)
        self.frame = {**frame, "next": self.following}

    def tensors(self) -> list[Tensor]:
        """All of the program's, by their numbers."""
        blocks = [block for batch in self.batches for block in batch.unbind()]
        return [*self.inputs, *blocks, *self._flat_results]


class Plan:
    """Serves while the programs, the batch's size and what resets make stay the same.

    Args:
        sources: The step's present inputs, and None for its arguments.
        made: For each tensor that a cached reset makes, its slot in the variant, or else itself.

    Attributes:
        carried: The inputs that change from step to step. The sides share the others.
        made: For each side, where a reset's tensors go. None if the next step will not read it.
        before, after: For each side, the copies around a step. Those of the noise and of the frame
            come first.
    """

    def __init__(
        self,
        env: Any,
        variant: Variant,
        acting: CompiledFunction,
        current: dict[str, Any],
        noise: dict[str, Any],
        stored: dict[str, Any],
        sources: Sequence[Tensor | None],
        made: Sequence[int | Tensor],
    ) -> None:
        self.number_of = {slot: n for n, slot in enumerate(variant.sources) if type(slot) is int}
        self.assigned = {slot: (number, view) for slot, number, view in variant.assignments}
        values, made_slots = variant.watch.values, [x for x in made if isinstance(x, int)]
        changing = {*self.assigned, *made_slots} & self.number_of.keys()
        self.carried = sorted({*variant.written, *(self.number_of[slot] for slot in changing)})
        others = [
            values[x] if isinstance(x, int) else x
            for x in made
            if not (isinstance(x, int) and (x in self.number_of or x in self.assigned))
        ]
        self.sides = [Side(env, variant, acting, current, noise, sources, others) for _ in range(2)]
        for number, source in enumerate(sources):
            if source is not None and number not in self.carried:
                self.sides[1].inputs[number] = self.sides[0].inputs[number]
        self.made = [self._places(side, made) for side in self.sides]

        steps = trees.leaves(stored)[0].shape[1]
        self.infos = trees.mapped(
            lambda x: x.new_zeros(steps, *x.shape), self.sides[0].results.get("info", {})
        )
        self.draws = [
            self.sides[0].inputs[n].new_zeros(steps, *self.sides[0].inputs[n].shape)
            for n in variant.draws
        ]
        self.lengths = torch.zeros(steps + 1, len(env.lengths), dtype=torch.int64)
        self.choices = torch.zeros_like(self.lengths)
        self.step_tensors = np.array(
            [[x.data_ptr() for x in side.tensors()] for side in self.sides]
        )
        self.before = np.array(
            [self._before(side, variant, noise) for side in self.sides], np.int64
        )
        pairs = zip(self.sides, reversed(self.sides), strict=True)
        self.after = np.array([self._after(side, other, variant, stored) for side, other in pairs])

    def _places(self, side: Side, made: Sequence[int | Tensor]) -> list[Tensor | None]:
        others = iter(side.others)

        def place(slot: int | Tensor) -> Tensor | None:
            if isinstance(slot, int) and slot in self.number_of:
                return side.inputs[self.number_of[slot]]
            return None if isinstance(slot, int) and slot in self.assigned else next(others)

        return [place(slot) for slot in made]

    def _before(self, side: Side, variant: Variant, noise: Mapping[str, Any]) -> list[Copy]:
        targets = [*trees.leaves(side.noise), *(side.inputs[number] for number in variant.draws)]
        pairs = zip(targets, [*trees.leaves(noise), *self.draws], strict=True)
        return [copy(to, stacked[0], from_step=to.nbytes) for to, stacked in pairs]

    def _after(self, side: Side, other: Side, variant: Variant, stored: Any) -> list[Copy]:
        frame = trees.leaves(trees.like(stored, side.frame))
        copies = [
            copy(column[:, 0], value, to_step=value[0].nbytes)
            for column, value in zip(trees.leaves(stored), frame, strict=True)
        ]
        infos = trees.leaves(side.results.get("info", {}))
        for column, value in zip(trees.leaves(self.infos), infos, strict=True):
            copies.append(copy(column[0], value, to_step=value.nbytes))
        following = trees.leaves(trees.like(side.current, side.following))
        copies += map(copy, trees.leaves(other.current), following)
        copies += map(copy, other.others, side.others)
        tensors = side.tensors()
        for number in self.carried:
            source, view = self.assigned.get(variant.sources[number], (number, None))
            copies.append(copy(other.inputs[number], viewed(tensors[source], view)))
        return copies
