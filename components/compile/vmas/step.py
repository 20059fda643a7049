"""A step that runs as a program wherever that gives what the Python code would give."""

import logging
import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from truestep.components.compile.backup import Backup, changed_labels
from truestep.components.compile.native import CannotCompile
from truestep.components.compile.staleness import calls_before_check
from truestep.components.compile.vmas.kernel import load_kernel
from truestep.components.compile.vmas.tracing import Subject, Tensors, trace
from truestep.components.compile.vmas.variant import Variant
from truestep.components.state.calls import Calls, unwatchable
from truestep.components.state.places import Untraceable, first_line
from truestep.components.state.slots import Slots, layout

_logger = logging.getLogger("truestep")

# Tracing costs as much as some tens of eager steps, so it is not repeated without end.
_MOST_PATHS = 12
# A step that falls back is watched, which makes it a few times slower than an eager one. So
# compiling is given up once more steps have fallen back than these plus a tenth of all steps.
_FREE_EAGER_STEPS = 8
# A check costs as much as a thousand native steps.
_FIRST_CHECK, _CHECK_EVERY = 64, 8192


class CompiledStep:
    """Stands in for `subject.step`.

    A step for which no program holds is first run eagerly, and watched. If it changed Python state
    or drew numbers outside torch, that run is the step. Otherwise it is taken back and traced, and
    the new program takes the step. So which code computes a step depends on the worlds' state and
    on `state_dict()`, but not on which programs exist yet: a run resumes bit for bit.

    Attributes:
        given_up: Why all steps are eager from now on, or "".
        compiled_steps: How many steps programs have taken.
        seconds: Spent tracing.
    """

    def __init__(self, name: str, subject: Subject) -> None:
        self._name, self.subject = name, subject
        self._variants: list[Variant] = []
        self._latest: Variant | None = None
        self._said: set[str] = set()
        self._paths: list[str] = []
        self._steps = self._eager_steps = 0
        self.given_up = ""
        self.compiled_steps, self.seconds = 0, 0.0
        world = subject.simulator.world
        if torch.device(world.device).type != "cpu":
            self._give_up(Untraceable(f"runs on {world.device}", "Only a CPU has a compiled step"))
            return
        try:
            load_kernel()
        except CannotCompile as reason:
            self._give_up(_no_compiler(reason))
            return
        for joint in world.joints:
            # A joint remembers its anchors when first asked, which would look like a change.
            joint.pos_point(joint.entity_a)
            joint.pos_point(joint.entity_b)

    def __call__(self, arguments: Tensors) -> Tensors:
        subject, is_due = self.subject, not self.steps_before_check()
        self._steps += 1
        latest, self._latest = self._latest, None
        # In the first step a scenario makes the attributes that later steps only replace.
        if self.given_up or self._steps == 1:
            return subject.step(arguments)
        if is_due:
            return self._checked_step(arguments)
        results = self._by_a_program(arguments)
        if results is not None:
            self._latest = self._variants[0]
            self._latest.follows_itself |= latest is self._latest
            return results
        for variant in self._variants:
            if variant.was_inexact:  # Tracing again would give the same program.
                return self._inexact_step(variant, arguments)
        began = time.perf_counter()
        try:
            with torch.inference_mode(False), torch.no_grad():
                return self._step_without_program(arguments)
        finally:
            self.seconds += time.perf_counter() - began

    def _by_a_program(self, arguments: Tensors) -> Tensors | None:
        settings = self.subject.settings()
        for position, variant in enumerate(self._variants):
            results = variant.run(arguments, settings, self.subject.stream)
            if results is not None:
                self._variants.insert(0, self._variants.pop(position))
                self.compiled_steps += 1
                return results
        return None

    def _checked_step(self, arguments: Tensors) -> Tensors:
        """An eager step, beside which a program is tried. So no difference is ever learnt from."""
        subject = self.subject
        if not self._variants:
            return subject.step(arguments)
        with torch.inference_mode(False):
            backup = Backup(subject.walk(), subject.stream)
            results = self._by_a_program(arguments)
            found = results and results | _tensors_in(subject.walk())
            found_stream = subject.stream[0]
            backup.undo()
            expected = subject.step(arguments)
        try:
            if found:
                same_draws = torch.equal(found_stream, subject.stream[0])
                _compare(expected | _tensors_in(subject.walk()), found, same_draws)
        except Untraceable as error:
            self._give_up(error)
        return expected

    def steps_before_check(self) -> int:
        if self._steps < _FIRST_CHECK:
            return _FIRST_CHECK - self._steps - 1
        return calls_before_check(self._steps, _CHECK_EVERY)

    def steady_variant(self) -> Variant | None:
        """The program that will take the next steps, for as long as its guards hold."""
        for variant in self._variants[:1]:
            if variant.follows_itself and variant.fits(self.subject.settings()):
                return variant
        return None

    def count_steps(self, count: int) -> None:
        """Those that `steady_variant` has taken elsewhere."""
        self._steps += count
        self.compiled_steps += count

    def _step_without_program(self, arguments: Tensors) -> Tensors:
        subject, calls = self.subject, Calls()
        try:
            backup = Backup(subject.walk(), subject.stream)
        except Exception as error:  # A scenario may hold anything, such as a sparse tensor.
            reason = f"holds something that cannot be copied ({first_line(error)})"
            self._give_up(Untraceable(reason, "Keep its state in ordinary tensors"))
            return subject.step(arguments)
        with calls.watching():
            expected = subject.step(arguments)
        after = subject.walk()
        refusal = (
            backup.foreign_draws(calls)
            or calls.draw
            or calls.outside
            or _python_change(backup.slots, after, calls)
            or unwatchable(subject.walk(calls.names()), calls)
        )
        if refusal is not None or after.signature != backup.slots.signature:
            self._count_eager_step(refusal)
            return expected

        expected |= _tensors_in(after)
        expected_stream = subject.stream[0]
        backup.undo()
        if not self._variants:
            _logger.info(f"Compiling the step of {self._name} for {self._worlds()} worlds.")
        try:
            variant = trace(subject, arguments, calls)
            is_new = self._admit(variant, calls)
            results = variant.run(arguments, subject.settings(), subject.stream)
            if results is not None and is_new:
                found = results | dict(enumerate(subject.walk().values))
                _compare(expected, found, torch.equal(expected_stream, subject.stream[0]))
        except (Untraceable, CannotCompile) as error:
            backup.undo()
            self._give_up(error if isinstance(error, Untraceable) else _no_compiler(error))
            return subject.step(arguments)
        self._variants = [variant, *self._variants[: 2 * _MOST_PATHS]]
        if results is None:
            return self._inexact_step(variant, arguments)
        self.compiled_steps += 1
        return results

    def _inexact_step(self, variant: Variant, arguments: Tensors) -> Tensors:
        reason = "has a value at the edge of what the compiled step holds exactly, or a tie in topk"
        advice = "Keep it smaller, or use sort"
        self._count_eager_step(Untraceable(reason, advice, variant.failed_at))
        return self.subject.step(arguments)

    def _worlds(self) -> int:
        return int(self.subject.simulator.num_envs)

    def _admit(self, variant: Variant, calls: Calls) -> bool:
        """Whether the run has not been on this path before. Refuses one path too many."""
        if variant.key in self._paths:
            return False
        if len(self._paths) >= _MOST_PATHS:
            raise self._why_so_many(variant, calls)
        self._paths.append(variant.key)
        return True

    def _why_so_many(self, newest: Variant, calls: Calls) -> Untraceable:
        for variant in self._variants:
            if variant.failed_at:
                return Untraceable(
                    "branches on a value, or reads a number from a tensor, that keeps changing",
                    "Compute both sides, and choose with torch.where",
                    variant.failed_at,
                )
        labels = []
        if self._variants:
            labels = changed_labels(self._variants[0].watch.slots, newest.watch.slots)
        return Untraceable(
            f"reads {repr(labels[0]) if labels else 'Python state'}, which keeps changing",
            "Keep it in a tensor, or set it by the setting curriculum. If you build VmasWorlds "
            "yourself, name it in the argument variable_attributes",
            calls.place_of(labels[:1]),
        )

    def _count_eager_step(self, refusal: Untraceable | None) -> None:
        """A `refusal` of None stands for attributes that were made or replaced, which is usual."""
        self._eager_steps += 1
        if self._eager_steps > _FREE_EAGER_STEPS + self._steps // 10:
            advice = "Make them in make_world, and keep what changes in tensors"
            self._give_up(refusal or Untraceable("keeps replacing its attributes", advice))
        elif refusal is not None:
            self._say(refusal, "Such steps run")

    def _give_up(self, refusal: Untraceable) -> None:
        self.given_up = f"it {refusal.reason}" + (f" ({refusal.place})" if refusal.place else "")
        self._variants.clear()
        self._say(refusal, "It runs")

    def _say(self, refusal: Untraceable, which: str) -> None:
        where = f" ({refusal.place})" if refusal.place else ""
        if refusal.reason + where not in self._said:
            self._said.add(refusal.reason + where)
            _logger.warning(
                f"The scenario {self._name} {refusal.reason}{where}. {which} without "
                f"compilation. {refusal.advice}."
            )

    def begin_anew(self) -> None:
        """Take the next step eagerly, as new worlds would, so that a seed gives the same bits."""
        self._steps = self._eager_steps = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_variants": [], "_latest": None}  # A copy traces its own worlds.

    def state_dict(self) -> dict[str, Any]:
        counts = {"steps": self._steps, "plain_steps": self._eager_steps}
        return counts | {"paths": list(self._paths), "given_up": self.given_up}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._steps, self._eager_steps = state["steps"], state["plain_steps"]
        self._paths = list(state["paths"])
        # A program that the saved run had yet to make must count as new when its turn comes.
        self._variants = [variant for variant in self._variants if variant.key in self._paths]
        if torch.device(self.subject.simulator.device).type == "cpu":
            self.given_up = state["given_up"]
        if state["given_up"]:
            _logger.warning(f"The scenario {self._name} runs without compilation: {self.given_up}.")


