"""Finding the settings that a user chose and that no part of the run has read."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_logger = logging.getLogger("truestep")

_reads: ContextVar[set[str] | None] = ContextVar("reads", default=None)


def note_read(name: str) -> None:
    reads = _reads.get()
    if reads is not None:
        reads.add(name)


def is_recording() -> bool:
    return _reads.get() is not None


@contextmanager
def recording_reads() -> Iterator[set[str]]:
    """Gives the names of the settings that are read inside the block. Outer blocks miss them."""
    reads: set[str] = set()
    token = _reads.set(reads)
    try:
        yield reads
    finally:
        _reads.reset(token)


def report_unread(
    config_class: type, names: set[str], user: str = "this run", advice: str = ""
) -> None:
    """Leaves out the user's own settings, which their code may read at any time."""
    ours = [base for base in config_class.__mro__ if base.__module__.startswith("truestep.")]
    unread = names & {name for base in ours for name in vars(base).get("__annotations__", ())}
    if unread and os.environ.get("RANK", "0") == "0":
        listed = " or ".join(sorted(unread))
        _logger.warning(f"No part of {user} uses {listed}, so setting it has no effect.{advice}")
