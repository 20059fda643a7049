"""TensorBoard events, one record for each row of metrics."""

import math
import os
import time
from typing import Any

from truestep.pipelines.logging.observers import Observer, RunStatus
from truestep.pipelines.runs.run_folder import Row


class TensorBoardEvents(Observer):
    """Written without the thread of `SummaryWriter`, which costs more than a small iteration."""

    def begin(self, status: RunStatus) -> None:
        self._path = status.run_dir / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._header: list[dict[str, Any]] = [
            {"file_version": "brain.Event:2"},
            # TensorBoard drops what earlier files hold from this step on.
            {"step": status.progress.frames + 1, "session_log": {"status": "START"}},
        ]

    def observe(self, row: Row) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        values = [
            {"tag": key, "simple_value": value}
            for key, value in row.items()
            if value is not None and math.isfinite(value)
        ]
        events = [*self._header, {"step": row["frames"], "summary": {"value": values}}]
        self._header = []
        with self._path.open("ab") as file:
            for fields in events:
                RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
