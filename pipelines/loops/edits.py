"""Noticing what a resume has not brought back, because no `state_dict` holds it.

A run may be changed after `build`, and a user's part may keep a counter in a plain attribute. A
checkpoint lists all that differs from the freshly built run, to compare the resumed run with it.
"""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from truestep.components.notices import notice
from truestep.components.optim.hook_state import owner_of, schedule_hooks
from truestep.components.optim.stepper import Stepper
from truestep.components.optim.term import all_modules
from truestep.pipelines.groups import prefixed
from truestep.pipelines.learner import Learner

_LIBRARIES = ("truestep", "torch", "torchrl", "tensordict", "builtins", "functools")
_MOST_NAMED = 8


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
    if (stepper := learner.stepper) is not None:
        yield from _options(stepper)
        parts |= {f"hook {name}": owner_of(hook) for name, hook in stepper.hooks.items()}
        parts |= {f"{n}.prepare": term.prepare for n, term in stepper.terms.items() if term.prepare}
        modules += [m for term in stepper.terms.values() for m in all_modules(term.loss)]
    for name, part in parts.items():
        yield name, "attached"
        yield from _attributes(name, part)
    for number, module in enumerate(dict.fromkeys(modules)):
        yield from _attributes(f"{type(module).__name__} {number}", module)


def _options(stepper: Stepper) -> Iterator[tuple[str, str]]:
    scheduled = {(id(h.target), h.attribute) for h in schedule_hooks(stepper.hooks).values()}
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


def _attributes(name: str, part: Any) -> Iterator[tuple[str, str]]:
    """The numbers, arrays and generators in a user's object, or in a function's closure."""
    if closure := getattr(part, "__closure__", None):
        members = dict(zip(part.__code__.co_freevars, map(_content, closure), strict=True))
        for key, value in list(members.items()):
            if isinstance(value, LRScheduler):
                members[key] = value.last_epoch
    elif type(part).__module__.partition(".")[0] in _LIBRARIES:
        return
    else:
        members = getattr(part, "__dict__", {})
    for key, value in members.items():
        if isinstance(value, Tensor):
            value = value.detach().cpu().double().numpy() if not value.requires_grad else None
        if isinstance(value, np.random.Generator):
            yield f"{name}.{key}", str(value.bit_generator.state)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            yield f"{name}.{key}", str(zlib.crc32(value.tobytes()))
        elif isinstance(value, int | float | np.number):
            yield f"{name}.{key}", repr(value)


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has not been assigned yet.
        return None
