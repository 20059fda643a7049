"""Tracing a step into a `Variant`, and leaving the worlds as they were."""

import hashlib
import random
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.components.compile.backup import Backup, changed_labels
from truestep.components.compile.symbols import Builder, Symbols
from truestep.components.compile.vmas.assembly import assemble
from truestep.components.compile.vmas.memory import Memory
from truestep.components.compile.vmas.nearness import Nearness
from truestep.components.compile.vmas.rewriting import Rewriter
from truestep.components.compile.vmas.tracer import Tracer
from truestep.components.compile.vmas.variant import (
    Layout,
    Variant,
    View,
    overlapping,
    same_memory,
)
from truestep.components.state.calls import Calls
from truestep.components.state.places import Untraceable, first_line, place_of
from truestep.components.state.slots import Slots, layout
from truestep.components.state.watch import Watch

Tensors = dict[Any, Tensor]


@dataclass
class Subject:
    """What is to be compiled.

    Attributes:
        simulator: VMAS's `Environment`.
        step: Steps it. Takes and returns tensors by key; the keys are no integers.
        stream: The states of torch's, NumPy's and Python's generators that `step` draws from.
        scalars: The owner and the name of each float that is an input of the program.
    """

    simulator: Any
    step: Callable[[Tensors], Tensors]
    stream: list[Any]
    scalars: list[tuple[Any, str]]

    def walk(self, names: Collection[str] | None = None) -> Slots:
        return Slots(self.simulator, names, self.scalars)

    def settings(self) -> list[float]:
        return [getattr(owner, name) for owner, name in self.scalars]


def trace(subject: Subject, arguments: Tensors, calls: Calls) -> Variant:
    """Raises `Untraceable` if no program can stand in for the step."""
    backup = Backup(subject.walk(), subject.stream)
    values = backup.slots.values
    # Each slot is traced as a tensor of its own, so that it does not matter which are the same.
    recording = _Recording(subject, backup, arguments, calls, [])
    # It does matter for those that the step changes in place.
    changed = [recording.memory.sources[number] for number in recording.memory.written]
    used = [slot for slot in recording.memory.sources if type(slot) is int]
    aliases = []
    for slot in used:
        same = [x for x in changed if x in used and same_memory(values[x], values[slot])]
        if same and same[0] != slot:
            aliases.append((same[0], slot))
    if aliases:
        recording = _Recording(subject, backup, arguments, calls, aliases)
    return recording.variant()


