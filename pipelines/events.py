"""TensorBoard events, one record for each row of metrics."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class EventFile:
    """Written without the thread of `SummaryWriter`, which costs more than a small iteration.

    Args:
        first_step: TensorBoard drops what earlier files hold from this step on.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._header: list[dict[str, Any]] = [
            {"file_version": "brain.Event:2"},
            {"step": first_step, "session_log": {"status": "START"}},
        ]

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        values = [{"tag": key, "simple_value": value} for key, value in scalars.items()]
        events, self._header = [*self._header, {"step": step, "summary": {"value": values}}], []
        with self._path.open("ab") as file:
            for fields in events:
                RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
