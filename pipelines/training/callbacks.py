"""Users' functions that see each row of metrics before it is logged."""

from collections.abc import Callable

from truestep.components.errors import SetupError
from truestep.components.optim.ranks import Ranks
from truestep.pipelines.logging.observers import Progress
from truestep.pipelines.runs.run_folder import Row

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
