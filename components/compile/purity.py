"""Whether a module's call does nothing but compute on tensors, and trying it without a trace."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truestep.components.compile.backup import Backup, changed_labels
from truestep.components.compile.capture import NotCapturable
from truestep.components.compile.staleness import has_global_hooks, slots_of
from truestep.components.envs.vmas.state import storage_of
from truestep.components.optim.term import all_modules
from truestep.components.state.calls import Calls, unwatchable
from truestep.components.state.slots import Slots

CHANGES_A_LOOSE_TENSOR = "it changes a tensor in place that is not a registered buffer"


def require_pure(module: nn.Module, call: Callable[[], object]) -> None:
    """Make the call once, put back all that it has changed, and raise `NotCapturable` if a graph
    could not stand in for it. It may change the numbers in buffers, and draw from torch.
    """
    if has_global_hooks():
        raise NotCapturable("a hook is registered for all modules")
    before, calls = slots_of(module), Calls()
    if refusal := unwatchable(before, calls):  # Nor could it be put back.
        raise NotCapturable(f"it {refusal.reason}")
    streams: list[Any] = [None, np.random.get_state(), random.getstate()]
    backup = Backup(before, streams)
    try:
        with torch.random.fork_rng(), calls.watching():
            call()
        streams[1] = np.random.get_state()
        refusal = backup.foreign_draws(calls) or calls.draw or calls.outside
        changed = _changed(before, slots_of(module))
        loose = backup.changed_memory() - memory_of_buffers(module)
    finally:
        backup.undo()
        np.random.set_state(streams[1])
        random.setstate(streams[2])
    if refusal:
        raise NotCapturable(f"it {refusal.reason}" + (refusal.place and f" ({refusal.place})"))
    if changed is not None:
        raise NotCapturable(f"it changes {changed}")
    if loose:
        raise NotCapturable(CHANGES_A_LOOSE_TENSOR)


def memory_of_buffers(module: nn.Module) -> set[int]:
    """Tracing and checking know how to put these back."""
    return {storage_of(x) for one in all_modules(module) for x in one.buffers(False)}


def _changed(before: Slots, after: Slots) -> str | None:
    if after.signature != before.signature:
        labels = changed_labels(before, after)
        return f"{labels[0]!r}, which is Python state" if labels else "its own attributes"
    for label, old, new in zip(before.labels, before.values, after.values, strict=True):
        if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
            return f"{label!r} for another tensor"
    return None