def _tensors_in(slots: Slots) -> Tensors:
    return {slot: x.clone() for slot, x in enumerate(slots.values) if isinstance(x, Tensor)}


def _no_compiler(reason: CannotCompile) -> Untraceable:
    return Untraceable("cannot be compiled on this machine", f"The cause is that {reason}")


def _python_change(before: Slots, after: Slots, calls: Calls) -> Untraceable | None:
    labels = changed_labels(before, after)
    if not labels:
        return None
    return Untraceable(
        f"changes {labels[0]!r}, which is Python state, in its step",
        "Keep it in a tensor of a fixed shape",
        calls.place_of(labels[:1]),
    )


def _compare(expected: Tensors, found: Mapping[Any, Any], same_draws: bool) -> None:
    """A last safety net, for whatever the tracer has not thought of."""
    if not same_draws or not all(_agrees(found.get(key), x) for key, x in expected.items()):
        raise Untraceable("gives other results when it is traced", "Let it depend on tensors only")


def _agrees(value: Any, eager: Tensor) -> bool:
    if not isinstance(value, Tensor) or layout(value) != layout(eager):
        return False
    differs = ~torch.isclose(value, eager, rtol=1e-3, atol=1e-3, equal_nan=True)
    rows = differs.flatten(1).any(1) if differs.dim() > 1 else differs
    # In the odd world, a last bit decides whether a ray hits, or which way a joint pulls.
    return int(rows.sum()) <= rows.numel() // 20
