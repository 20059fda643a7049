"""Telling whether some data has changed, without keeping a copy. This module imports no torch."""

import zlib
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from truestep.components.state.packing import generator_state
from truestep.components.state.walk import Kind, kind_of

_LEVELS = 5
_MOST_MEMBERS = 1000


def checksum(value: Any, levels: int = _LEVELS) -> int | None:
    """Of numbers, text, arrays, generators and containers of them. None for anything else.

    Of a very large or very deep container, only the length counts.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, int | float | str | bytes | None):
        return zlib.crc32(repr(value).encode(errors="replace"))
    kind = kind_of(value)
    if kind is Kind.GENERATOR:
        return checksum(generator_state(value))
    if kind is Kind.ARRAY:
        if not isinstance(value, np.ndarray):
            value = value.detach().cpu().to_dense().double().numpy()
        return zlib.crc32(value.tobytes())
    if not isinstance(value, Mapping | list | tuple | set | frozenset | deque):
        return None
    if levels == 0 or len(value) > _MOST_MEMBERS:
        return len(value)
    members = value.items() if isinstance(value, Mapping) else value
    sums = [checksum(member, levels - 1) or 0 for member in members]
    is_ordered = isinstance(value, list | tuple | deque)
    return zlib.crc32(repr(sums if is_ordered else sorted(sums)).encode())
