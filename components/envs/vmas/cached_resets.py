"""Start states kept from a batched reset, for worlds that finish later.

Resetting all worlds costs VMAS as much as resetting one, so a batched reset makes a start for
every world, and most are left over. One of those is as good as a new one for as long as all that
the reset read, in Python or in tensors, is unchanged. That is checked whenever one is used.
"""

import copy
import logging
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from truestep.components.envs import trees
from truestep.components.envs.spaces import Tree
from truestep.components.envs.trees import choose_rows
from truestep.components.envs.vmas.state import storage_of
from truestep.components.state.calls import Calls, unwatchable
from truestep.components.state.places import Untraceable
from truestep.components.state.slots import Slots
from truestep.components.state.watch import Watch

_logger = logging.getLogger("truestep")

_MOST_BATCHES = 8
# After this many resets in a row that left no usable start, only each such one is examined.
_PATIENCE = 16
_USING_ONLY_THE_SHAPE = {
    *("zeros_like", "ones_like", "full_like", "empty_like", "rand_like", "randn_like"),
    *("new_zeros", "new_ones", "new_full", "new_empty", "size", "dim", "numel", "__len__"),
}
_OVERWRITING = {"zero_", "fill_", "copy_", "uniform_", "normal_"}


@dataclass
class Starts:
    """What one reset left. Tensors are known by their number among the watched slots."""

    made: dict[int, Tensor]
    read: dict[int, Tensor]
    observations: Tree
    unused: Tensor


