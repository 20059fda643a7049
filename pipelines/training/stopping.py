"""What may end a run early, on all ranks at once: users' callbacks, Ctrl-C and SIGTERM."""

import signal
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext

from torchrl.checkpoint import StopOnSignal

from truestep.components.errors import Interrupted, SetupError
from truestep.components.notices import notice
from truestep.components.ranks import Ranks
from truestep.pipelines.logging.observers import Progress
from truestep.pipelines.runs.metrics_log import Row

Callback = Callable[[Row], object]

# Resuming finds its place in the log by these.
_COUNTERS = ("iteration", "frames", "episodes", "updates", "seconds")


class Callbacks:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._callbacks = ranks, list[Callback]()

    def add(self, callback: Callback) -> None:
        if not callable(callback):
            raise SetupError(f"a callback must be a function of the row, but got {callback!r}")
        self._callbacks.append(callback)

    def call(self, row: Row, progress: Progress) -> None:
        """Show each the row. The run ends on every rank if a callback on any rank asks for it."""
        answers = [_call_back(callback, row) for callback in self._callbacks]
        progress.ended_early |= any(answers)
        if self._ranks.size > 1:  # Some ranks may have no callbacks.
            progress.ended_early = any(self._ranks.gather(progress.ended_early))


def _call_back(callback: Callback, row: Row) -> bool:
    """Add the callback's numbers to `row`, and say whether it asks to finish."""
    name = getattr(callback, "__name__", type(callback).__name__)
    edited = dict(row)
    answer = callback(edited)
    if isinstance(answer, dict):
        raise SetupError(
            f"the callback {name} returned a dict, which would count as true and finish the run. "
            "To log numbers, add them to the row that it is given."
        )
    changes = {key: value for key, value in edited.items() if row.get(key, ...) is not value}
    for key, value in changes.items():
        if key in _COUNTERS or not isinstance(key, str):
            raise SetupError(f"the callback {name} cannot set the entry {key!r} of the row")
        try:
            row[key] = None if value is None else float(value)
        except (TypeError, ValueError, RuntimeError):
            raise SetupError(
                f"the callback {name} set {key!r} to {value!r:.60}, but only numbers are logged"
            ) from None
    return bool(answer)


class Stopping:
    """
    Attributes:
        agreed: The signal on which all ranks stop, once they have told each other.
    """

    def __init__(self) -> None:
        self._handler = StopOnSignal(on_request=_acknowledge)
        self.agreed: str | None = None

    def listening(self) -> AbstractContextManager[object]:
        """Only the main thread can handle signals."""
        is_main = threading.current_thread() is threading.main_thread()
        return self._handler if is_main else nullcontext()

    @property
    def received(self) -> str | None:
        """The signal that this rank has got."""
        name: str | None = self._handler.signal_name
        return name

    def agree(self, received: Iterable[str | None]) -> None:
        """Take the signals that all ranks have received."""
        self.agreed = next(filter(None, received), None)

    def raise_if_stopped(self) -> None:
        if self.agreed is not None:
            raise Interrupted(signal.Signals[self.agreed])


def _acknowledge(name: str) -> None:
    notice(f"\n{name}: saving after this iteration. Send it again to stop at once.")
