"""Reading metrics.jsonl in memory that does not grow with its length."""

import itertools
import json
import math
import mmap
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic_core import from_json  # Several times as fast as the standard library's.

NAME = "metrics.jsonl"

_TAIL_BYTES = 2**16
_BATCH_ROWS = 500

Row = dict[str, Any]


def _parsed(line: bytes) -> Row | None:
    """None for the part of a row that a kill or a power cut has left."""
    try:
        row = from_json(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) else None


def _lines(log: Path) -> Iterator[bytes]:
    if log.exists():
        with log.open("rb") as file:
            yield from file


def each_row(log: Path) -> Iterator[Row]:
    return filter(None, map(_parsed, _lines(log)))


def partial_rows(log: Path, endings: Sequence[str], always: str) -> Iterator[list[Row]]:
    """In batches, the rows that may have a key that ends so. Each has `always`."""
    markers = {json.dumps(re.split("[/,]", ending)[-1])[1:].encode() for ending in endings}
    lines = (line for line in _lines(log) if any(marker in line for marker in markers))
    rows = (row for row in map(_parsed, lines) if row and always in row)
    while batch := list(itertools.islice(rows, _BATCH_ROWS)):
        yield batch


def sampled_rows(log: Path, most: int, rare: str) -> list[Row]:
    """About `most` evenly spaced rows, and as many of those whose text contains `rare`."""
    marker, counts = rare.encode(), {True: 0, False: 0}
    for line in _lines(log):
        counts[marker in line] += 1
    strides = {kind: math.ceil(count / most) for kind, count in counts.items()}
    rows = []
    for line in _lines(log):
        kind = marker in line
        counts[kind] -= 1  # Counting down, so that the last row is taken.
        if counts[kind] % strides[kind] == 0:
            rows.append(_parsed(line))
    return [row for row in rows if row is not None]


def _rows_from_the_end(log: Path) -> Iterator[tuple[Row, int]]:
    """Each whole row, with the position at which its line ends."""
    if not log.exists() or log.stat().st_size == 0:
        return
    with log.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        end = len(text)
        while end > 0:
            start = text.rfind(b"\n", 0, end - 1) + 1
            if (row := _parsed(text[start:end])) is not None:
                yield row, end
            end = start


def last_row(log: Path) -> Row | None:
    return next((row for row, _ in _rows_from_the_end(log)), None)


def latest_values(log: Path) -> Row:
    """The last value of each key near the end of a log, which may be growing or being cut back."""
    if not log.is_file():
        return {}
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        rows = filter(None, map(_parsed, file.read().splitlines()))
    return {key: value for row in rows for key, value in row.items() if value is not None}


def cut_back(log: Path, iteration: int) -> None:
    """Drop whatever follows the row of `iteration`."""
    size = next((end for row, end in _rows_from_the_end(log) if row["iteration"] <= iteration), 0)
    with log.open("a+b") as file:
        file.truncate(size)
        file.seek(max(size - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            file.write(b"\n")