class CachedResets:
    """Keeps the starts that batched resets leave over, and hands each to its own world once."""

    def __init__(self, scenario: Any) -> None:
        self._scenario = scenario
        self._batches: list[Starts] = []
        self._names: frozenset[str] | None = None
        self._fingerprint = ""
        self._watch: Watch | None = None
        self._resets_since_use = 0
        self._has_warned = False

    def clear(self) -> None:
        self._batches, self._resets_since_use = [], 0

    def start(self, finished: Tensor, observations: Tree) -> Tree | None:
        """Start the finished worlds and give all observations, or do nothing and give None."""
        if not self._batches or (watch := self._unchanged_state()) is None:
            return None
        waiting, plan = finished, []
        for batch in list(self._batches):
            worlds = waiting & batch.unused
            if not worlds.any():
                continue
            if all(torch.equal(watch.values[slot], old) for slot, old in batch.read.items()):
                plan.append((batch, worlds))
                waiting = waiting & ~worlds
            else:
                self._batches = [other for other in self._batches if other is not batch]
        if waiting.any():
            return None

        for batch, worlds in plan:
            batch.unused = batch.unused & ~worlds
            ranks = {start.dim() for start in batch.made.values()}
            masks = {rank: worlds.view(-1, *[1] * (rank - 1)) for rank in ranks}
            present = {slot: watch.values[slot] for slot in batch.made}
            made: dict[int, tuple[Tensor, Tensor]] = {}
            for slot, start in batch.made.items():
                known = made.get(id(present[slot]))
                if known is None or not torch.equal(known[0], start):
                    known = start, torch.where(masks[start.dim()], start, present[slot])
                # Two attributes that are one tensor stay one.
                made[id(present[slot])] = known
                watch.set(slot, known[1])
            observations = choose_rows(worlds, batch.observations, observations)
        self._resets_since_use = 0
        return observations

    def usable(self) -> tuple[Watch, list[Starts]] | None:
        """All that is kept, if all of it is as good as new. Starts are used in this order."""
        if not self._batches or (watch := self._unchanged_state()) is None:
            return None
        reads = [item for batch in self._batches for item in batch.read.items()]
        is_as_read = all(torch.equal(watch.values[slot], old) for slot, old in reads)
        return (watch, self._batches) if is_as_read else None

    def mark_used(self, choices: Tensor) -> None:
        """`[steps, worlds]` numbers among the `usable` ones, and -1 where none was used."""
        for number, batch in enumerate(self._batches):
            batch.unused = batch.unused & (choices != number).all(0)
        self._resets_since_use = 0

    def _unchanged_state(self) -> Watch | None:
        if self._watch is not None and self._watch.holds():
            return self._watch
        self._watch = self._new_watch(self._names)
        if self._watch.fingerprint() == self._fingerprint:
            return self._watch
        self._batches, self._watch = [], None
        return None

    def _new_watch(self, names: frozenset[str] | None) -> Watch:
        return Watch(lambda: Slots(self._scenario, names))

    def keep_from(self, reset: Callable[[], Tree], finished: Tensor) -> Tree:
        """Call `reset`, which resets all worlds, and keep the starts of the unfinished ones."""
        self._resets_since_use += 1
        if self._resets_since_use > _PATIENCE and self._resets_since_use % _PATIENCE:
            return reset()
        before, calls = Slots(self._scenario), Calls()
        uses = _TensorUses([value for value in before.values if isinstance(value, Tensor)])
        with uses, calls.watching():
            observations = reset()
        after = Slots(self._scenario)
        if after.signature != before.signature:
            self._batches = []  # The reset changes Python state, which a spare start cannot.
            return observations

        names = calls.names()
        if names is not None:  # A tensor that was overwritten may have a second name.
            slots = zip(before.labels, before.values, strict=True)
            names |= {label for label, value in slots if id(value) in uses.overwritten}
        watch = self._new_watch(names)
        if (refusal := calls.outside or unwatchable(watch.slots, calls)) is not None:
            self._batches = []
            self._warn(refusal)
            return observations
        fingerprint = watch.fingerprint()
        if (names, fingerprint) != (self._names, self._fingerprint):
            self._batches = []
        self._names, self._fingerprint, self._watch = names, fingerprint, watch
        batch = Starts({}, {}, copy.deepcopy(observations), ~finished)
        if _fill(batch, before, after, watch.slots, uses):
            self._batches = [*self._batches, batch][-_MOST_BATCHES:]
        return observations

    def _warn(self, refusal: Untraceable) -> None:
        if not self._has_warned:
            self._has_warned = True
            where = f" ({refusal.place})" if refusal.place else ""
            _logger.warning(
                f"The scenario's reset {refusal.reason}{where}. Such resets leave no spare starts, "
                "which is slower. To have them, let it use only tensors and plain attributes."
            )

    def state_dict(self) -> dict[str, Any]:
        return {
            "batches": copy.deepcopy([vars(batch) for batch in self._batches]),
            "names": None if self._names is None else sorted(self._names),
            "fingerprint": self._fingerprint,
            "resets_since_use": self._resets_since_use,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        device = self._scenario.world.device
        self._batches = [Starts(**copied_to(device, batch)) for batch in state["batches"]]
        self._names = None if state["names"] is None else frozenset(state["names"])
        self._fingerprint, self._watch = state["fingerprint"], None
        self._resets_since_use = state["resets_since_use"]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_watch": None}  # A copy watches its own scenario.


class _TensorUses(TorchFunctionMode):
    """Notes, by id, which of some tensors the code inside reads, and which it overwrites first."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self.before = {id(tensor): tensor.detach().clone() for tensor in tensors}
        self.read: set[int] = set()
        self.overwritten: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watcher = sys.getprofile()
        sys.setprofile(None)  # Watching these calls too would double the time.
        try:
            return self._call(func, args, kwargs or {})
        finally:
            sys.setprofile(watcher)

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        name, used = func.__name__, [*args, *kwargs.values()]
        sets_all = name == "__setitem__" and (args[1] is ... or _is_whole_slice(args[1]))
        if name in _USING_ONLY_THE_SHAPE or (name == "to" and result is args[0]):
            used = used[1:]
        elif name == "__get__" and not isinstance(result, Tensor):  # Such as `shape`.
            return result
        elif sets_all or name in _OVERWRITING:
            self._note(used[1:])
            self.overwritten |= {id(args[0])} & self.before.keys()
            return result
        self._note(used)
        return result

    def _note(self, values: Any) -> None:
        for value in values:
            if isinstance(value, list | tuple):
                self._note(value)
            elif id(value) in self.before and id(value) not in self.overwritten:
                self.read.add(id(value))


def _is_whole_slice(key: Any) -> bool:
    return isinstance(key, slice) and key == slice(None)


def _passed_on(before: Slots, after: Slots, watched: Slots) -> set[int]:
    """The ids of what the reset may have read by assignment, which torch does not see."""
    moved = {
        id(new) for old, new in zip(before.values, after.values, strict=True) if new is not old
    }
    # Where two slots held the same tensor already, `a = b` leaves no trace at all.
    named = watched.positions()
    held = Counter(id(before.values[i]) for slot, i in before.positions().items() if slot in named)
    return moved | {id(value) for value in watched.values if held[id(value)] > 1}


def _fill(batch: Starts, before: Slots, after: Slots, watched: Slots, uses: _TensorUses) -> bool:
    """Sort the tensors into what the reset made and read. False if it changed more than rows."""
    numbers = watched.positions()
    read = uses.read | (_passed_on(before, after, watched) - uses.overwritten)
    tensors = {id(value): value for value in after.values if isinstance(value, Tensor)}
    sharers = Counter(map(storage_of, tensors.values()))
    for slot, index in after.positions().items():
        old, new = before.values[index], after.values[index]
        if not isinstance(old, Tensor):
            continue
        changed = not torch.equal(new, uses.before[id(old)])
        has_rows = new.shape[:1] == batch.unused.shape
        was_set = new is not old or id(old) in uses.overwritten
        was_made = changed or (was_set and has_rows)
        # A start also relies on what it set for all worlds at once, to the value that was there.
        was_read = id(old) in read or (was_set and not has_rows)
        is_view = sharers[storage_of(new)] > 1  # A start is a copy, which the others would not see.
        can_be_given = has_rows and not (is_view or isinstance(after.holders[index], tuple))
        if was_made and not (can_be_given and slot in numbers):
            return False
        if was_read and slot in numbers:  # If not, it was read under another of its names.
            batch.read[numbers[slot]] = uses.before[id(old)]
        if was_made:
            batch.made[numbers[slot]] = new.detach().clone()
    return True


def copied_to(device: Any, tree: Mapping[str, Any]) -> dict[str, Any]:
    return trees.mapped(lambda tensor: tensor.to(device, copy=True), tree)
