"""The observers that write into the run's folder: TensorBoard's events, and the curves."""

import math
import os
import time
from typing import Any

from truestep.pipelines.logging.observers import Observer, RunStatus
from truestep.pipelines.runs import metrics_log
from truestep.pipelines.runs.metrics_log import Row
from truestep.pipelines.runs.run_folder import RunFolder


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


_POINTS = 2000


class Curves(Observer):
    """Draws curves.png from the whole log, when the run ends."""

    def end(self, status: RunStatus) -> None:
        from truestep.pipelines.logging.plots import learning_curves  # Matplotlib is slow to load.

        rows = metrics_log.sampled_rows(status.run_dir / metrics_log.NAME, _POINTS, "eval/return")
        RunFolder(status.run_dir).write("curves.png", learning_curves(rows))
