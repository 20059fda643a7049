"""Noticing what a resume has not brought back, because no `state_dict` holds it.

A run may be changed after `build`, and a user's part may keep a counter in a plain attribute. A
checkpoint lists all that differs from the freshly built run, to compare the resumed run with it.
"""

import zlib
from collections.abc import Iterator, Mapping
from inspect import ismethod
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from truestep.components.notices import notice
from truestep.components.optim.hook_state import owner_of, schedule_hooks
from truestep.components.optim.hooks import ScheduleHook
from truestep.components.optim.stepper import Stepper
from truestep.components.optim.term import all_modules
from truestep.components.state.checksums import checksum
from truestep.pipelines.groups import prefixed
from truestep.pipelines.training.learner import Learner

_LIBRARIES = ("truestep", "torch", "torchrl", "tensordict", "builtins", "functools")
# What every module has, and what a stage or a loss only reports or declares.
_NOT_DATA = {*vars(nn.Module()), "metrics", "_cache", "_in_keys", "_out_keys"}
_MOST_NAMED = 8

_Scheduled = set[tuple[int, str]]
"""The attributes that a schedule sets anew at each update, by the id of their owner."""


class Edits:
    """A stateful part that restores nothing, and reports what the other parts left out."""

    def __init__(self, learners: Mapping[str, Learner]) -> None:
        self._learners = learners
        self._as_built = self._describe()
        self._expected: dict[str, str] = {}

    def _describe(self) -> dict[str, str]:
        return {
            prefixed(group, name): value
            for group, learner in self._learners.items()
            for name, value in _facts(learner)
        }

    def _changes(self) -> dict[str, str]:
        now = self._describe()
        changed = {name: value for name, value in now.items() if self._as_built.get(name) != value}
        return changed | {name: "" for name in self._as_built if name not in now}

    def state_dict(self) -> dict[str, str]:
        return self._changes()

    def load_state_dict(self, state: Mapping[str, str]) -> None:
        self._expected = dict(state)

    def report(self) -> None:
        """Call this just before training goes on, when the user has had time to repeat edits."""
        if not self._expected:
            return
        now = self._describe()
        lost = [name for name, value in self._expected.items() if now.get(name, "") != value]
        self._expected = {}
        if lost:
            more = f" and {len(lost) - _MOST_NAMED} more" if len(lost) > _MOST_NAMED else ""
            notice(
                f"These were not restored, so the run may differ: {', '.join(lost[:_MOST_NAMED])}"
                f"{more}. Make changes inside build, and give parts a state_dict."
            )


def _facts(learner: Learner) -> Iterator[tuple[str, str]]:
    yield "epochs", repr(learner.epochs)
    yield "minibatch_size", repr(learner.minibatch_size)
    parts: dict[str, Any] = {f"stage {n}": stage for n, stage in learner.named_stages().items()}
    modules = list(learner.actor.modules())
    scheduled: _Scheduled = set()
    if (stepper := learner.stepper) is not None:
        scheduled = {(id(h.target), h.attribute) for h in schedule_hooks(stepper.hooks).values()}
        yield from _options(stepper, scheduled)
        parts |= {f"hook {name}": owner_of(hook) for name, hook in stepper.hooks.items()}
        parts |= {f"{n}.prepare": term.prepare for n, term in stepper.terms.items() if term.prepare}
        modules += [m for term in stepper.terms.values() for m in all_modules(term.loss)]
    for name, part in parts.items():
        yield name, "attached"
        yield from _attributes(name, part, scheduled)
    for number, module in enumerate(dict.fromkeys(modules)):
        yield from _attributes(f"{type(module).__name__} {number}", module, scheduled)


def _options(stepper: Stepper, scheduled: _Scheduled) -> Iterator[tuple[str, str]]:
    options: list[tuple[str, Any, str]] = [
        (name, stepper, name) for name in ("accumulate", "micro_batch_size", "max_grad_norm")
    ]
    for name, term in stepper.terms.items():
        options += [(f"{name}.weight", term, "weight"), (f"{name}.every", term, "every")]
        frozen = [path for path, p in term.loss.named_parameters() if not p.requires_grad]
        yield f"the frozen parameters of {name}", str(zlib.crc32(" ".join(frozen).encode()))
    for name, owner, attribute in options:
        if (id(owner), attribute) not in scheduled:
            yield name, repr(getattr(owner, attribute))
    for name, hook in schedule_hooks(stepper.hooks).items():
        yield f"the schedule of {name}", getattr(hook.schedule, "__name__", repr(hook.schedule))


def _attributes(name: str, part: Any, scheduled: _Scheduled) -> Iterator[tuple[str, str]]:
    """The data in a user's object or closure. Of a library's object, only its public numbers."""
    part = part.__self__ if ismethod(part) else part
    members = dict(getattr(part, "__dict__", {}))
    if closure := getattr(part, "__closure__", None):
        members = dict(zip(part.__code__.co_freevars, map(_content, closure), strict=True))
    elif isinstance(part, ScheduleHook) or (isinstance(part, nn.Module) and _is_a_library_s(part)):
        return
    elif _is_a_library_s(part):
        members = {k: v for k, v in members.items() if isinstance(v, int | float) and k[0] != "_"}
    for key, value in members.items():
        if key in _NOT_DATA or (id(part), key) in scheduled:
            continue
        found = checksum(value.last_epoch if isinstance(value, LRScheduler) else value)
        if found is not None:
            yield f"{name}.{key}", str(found)


def _is_a_library_s(part: Any) -> bool:
    return type(part).__module__.partition(".")[0] in _LIBRARIES


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has not been assigned yet.
        return None
