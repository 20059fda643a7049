"""The stepper: everything between the losses and the optimizer."""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from truestep.components.errors import NonFiniteGradientError, SetupError
from truestep.components.optim import loss_rules
from truestep.components.optim.audit import GradientAudit, refuse_autograd_graph
from truestep.components.optim.backward import Backward
from truestep.components.optim.gradients import (
    clear_gradients,
    clip,
    gradient_norm,
    held_by,
    require_norm,
)
from truestep.components.optim.hook_state import (
    hooks_by_name,
    keeping_groups,
    load_hooks,
    save_hooks,
    schedule_hooks,
)
from truestep.components.optim.hooks import ScheduleHook, run_hook
from truestep.components.optim.metrics import WindowMetrics, settings_used, with_totals
from truestep.components.optim.passes import (
    Pass,
    join_passes,
    own_copy,
    plan_passes,
)
from truestep.components.optim.schedules import Clock, Clocks, Schedule
from truestep.components.optim.term import Exemptions, Term, listed, require_count
from truestep.components.ranks import Ranks
from truestep.components.state.parts import (
    load_parts,
    save_parts,
    unused_name,
)


class Stepper:
    """Turns minibatches into optimizer updates that do not depend on how the rows were split.

    The gradient of an update is that of each loss evaluated once on all the rows of its window,
    over all ranks. The stepper holds the rows until the window closes, so it knows every
    denominator before the first backward pass, and no gradient exists between updates to be
    cleared or stepped at the wrong time.

    Args:
        losses: Losses or `Term`s by name.
        optimizer: One optimizer, or several by name. Each is clipped by itself.
        accumulate: Minibatches per update, as a number or a schedule. Read when a window opens.
        micro_batch_size: The most rows in one pass. It changes memory and nothing else.
        max_grad_norm: The norm to which each optimizer's gradient is clipped.
        before_update: Hooks that run before an update's passes. See `add_hook`.
        after_update: Hooks that run after the optimizers have moved.
        process_group: The ranks to sum over. All call `step` and `flush` equally often.
        replicated: Every rank passes the same minibatch, and the stepper takes its slice of it.
            Otherwise each rank passes its own rows, which may be none.
        audit: Whether to run the gradient audit.
        allow_unused: Modules, parameters or name patterns that the audit lets go untrained.
        max_skipped: How many non-finite updates in a row end training.
    """

    def __init__(
        self,
        losses: Mapping[str, nn.Module | Term],
        optimizer: Optimizer | Mapping[str, Optimizer],
        *,
        accumulate: int | Schedule = 1,
        micro_batch_size: int | None = None,
        max_grad_norm: float | None = None,
        before_update: Sequence[Any] = (),
        after_update: Sequence[Any] = (),
        process_group: ProcessGroup | None = None,
        replicated: bool = False,
        audit: bool = True,
        allow_unused: Exemptions = (),
        max_skipped: int = 10,
    ) -> None:
        if not isinstance(losses, Mapping) or not losses:
            raise SetupError("losses must map names to losses, as in {'ppo': loss}")
        if not isinstance(optimizer, Optimizer | Mapping):
            raise SetupError("optimizer must be one, or several by name, as in {'actor': ...}")
        if not isinstance(accumulate, Schedule):
            require_count("accumulate", accumulate)
        if micro_batch_size is not None:
            require_count("micro_batch_size", micro_batch_size)
        require_norm(max_grad_norm)
        self.terms = {n: x if isinstance(x, Term) else Term(x) for n, x in losses.items()}
        self.optimizers = dict(optimizer) if isinstance(optimizer, Mapping) else {"": optimizer}
        self.accumulate = accumulate
        self.micro_batch_size = micro_batch_size
        self.max_grad_norm = max_grad_norm
        self.before_update = list(before_update)
        self.after_update = list(after_update)
        self.ranks = Ranks(process_group)
        self.clocks = Clocks()
        self.skipped_updates = 0
        self.stop_requested = False
        """Set by a hook that wants no more updates from the present data. The loop resets it."""
        self.metrics: dict[str, float] = {}
        """The latest update's metrics."""
        self.scheduled: dict[str, float] = {}
        """Those of the metrics that are settings: the rate, the weights, and what hooks set."""
        self.window: list[TensorDictBase] = []
        """The stepper's copies of the open window's minibatches. Hooks still see them."""
        self.replicated, self.max_skipped = replicated, max_skipped
        self._hook_names: dict[str, Any] = {}
        self._window_size = 0
        self._skipped_in_a_row = 0

        self.allow_unused = listed(allow_unused)
        new_audit = partial(GradientAudit, self.terms, self.optimizers.values(), self.allow_unused)
        self._new_audit = new_audit if audit else None
        self._take_on_terms()

    def _take_on_terms(self) -> None:
        for name, term in self.terms.items():
            loss_rules.require_splittable(name, term.loss)
            if self.accumulate != 1 or self.micro_batch_size or self.ranks.size > 1:
                loss_rules.require_rows_apart(name, term.loss)
        if all(term.every > 1 or term.metrics_only for term in self.terms.values()):
            raise SetupError("at least one loss must take part in every update (every=1)")
        self.backward = self._new_backward()
        self.ranks.synchronize((term.loss for term in self.terms.values()), self.parameters())

    def _new_backward(self) -> Backward:
        return Backward(self.terms, self._new_audit)

    @property
    def audit(self) -> GradientAudit | None:
        """The gradient audit, whose `table()` shows which loss reaches which module."""
        return self.backward.audit

    @property
    def updates(self) -> int:
        """Optimizer steps taken so far."""
        return self.clocks.updates

    @property
    def hooks(self) -> dict[str, Any]:
        """Every hook by its name, in the order in which they run."""
        return hooks_by_name([*self.before_update, *self.after_update], self._hook_names)

    def add_loss(self, name: str, loss: nn.Module | Term, optimizer: Optimizer) -> None:
        """Before the first update, add a loss whose layers have an optimizer of their own."""
        if name in (*self.terms, *self.optimizers):
            raise SetupError(f"the stepper has a loss or an optimizer named {name!r} already")
        if self.updates or self.window:
            raise SetupError("add_loss must be called before the stepper's first minibatch")
        self.terms[name] = loss if isinstance(loss, Term) else Term(loss)
        self.optimizers[name] = optimizer
        self._take_on_terms()

    def add_hook(self, name: str, hook: Any, *, before: bool = False) -> None:
        """Run `hook` after each update, or `before` its passes, and save its state under `name`.

        A hook is a callable without arguments, or an object with `step()`, such as a
        `torch.optim.lr_scheduler`. If it has `attach(stepper)`, that is called now.
        """
        if not isinstance(name, str) or not (callable(hook) or hasattr(hook, "step")):
            raise SetupError("add_hook takes a name, and then a callable or an object with step()")
        if name in self.hooks:
            raise SetupError(f"the stepper has a hook named {name!r} already")
        if hasattr(hook, "attach"):
            hook.attach(self)
        self._hook_names[name] = hook
        (self.before_update if before else self.after_update).append(hook)

    def schedule(
        self,
        target: Any,
        attribute: str,
        schedule: float | Callable[[int], float],
        *,
        clock: Clock | None = None,
        name: str | None = None,
    ) -> None:
        """Set `attribute` of `target` before every update, instead of any earlier schedule."""
        for earlier in schedule_hooks(self.hooks).values():
            if earlier.target is target and earlier.attribute == attribute:
                self.before_update[:] = [h for h in self.before_update if h is not earlier]
        hook = ScheduleHook(schedule, target, attribute, self.clocks, clock=clock, name=name)
        self.add_hook(unused_name(hook.name, self.hooks), hook, before=True)

    def step(self, minibatch: TensorDictBase) -> dict[str, float] | None:
        """Add a minibatch to the window. If that closes it, update and return the metrics."""
        if minibatch.batch_dims == 0:
            raise SetupError("the minibatch has no batch_size, so its rows cannot be counted")
        if self.audit is not None:
            refuse_autograd_graph(minibatch)
        held = own_copy(minibatch.detach() if self.audit is None else minibatch)
        if len(held):
            held = self._prepared(held)
        if not self.window:
            self._window_size = max(1, round(self.clocks.evaluate(self.accumulate)))
        self.window.append(held)
        return self.flush() if len(self.window) >= self._window_size else None

    def flush(self) -> dict[str, float] | None:
        """Update from the open window, however short. Returns None if nothing in it counts."""
        try:
            return self._update()
        finally:
            self.window = []

    def step_through(self, rows: TensorDictBase, sizes: Sequence[int]) -> list[dict[str, float]]:
        """Step through `rows` in minibatches of `sizes`, and flush. Gives each update's metrics.

        It ends early if a hook sets `stop_requested`.
        """
        reports = []
        # A rank without rows still takes part in every update.
        for minibatch in rows.split(list(sizes)) if len(rows) else [rows] * len(sizes):
            reports.append(self.step(minibatch))
            if self.stop_requested:
                break
        return [metrics for metrics in (*reports, self.flush()) if metrics is not None]

    def _prepared(self, minibatch: TensorDictBase) -> TensorDictBase:
        for name, term in self.terms.items():
            if term.prepare is not None:
                result = term.prepare(minibatch)
                if isinstance(result, TensorDictBase):
                    minibatch = result
            loss_rules.require_inputs(name, term, minibatch)
        return minibatch

    def _update(self) -> dict[str, float] | None:
        due = [name for name, term in self.terms.items() if (self.updates + 1) % term.every == 0]
        passes = {name: self._plan(self.terms[name]) for name in due}
        counts = [sum(part.count for part in parts) for parts in passes.values()]
        if self.ranks.size > 1:
            counts = self.ranks.sum(torch.tensor(counts, dtype=torch.float64)).tolist()
        totals = {name: count for name, count in zip(due, counts, strict=True) if count > 0}
        if all(self.terms[name].metrics_only for name in totals):
            return None

        self._run(self.before_update)
        require_norm(self.max_grad_norm)  # A hook may have set it.
        self.backward.begin_update(idle=set(due) - totals.keys())
        for term in self.terms.values():
            term.updates = self.updates
        weights = {name: self.clocks.evaluate(self.terms[name].weight) for name in totals}
        self.scheduled = settings_used(self, weights, len(self.window))
        if not self._learn(passes, totals, weights):
            self._skip({name: passes[name] for name in totals})
            return self.metrics
        self.clocks.updates += 1
        self._skipped_in_a_row = 0
        for name in totals:
            loss_rules.after_update(name, self.terms[name], self.metrics)
        self._run(self.after_update)
        return self.metrics

    def _learn(
        self,
        passes: Mapping[str, list[Pass]],
        totals: Mapping[str, float],
        weights: dict[str, float],
    ) -> bool:
        """Run the passes, and step the optimizers unless the gradient is not finite."""
        outputs = WindowMetrics()
        clear_gradients(self.parameters())
        for parts in join_passes(self.terms, {name: passes[name] for name in totals}):
            scales = {n: weights[n] * part.count / totals[n] for n, part in parts.items()}
            for name, entries in self.backward(parts, scales).items():
                outputs.add(name, entries, parts[name].count)
        self.ranks.sum_gradients(self.parameters())

        norms = {name: gradient_norm(held_by(one)) for name, one in self.optimizers.items()}
        trained = {name: w for name, w in weights.items() if not self.terms[name].metrics_only}
        self.metrics = with_totals(outputs.combine(self.ranks), trained, norms) | self.scheduled
        if not math.isfinite(self.metrics["grad_norm"]):
            return False
        for name, optimizer in self.optimizers.items():
            if self.max_grad_norm is not None:
                clip(held_by(optimizer), norms[name], self.max_grad_norm)
            optimizer.step()
        return True

    def _plan(self, term: Term) -> list[Pass]:
        share = self.ranks.share if self.replicated else range
        return [
            part
            for minibatch in self.window
            for part in plan_passes(term, minibatch, share(len(minibatch)), self.micro_batch_size)
        ]

    def _skip(self, passes: dict[str, list[Pass]]) -> None:
        self.skipped_updates += 1
        self._skipped_in_a_row += 1
        clear_gradients(self.parameters())
        if self._skipped_in_a_row < self.max_skipped:
            return
        culprits = self.backward.blame(passes, self.parameters())
        names = sorted(set().union(*self.ranks.gather(culprits)) or passes)
        raise NonFiniteGradientError(
            f"The loss {' and '.join(map(repr, names))} gave a NaN or infinite gradient, and "
            f"{self._skipped_in_a_row} updates in a row were skipped. The parameters are those of "
            "the last good update. Check the loss's inputs, or lower the learning rate."
        )

    def _run(self, hooks: Sequence[Any]) -> None:
        for hook in hooks:
            run_hook(hook, self.metrics)

    def parameters(self) -> list[nn.Parameter]:
        """Those that the optimizers hold."""
        return [p for optimizer in self.optimizers.values() for p in held_by(optimizer)]

    def state_dict(self) -> dict[str, Any]:
        """A copy of the losses, optimizers, hooks, clocks and open window, as plain data."""
        state = {
            "losses": save_parts(self._trained_losses()),
            "optimizers": save_parts(self.optimizers),
            **save_hooks(self.hooks, self.terms),
            "clocks": dataclasses.asdict(self.clocks),
            "window": [(held.to_dict(), list(held.batch_size)) for held in self.window],
            "window_size": self._window_size,
            "skipped": [self.skipped_updates, self._skipped_in_a_row],
        }
        return copy.deepcopy(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_parts(self._trained_losses(), state["losses"], "loss")
        with keeping_groups(self.optimizers.values()):
            load_parts(self.optimizers, copy.deepcopy(state["optimizers"]), "optimizer")
        load_hooks(self.hooks, self.terms, state)
        vars(self.clocks).update(state["clocks"])
        device = self.parameters()[0].device
        self.window = [TensorDict(d, size).clone().to(device) for d, size in state["window"]]
        self._window_size = state["window_size"]
        self.skipped_updates, self._skipped_in_a_row = state["skipped"]

    def _trained_losses(self) -> dict[str, nn.Module]:
        return {name: term.loss for name, term in self.terms.items() if not term.metrics_only}
