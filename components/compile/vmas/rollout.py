"""Many steps of acting and of VMAS in one native call.

It runs the very programs that single steps run, so it changes no bit of a result. It ends before
anything that needs Python: a guard that fails, a check, or a reset that the cache cannot serve.
"""

import ctypes
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.components.compile import staleness
from truestep.components.compile.function import CompiledFunction
from truestep.components.compile.tiles.program import TileProgram
from truestep.components.compile.vmas.rollout_plan import FROM, TO, NotNative, Plan, by_world
from truestep.components.compile.vmas.variant import Variant
from truestep.components.envs import trees
from truestep.components.envs.vmas.state import storage_of
from truestep.components.state.watch import Watch

# Numbers are drawn ahead, and those of steps that are then not taken were drawn in vain.
_MOST_STEPS_THAT_DRAW = 32


class NativeRollout:
    def __init__(self, env: Any, acting: CompiledFunction) -> None:
        self._env, self._acting = env, acting
        self._plans: list[tuple[tuple[Any, ...], Plan | None]] = []
        self._starts: dict[int, tuple[Any, ...]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plans": [], "_starts": {}}  # They hold addresses.

    @staticmethod
    def serves(env: Any) -> bool:
        """A subclass may step in a way of its own."""
        return type(env).__module__ == "truestep.components.compile.vmas.worlds"

    def __call__(
        self,
        current: dict[str, Any],
        blank: dict[str, Any],
        noise: dict[str, Any],
        stored: dict[str, Any],
        start: int,
    ) -> tuple[int, dict[str, Any]] | None:
        """As `LeanCollector._take_several`. `blank` is the policy's first state."""
        env, acting, step = self._env, self._acting, self._env.compiled_step
        if step is None or not isinstance(acting.run, TileProgram) or acting.run.draws:
            return None
        steps = min(
            stored["next"]["done"].shape[1] - start,
            staleness.calls_before_check(acting.calls),
            step.steps_before_check(),
        )
        if not steps or (variant := step.steady_variant()) is None:
            return None
        sources = self._sources(variant)
        if sources is None:
            return None
        resets = self._resets(variant)
        plan = self._plan(variant, resets, current, noise, stored, sources)
        if plan is None:
            return None

        first = plan.sides[0]
        given = [n for n, source in enumerate(sources) if source is not None]
        targets = [*(first.inputs[n] for n in given), *trees.leaves(first.current)]
        torch._foreach_copy_(targets, [*(sources[n] for n in given), *trees.leaves(current)])
        for place, slot in zip(plan.made[0], resets.slots, strict=True):
            if place is not None and any(place is other for other in first.others):
                place.copy_(resets.watch.values[slot])
        plan.lengths[0] = env.lengths
        streams = self._draw(plan, variant, steps)
        steps = len(streams) - 1 if streams else steps
        if count := (len(trees.leaves(noise))):
            plan.before[:, :count, FROM] = [x[start].data_ptr() for x in trees.leaves(noise)]
        columns = [x.data_ptr() + start * x.stride(1) * x.itemsize for x in trees.leaves(stored)]
        plan.after[:, : len(columns), TO] = columns

        taken = self._run(plan, variant, resets, blank, steps)
        if not taken:
            return None
        if streams:
            step.subject.stream[0] = streams[taken]
        acting.calls += taken
        step.count_steps(taken)
        self._write_back(plan, variant, resets, sources, taken)
        return taken, self._report(plan, stored, start, taken)

    def _sources(self, variant: Variant) -> list[Any] | None:
        """The step's present inputs, with None for its arguments."""
        values, settings = variant.watch.values, self._env.compiled_step.subject.settings()
        with torch.random.fork_rng([], enabled=bool(variant.draws)):
            sources: list[Any] = [
                values[x] if type(x) is int else x(settings) if callable(x) else None
                for x in variant.sources
            ]
        stand_ins = [
            torch.empty(size, dtype=torch.uint8) if source is None else source
            for source, size in zip(sources, variant.sizes, strict=True)
        ]
        if not variant.accepts(stand_ins) or any(sources[n] is None for n in variant.written):
            return None
        # Writes into a tensor that the step then replaces are lost here, so nothing may keep it.
        assigned = {slot for slot, _, _ in variant.assignments}
        dropped = {
            storage_of(sources[n]) for n in variant.written if variant.sources[n] in assigned
        }
        kept = (x for n, x in enumerate(values) if isinstance(x, Tensor) and n not in assigned)
        return None if dropped and not dropped.isdisjoint(map(storage_of, kept)) else sources

    def _resets(self, variant: Variant) -> "_Resets":
        cache = self._env.cached_resets
        usable = None if cache is None or variant.aliases else cache.usable()
        if usable is None:
            return _Resets(variant.watch, [], [])
        watch, batches = usable
        own = {variant.watch.place(slot): slot for slot in variant.touched_slots()}
        slots = list(batches[0].made)
        written = {variant.sources[number] for number in variant.written}
        changing = written | {slot for slot, _, _ in variant.assignments}
        # A start holds only while what its reset has read stays as it is.
        for batch in batches:
            read = {own.get(watch.place(slot)) for slot in batch.read}
            if list(batch.made) != slots or read & changing or batch.read.keys() & slots:
                return _Resets(variant.watch, [], [])
        in_variant = [own.get(watch.place(slot)) for slot in slots]
        memory = [watch.values[slot].data_ptr() for slot in slots]
        for slot, address in zip(in_variant, memory, strict=True):
            if slot in written and memory.count(address) > 1:
                return _Resets(variant.watch, [], [])
        return _Resets(watch, batches, in_variant)

    def _plan(
        self,
        variant: Variant,
        resets: "_Resets",
        current: dict[str, Any],
        noise: dict[str, Any],
        stored: dict[str, Any],
        sources: list[Any],
    ) -> Plan | None:
        key = id(variant), id(self._acting.run), resets.in_variant, resets.slots, *current
        for known, plan in self._plans:
            if known[0] == key:
                return plan
        made = [
            resets.watch.values[slot] if own is None else own
            for slot, own in zip(resets.slots, resets.in_variant, strict=True)
        ]
        try:
            plan = Plan(self._env, variant, self._acting, current, noise, stored, sources, made)
            sizes = [tensor.nbytes for tensor in plan.sides[0].inputs]
            plan = plan if sizes == variant.sizes else None
        except NotNative:
            plan = None
        # With the programs, so that their ids stay theirs.
        self._plans = [((key, variant, self._acting.run), plan), *self._plans[:3]]
        return plan

    def _draw(self, plan: Plan, variant: Variant, steps: int) -> list[Tensor]:
        """Draw the steps' numbers, and give the stream's state before each step and after all."""
        if not variant.draws:
            return []
        streams = [self._env.compiled_step.subject.stream[0]]
        with torch.random.fork_rng([]):
            torch.set_rng_state(streams[0])
            for step in range(min(steps, _MOST_STEPS_THAT_DRAW)):
                for drawn, number in zip(plan.draws, variant.draws, strict=True):
                    drawn[step] = variant.sources[number]()
                streams.append(torch.get_rng_state())
        return streams

    def _copies_of_starts(self, plan: Plan, batch: Any, blank: dict[str, Any]) -> Any:
        """For each side, those that start a world of the other from `batch`."""
        known = self._starts.get(id(batch))
        if known is None or known[1] is not plan:
            seen = trees.like(plan.sides[0].current, trees.merge(batch.observations, blank))
            starts = [x.contiguous() for x in (*batch.made.values(), *trees.leaves(seen))]
            copies = [
                [
                    by_world(place, start)
                    for place, start in zip(
                        [*made, *trees.leaves(side.current)], starts, strict=True
                    )
                    if place is not None
                ]
                for side, made in zip(plan.sides[::-1], plan.made[::-1], strict=True)
            ]
            known = batch, plan, starts, np.array(copies, np.int64)
        return known

    def _run(
        self, plan: Plan, variant: Variant, resets: "_Resets", blank: dict[str, Any], steps: int
    ) -> int:
        acting, program = self._acting.run, variant.program
        assert isinstance(acting, TileProgram)
        try:
            self._starts = {id(b): self._copies_of_starts(plan, b, blank) for b in resets.batches}
        except NotNative:
            self._starts = {}
        copies = [known[-1] for known in self._starts.values()]
        starts = np.stack(copies, 1) if copies else np.zeros((2, 0, 0), np.int64)
        unused = torch.stack([b.unused for b in resets.batches]) if copies else torch.zeros(0)
        header = [
            *(ctypes.cast(acting.kernel.run, ctypes.c_void_p).value, acting.address),
            *(*program.arguments, program.types_address),
            *(steps, self._env.time_limit or 2**62, *starts.shape[1:3]),
            *(tensor.data_ptr() for tensor in (unused, plan.lengths, plan.choices)),
        ]
        for number, side in enumerate(plan.sides):
            flags = [side.following[key] for key in ("terminated", "truncated", "done")]
            header += [side.acting_buffers.ctypes.data, side.same_branches.data_ptr()]
            header += [plan.step_tensors[number].ctypes.data, *(x.data_ptr() for x in flags)]
            for table in (plan.before[number], plan.after[number]):
                header += [table.ctypes.data, len(table)]
            header.append(starts[number].ctypes.data)
        return int(program.kernel.rollout(np.array(header, np.int64).tobytes()))

    def _write_back(
        self, plan: Plan, variant: Variant, resets: "_Resets", sources: list[Any], taken: int
    ) -> None:
        """Leave the scenario as the last step, taken by itself, would have left it."""
        side, choices = plan.sides[(taken - 1) % 2], plan.choices[: taken - 1]
        tensors = list(sources)
        if resets.batches and (choices >= 0).any():
            self._env.cached_resets.mark_used(choices)
            new: dict[int, Tensor] = {}
            places = zip(resets.slots, resets.in_variant, plan.made[(taken - 1) % 2], strict=True)
            for slot, own, place in places:
                if place is not None and own not in plan.assigned:
                    # Two attributes that are one tensor stay one.
                    known = new.get(id(old := resets.watch.values[slot]))
                    new[id(old)] = (
                        known if known is not None and known.equal(place) else place.clone()
                    )
                    resets.watch.set(slot, new[id(old)])
                    if own in plan.number_of:
                        tensors[plan.number_of[own]] = new[id(old)]
        for number in variant.written:
            if variant.sources[number] not in plan.assigned:
                tensors[number].copy_(side.inputs[number])
        for _, number, _ in variant.assignments:
            if number < len(sources) and tensors[number] is sources[number]:
                is_gone = sources[number] is None or variant.sources[number] in plan.assigned
                if is_gone or number in variant.draws:
                    tensors[number] = side.inputs[number].clone()
                tensors[number] = tensors[number].contiguous()
        variant.assign([*tensors, *(x for batch in side.batches for x in batch.clone().unbind())])

    def _report(self, plan: Plan, stored: dict[str, Any], start: int, taken: int) -> dict[str, Any]:
        env, side, span = self._env, plan.sides[(taken - 1) % 2], slice(start, start + taken)
        env.total_steps += taken
        env.lengths = plan.lengths[taken].clone()
        env.seen = trees.mapped(Tensor.clone, side.results["seen"])
        if plan.infos:
            groups = [group for group in env.groups if "active" in stored[group]]
            env.add_infos(
                trees.mapped(lambda x: x[:taken], plan.infos),
                {group: stored[group]["active"][:, span].transpose(0, 1) for group in groups},
                stored["next"]["done"][:, span, 0].T,
            )
        return trees.mapped(Tensor.clone, side.following)


class _Resets:
    """The cached starts that a call may use.

    Attributes:
        slots: Those of `watch` that a start gives new tensors.
        in_variant: For each, its number in the variant, if the step reads or assigns it.
    """

    def __init__(self, watch: Watch, batches: list[Any], in_variant: list[int | None]) -> None:
        self.watch, self.batches, self.in_variant = watch, batches, in_variant
        self.slots: list[int] = list(batches[0].made) if batches else []
