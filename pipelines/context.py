"""Why a recipe's parts are being made, where that is not to train a new run."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

resuming = ContextVar("resuming", default=False)
"""A saved run is rebuilt. It needs nothing from its `init_from`, and is not refused afterwards."""

playing = ContextVar("playing", default=False)
"""A saved run is rebuilt only to be played, and needs no buffer, loggers or other ranks."""

evaluating = ContextVar("evaluating", default=False)
"""A source makes environments for evaluation."""

assigned_gpu: ContextVar[int | None] = ContextVar("assigned_gpu", default=None)
"""The GPU that a grid has given this run, for a `device` that names none."""


@contextmanager
def setting(variable: ContextVar[Any], value: Any = True) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