class _Recording:
    """One run of the step on copies of all tensors. Slots have the numbers of `backup`'s walk."""

    def __init__(
        self,
        subject: Subject,
        backup: Backup,
        arguments: Tensors,
        calls: Calls,
        aliases: Sequence[tuple[int, int]],
    ) -> None:
        self._subject, self._before, self._calls = subject, backup.slots, calls
        self._arguments, self._aliases = arguments, aliases
        world = subject.simulator.world
        self.memory = Memory(Builder(world.batch_dim))
        self._tracer = Tracer(self.memory)
        nearness = Nearness(world)
        self._tracer.condition = nearness.condition
        self._rewriter = Rewriter(self.memory, nearness, subject.settings())
        self._lent: list[tuple[Tensor, Tensor]] = []
        try:
            self._copies = self._swap_in_copies()
            given = {key: self._copy(tensor, key) for key, tensor in arguments.items()}
            with _scalars_in_place(subject, self._rewriter, calls), nearness.scaling_contacts():
                self._results = self._run(given)
            self._after = subject.walk()
        finally:
            for tensor, memory in reversed(self._lent):
                tensor.data = memory
            backup.undo()
        if self._after.signature != self._before.signature:
            labels = changed_labels(self._before, self._after)[:1]
            raise Untraceable(
                f"changes {repr(labels[0]) if labels else 'Python state'} when it is traced",
                "Keep it in a tensor",
                calls.place_of(labels),
            )

    def _copy(self, tensor: Tensor, source: Any) -> Tensor:
        copy = tensor.detach().clone(memory_format=torch.contiguous_format)
        self.memory.add_input(copy, source)
        return copy

    def _swap_in_copies(self) -> dict[int, Tensor]:
        slots, copies = self._before, {}
        for slot, value in enumerate(slots.values):
            if isinstance(value, Tensor) and isinstance(slots.holders[slot], tuple):
                # No copy can be put into a tuple, so the tensor borrows a copy's memory.
                self._lent.append((value, value.data))
                value.data = self._copy(value, slot)
                copies[slot] = value
            elif isinstance(value, Tensor):
                copies[slot] = self._copy(value, slot)
        copies |= {second: copies[first] for first, second in self._aliases}
        for slot, copy in copies.items():
            if not isinstance(slots.holders[slot], tuple):
                slots.holders[slot][slots.keys[slot]] = copy
        return copies

    def _run(self, arguments: Tensors) -> Tensors:
        # If the step raises, VMAS leaves the worlds' stream in the global generators.
        states = torch.get_rng_state(), np.random.get_state(), random.getstate()
        try:
            with torch.no_grad(), self._tracer, self._rewriter, self._calls.watching():
                return self._subject.step(arguments)
        except Untraceable as refusal:
            refusal.place = place_of(refusal)
            raise
        except Exception as error:  # The eager step has just worked, so tracing is the cause.
            cause = error.__cause__ or error
            reason = f"cannot be traced ({first_line(cause)})"
            raise Untraceable(reason, "Write it with plain tensors", place_of(cause)) from error
        finally:
            torch.set_rng_state(states[0])
            np.random.set_state(states[1])
            random.setstate(states[2])

    def variant(self) -> Variant:
        memory, before = self.memory, self._before
        names = self._calls.names()
        watch = Watch(lambda: self._subject.walk(names))
        watched = watch.slots.positions()
        renumbered = {i: watched[slot] for slot, i in before.positions().items() if slot in watched}

        results = {key: memory.symbols(tensor) for key, tensor in self._results.items()}
        batches, new_symbols, assignments = self._new_state()
        first_new = len(memory.sources)
        stored = {number: memory.symbols(tensor) for number, tensor in memory.written.items()}
        stored |= dict(enumerate([*new_symbols, *results.values()], first_new))
        types = [*memory.types, *(dtype for (_, dtype), count in batches for _ in range(count))]
        types += [tensor.dtype for tensor in self._results.values()]

        slots = [x for x in memory.sources if type(x) is int] + [x for x, _, _ in assignments]
        if not all(slot in renumbered for slot in slots):
            raise Untraceable("reaches a tensor by a name that its code does not spell", "Name it")
        self._refuse_shared_memory()
        decisions = self._rewriter.decisions
        layouts = [layout(tensor) for tensor in self._arguments.values()]
        path = (
            watch.fingerprint(),
            layouts,
            self._tracer.outcomes,
            [result for _, result, _ in decisions],
        )
        return Variant(
            key=hashlib.sha256(repr(path).encode()).hexdigest(),
            watch=watch,
            arguments=layouts,
            program=assemble(memory.builder, stored, types),
            sources=[renumbered[x] if type(x) is int else x for x in memory.sources],
            sizes=memory.sizes,
            written=list(memory.written),
            aliases=[(renumbered[first], renumbered[second]) for first, second in self._aliases],
            batches=batches,
            assignments=[(renumbered[slot], number, view) for slot, number, view in assignments],
            results={key: (tuple(x.shape), x.dtype) for key, x in self._results.items()},
            draws=self._tracer.draws,
            decisions=decisions,
            branches=self._tracer.branches,
            places=list(memory.builder.guards.values()),
        )

    def _refuse_shared_memory(self) -> None:
        sources, before = self.memory.sources, self._before
        tensors = [before.values[x] if type(x) is int else torch.empty(0) for x in sources]
        for number in self.memory.written:
            if overlapping(tensors, [number]):
                label = before.labels[sources[number]]
                raise Untraceable(
                    f"changes {label!r} in place, which shares memory with another attribute",
                    "Give each attribute a tensor of its own, with clone()",
                    self._calls.place_of([label]),
                )

    def _new_state(
        self,
    ) -> tuple[list[tuple[Layout, int]], list[Symbols], list[tuple[int, int, View | None]]]:
        """The memory that slots were given in the step. Slots that share some will do so again."""
        memory, after = self.memory, self._after
        assigned = {i: after.values[i] for i, x in self._copies.items() if after.values[i] is not x}
        blocks: dict[Any, Tensor] = {}
        for slot, tensor in assigned.items():
            if isinstance(after.holders[slot], tuple):
                label = after.labels[slot]
                reason = f"keeps new tensors in the tuple {label!r}"
                raise Untraceable(reason, "Use a list", self._calls.place_of([label]))
            memory.symbols(tensor)  # If it is an input that nothing has read yet, this loads it.
            if memory.input_behind(tensor) is None:
                blocks.setdefault(tensor.untyped_storage(), _whole_block(tensor))

        batches = Counter((tuple(block.shape), block.dtype) for block in blocks.values())
        order = list(batches)
        wholes = sorted(blocks.values(), key=lambda x: order.index((tuple(x.shape), x.dtype)))
        homes = {x.untyped_storage(): (i, x) for i, x in enumerate(wholes, len(memory.sources))}
        assignments = []
        for slot, tensor in assigned.items():
            number, whole = memory.input_behind(tensor) or homes[tensor.untyped_storage()]
            view = (tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
            assignments.append((slot, number, None if same_memory(tensor, whole) else view))
        return list(batches.items()), [memory.symbols(whole) for whole in wholes], assignments


def _whole_block(tensor: Tensor) -> Tensor:
    """A contiguous tensor over all the memory that `tensor` is a view of."""
    size = tensor.untyped_storage().nbytes() // tensor.itemsize
    if tensor.is_contiguous() and tensor.numel() == size:
        return tensor
    return tensor.as_strided((size,), (1,), 0)


@contextmanager
def _scalars_in_place(subject: Subject, rewriter: Rewriter, calls: Calls) -> Iterator[None]:
    settings = subject.settings()
    for number, (owner, name) in enumerate(subject.scalars):
        if isinstance(settings[number], float):
            vars(owner)[name] = rewriter.scalar(number)
    placed = subject.settings()
    try:
        yield
        # A program sets no floats, and a write that changes nothing now may do so later.
        for (_, name), old, new in zip(subject.scalars, placed, subject.settings(), strict=True):
            if isinstance(old, float) and new is not old:
                reason = f"sets the variable attribute {name!r} in its step"
                advice = "Set it between steps, or keep it in a tensor"
                raise Untraceable(reason, advice, calls.place_of([name]))
    finally:
        for (owner, name), setting in zip(subject.scalars, settings, strict=True):
            vars(owner)[name] = setting
