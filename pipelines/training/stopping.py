"""Stopping on Ctrl-C or SIGTERM, with all ranks at the same iteration."""

import signal
import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

from torchrl.checkpoint import StopOnSignal

from truestep.components.errors import Interrupted
from truestep.components.notices import notice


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
