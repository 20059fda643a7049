"""A stepper whose ordinary updates are one compiled call each."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from typing import Any, Self, cast

import torch
from tensordict import NestedKey, TensorDictBase, cat
from torch import Tensor
from torchrl.objectives import A2CLoss, ClipPPOLoss

from truestep.components.compile import staleness, traced_loss
from truestep.components.compile.losses import CompiledBackward
from truestep.components.compile.staleness import ModuleWatch
from truestep.components.compile.update import UpdateGraph, constants_of, is_plain_optimizer
from truestep.components.losses.inverse_dynamics import ICMLoss, InverseDynamicsLoss
from truestep.components.optim.audit import refuse_autograd_graph
from truestep.components.optim.backward import Backward
from truestep.components.optim.gradients import clear_gradients, require_norm
from truestep.components.optim.hooks import ScheduleHook
from truestep.components.optim.metrics import settings_used
from truestep.components.optim.passes import Pass, evaluate_together, join_terms, priority_key
from truestep.components.optim.schedules import Schedule
from truestep.components.optim.stepper import Stepper
from truestep.components.optim.term import valid_mask

_logger = logging.getLogger("truestep")

_MOST_CHANGES = 3
# A window of up to this size is one pass. Accumulation still bounds the memory of larger ones.
_SMALL_WINDOW_BYTES = 2**21


class CompiledStepper(Stepper):
    """A `Stepper` that compiles each loss, and where it can, the whole update.

    A whole update is one call if it is on one rank, from a window of the usual size, by plain
    Adam, AdamW, RMSprop or SGD. Every other update goes the usual way, with compiled losses.

    Args:
        whole_updates: False compiles only the losses.
        patient: False leaves eager what only Inductor could compile. The rest are `Stepper`'s.

    Attributes:
        graphs: The compiled updates.
    """

    backward: CompiledBackward

    def __init__(
        self, *args: Any, whole_updates: bool = True, patient: bool = True, **options: Any
    ) -> None:
        self._patient = patient
        super().__init__(*args, **options)
        self._can_be_whole = whole_updates and self.ranks.size == 1
        self.graphs: dict[Any, UpdateGraph] = {}
        self._watches: dict[tuple[str, ...], ModuleWatch] = {}
        self._usual_rows: int | None = None
        self._branches = traced_loss.BranchRecord()
        self._changes = 0
        self._declined = False
        self._parts: list[Any] = []
        # By the losses that take part, so that a rare one is checked as often as the others.
        self._checks: dict[str, staleness.GradientCheck] = {}

    @classmethod
    def like(cls, stepper: Stepper, patient: bool = True) -> Self:
        """A compiled stepper in the place of one that has just been made."""
        return cls(
            stepper.terms,
            stepper.optimizers,
            accumulate=stepper.accumulate,
            micro_batch_size=stepper.micro_batch_size,
            max_grad_norm=stepper.max_grad_norm,
            before_update=stepper.before_update,
            after_update=stepper.after_update,
            process_group=stepper.ranks.group,
            replicated=stepper.replicated,
            audit=stepper.audit is not None,
            allow_unused=stepper.allow_unused,
            max_skipped=stepper.max_skipped,
            patient=patient,
        )

    def _new_backward(self) -> Backward:
        return CompiledBackward(self, self._new_audit, self._patient)

    def _learn(
        self,
        passes: Mapping[str, list[Pass]],
        totals: Mapping[str, float],
        weights: dict[str, float],
    ) -> bool:
        self._notice_replacements()
        is_unsplit = all(len(passes[name]) == len(self.window) for name in totals)
        minibatch = self._whole_window() if is_unsplit else None
        if minibatch is None or not self._suits(minibatch, list(totals)):
            return super()._learn(passes, totals, weights)
        entries = traced_loss.entries_of(minibatch, list(self.terms.values()))
        graph = self._graph(list(totals), entries, minibatch, make=True)
        if graph is None or not self._still_agrees(graph, minibatch, entries, calls=1):
            return super()._learn(passes, totals, weights)
        for name in totals:
            self.backward.audit_aside(name, self.window[0].copy)
        graph.halted.fill_(False)
        outcome = graph(graph.settings(weights, self.max_grad_norm), list(entries.values()))
        numbers = outcome.numbers.tolist()
        if not numbers[0]:
            return super()._learn(passes, totals, weights)
        clear_gradients(self.parameters())
        graph.show_gradients(outcome.gradients)
        writers = [name for loss in graph.losses for name in loss.priority_writers]
        for name, errors in zip(writers, outcome.errors, strict=True):
            for held, own in zip(
                self.window, errors.split(list(map(len, self.window))), strict=True
            ):
                held.set(priority_key(self.terms[name]), own)
        self.metrics = graph.metrics(numbers, weights) | self.scheduled
        return True

    def _whole_window(self) -> TensorDictBase | None:
        if self._window_size == 1:
            return self.window[0]
        is_small = sum(held.bytes() for held in self.window) <= _SMALL_WINDOW_BYTES
        if self._declined or not (is_small and self._can_be_whole and self._can_join()):
            return None
        return cat(self.window)

    def _can_join(self) -> bool:
        """Of a user's loss it is not known that several passes give what one would."""
        modules = [type(term.loss).__module__ for term in self.terms.values()]
        are_known = all(module.startswith(("torchrl.", "truestep.")) for module in modules)
        return are_known and isinstance(self.accumulate, int)

    def step_through(self, rows: TensorDictBase, sizes: Sequence[int]) -> list[dict[str, float]]:
        """Where nothing looks at single updates, they are all one native call."""
        if not self._nothing_looks(max(sizes, default=0)):
            return super().step_through(rows, sizes)
        width = cast(int, self.accumulate)
        windows = [sum(sizes[n : n + width]) for n in range(0, len(sizes) - width + 1, width)]
        usual = next(
            (n for n, size in enumerate(windows) if size != self._usual_rows), len(windows)
        )
        reports = self._in_one_go(rows, usual, width) if usual > 1 else []
        done = len(reports) * width
        if done == len(sizes):
            return reports
        return reports + super().step_through(
            rows[sum(sizes[:done]) :] if done else rows, sizes[done:]
        )

    def _in_one_go(self, rows: TensorDictBase, count: int, width: int) -> list[dict[str, float]]:
        """The same updates as `step` would make, up to the first that the graph cannot."""
        assert self._usual_rows is not None
        first, names = rows[: self._usual_rows], list(self.terms)
        if not self._suits(first, names) or not self._masks_suit(rows[: count * len(first)], names):
            return []
        if width > 1 and first.bytes() > _SMALL_WINDOW_BYTES:
            return []
        if "priority_weight" in rows:  # Their sum may be 0 in some minibatch.
            return []
        if self.audit is not None:
            refuse_autograd_graph(first)
        for hook in self.before_update:
            hook()
        require_norm(self.max_grad_norm)
        self._notice_replacements()
        entries = traced_loss.entries_of(first, list(self.terms.values()))
        graph = self._graph(names, entries, first, make=False)
        if graph is None or not self._still_agrees(graph, first, entries, calls=count):
            return []

        weights = {name: self.clocks.evaluate(term.weight) for name, term in self.terms.items()}
        settings = graph.settings(weights, self.max_grad_norm)
        columns = [
            rows.get(key).contiguous()[: count * len(first)].view(count, *entry.shape)
            for key, entry in entries.items()
        ]
        graph.halted.fill_(False)
        numbers, gradients = graph.repeat(settings, columns)
        applied = [own for own in numbers.tolist() if own[0]]
        if not applied:
            return []
        clear_gradients(self.parameters())
        graph.show_gradients(gradients[len(applied) - 1])
        self.scheduled = settings_used(self, weights, minibatches=width)
        reports = [graph.metrics(numbers, weights) | self.scheduled for numbers in applied]
        self.metrics, self._window_size, self._skipped_in_a_row = reports[-1], width, 0
        self.clocks.updates += len(reports)
        return reports

    def _nothing_looks(self, minibatch_size: int) -> bool:
        """Whether all that happens between updates would be the same for each of them."""
        if self.window or self.after_update or not (self.accumulate == 1 or self._can_join()):
            return False
        if (self.micro_batch_size or minibatch_size) < minibatch_size:
            return False
        for term in self.terms.values():
            follows_updates = isinstance(term.weight, Schedule) and term.weight.clock == "updates"
            if term.prepare is not None or term.every > 1 or follows_updates:
                return False
        return all(type(h) is ScheduleHook and h.clock != "updates" for h in self.before_update)

    def _suits(self, minibatch: TensorDictBase, names: list[str]) -> bool:
        if self._usual_rows is None:
            self._usual_rows = len(minibatch)
        if self._declined or not self._can_be_whole or len(minibatch) != self._usual_rows:
            return False
        for term in (self.terms[name] for name in names):
            if term.count is not None or term.metrics_only:
                return False
        are_plain = all(map(is_plain_optimizer, self.optimizers.values()))
        return are_plain and self._masks_suit(minibatch, names)

    def _masks_suit(self, rows: TensorDictBase, names: list[str]) -> bool:
        """Whether each usual minibatch in `rows` counts, and its losses may be given all of it.

        Rows without a valid element are otherwise left out. A NaN in one makes the graph decline
        the update, which then goes the usual way.
        """
        for loss in (self.terms[name].loss for name in names):
            mask = valid_mask(loss, rows)
            if mask is not None:
                valid = mask.reshape(len(rows), -1).any(1).view(-1, self._usual_rows or 1)
                obeys_masks = type(loss) in (ClipPPOLoss, A2CLoss, InverseDynamicsLoss, ICMLoss)
                if not (valid.any(1) if obeys_masks else valid).all():
                    return False
        return True

    def _graph(
        self,
        names: list[str],
        entries: dict[NestedKey, Tensor],
        minibatch: TensorDictBase,
        make: bool,
    ) -> UpdateGraph | None:
        is_stale = any(graph.has_lost_its_state() for graph in self.graphs.values())
        if is_stale or any(watch.has_changed() for watch in self._watches.values()):
            self._forget_graphs()
            self._changes += 1
        constants = [constants_of(optimizer) for optimizer in self.optimizers.values()]
        key = (*names, traced_loss.shapes_of(entries), *constants)
        if key not in self.graphs and make:
            # TD3 has one graph with its actor's loss and one without.
            if self._changes > _MOST_CHANGES or len(self.graphs) > _MOST_CHANGES:
                self._decline("the Python values in it keep changing")
                return None
            try:
                with warnings.catch_warnings(action="ignore"):
                    self.graphs[key] = self._compile(names, entries, minibatch.batch_size)
            except Exception as error:  # Tracing a user's code may fail in any way.
                self._decline(str(error).strip().partition("\n")[0])
        return self.graphs.get(key)

    def _compile(
        self, names: list[str], entries: dict[NestedKey, Tensor], size: torch.Size
    ) -> UpdateGraph:
        parameters, losses = self.parameters(), []
        for terms in join_terms({name: self.terms[name] for name in names}):
            losses.append(
                traced_loss.trace_loss(terms, parameters, entries, size, self.before_update)
            )
            self._watches[tuple(terms)] = losses[-1].watch
            self._branches.add(" and ".join(map(repr, terms)), losses[-1])
        with torch.no_grad(), torch.random.fork_rng():
            return UpdateGraph(losses, self.optimizers, entries, self._patient)

    def _still_agrees(
        self,
        graph: UpdateGraph,
        minibatch: TensorDictBase,
        entries: dict[NestedKey, Tensor],
        calls: int,
    ) -> bool:
        check = self._checks.setdefault(repr(graph.names), staleness.GradientCheck())
        if not check.is_due_after(calls):
            return True
        graph.halted.fill_(True)
        with torch.random.fork_rng():
            outcome = graph(graph.neutral_settings(), list(entries.values()))
        if not outcome.took_same_branches:  # Another branch may do anything, and runs eagerly.
            return True
        with torch.random.fork_rng():
            results = {
                name: result
                for traced in graph.losses
                for name, result in evaluate_together(traced.terms, minibatch.copy()).items()
            }
            losses = {
                f"{n}/{key}": x for n, own in results.items() for key, x in own.losses.items()
            }
            gradients = staleness.eager_gradients(losses, self.parameters())
        expected = {f"{n}/{key}": x for n, own in results.items() for key, x in own.outputs.items()}
        found = graph.outputs(outcome.numbers.tolist())
        agrees = staleness.outputs_agree(expected, {k: torch.tensor(x) for k, x in found.items()})
        if agrees and check.passes(gradients, graph.by_parameter(outcome.gradients)):
            return True
        self._decline(staleness.STALE, logging.WARNING)
        return False

    def _notice_replacements(self) -> None:
        """Of losses, optimizers and their parameters, which graphs hold on to."""
        parts: list[Any] = [
            x for term in self.terms.values() for x in (term, term.loss, term.shared)
        ]
        for optimizer in self.optimizers.values():
            for group in optimizer.param_groups:
                parts += [optimizer, *group["params"]]
        if self._parts and list(map(id, parts)) != list(map(id, self._parts)):
            self._forget_graphs()
            self.backward.losses.clear()
            self._changes += 1
        self._parts = parts

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"graphs": {}, "_watches": {}}  # A copy traces its own losses.

    def _forget_graphs(self) -> None:
        self.graphs.clear()
        self._watches.clear()

    def _decline(self, reason: str, level: int = logging.DEBUG) -> None:
        self._declined = True
        self._forget_graphs()
        _logger.log(level, f"An update is not compiled as a whole: {reason}.")

    def state_dict(self) -> dict[str, Any]:
        """Also what decides which updates are compiled whole, since those round differently."""
        own = {
            "changes": self._changes,
            "checks": {names: astuple(check) for names, check in self._checks.items()},
            "declined": self._declined,
            "branches": dict(self._branches.taken),
        }
        return super().state_dict() | {"whole_updates": own, "compiled": self.backward.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.backward.load_state_dict(state.get("compiled", {}))
        self._forget_graphs()  # The optimizers' state is in new tensors.
        own = state.get("whole_updates", {})
        self._changes = own.get("changes", 0)
        self._checks = {k: staleness.GradientCheck(*v) for k, v in own.get("checks", {}).items()}
        self._declined = own.get("declined", False)
        self._branches = traced_loss.BranchRecord(own.get("branches"))
