"""Sending a run's settings, rows and curves to Weights & Biases or MLflow.

Each service reads its own environment variables for where to log, and under which project.
"""

import importlib.util
import itertools
import json
import logging
import math
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from truestep.components.errors import missing_extra
from truestep.pipelines.context import playing
from truestep.pipelines.logging.observers import Observer, RunStatus
from truestep.pipelines.runs.metrics_log import Row
from truestep.pipelines.runs.run_folder import LOGGED_RUNS, RunFolder
from truestep.pipelines.runs.wording import shortest
from truestep.pipelines.settings.base import RunSettings

_logger = logging.getLogger("truestep")

_PROJECT = "truestep"
_SECONDS_BETWEEN_UPLOADS = 5


class WandbObserver(Observer):
    """Logs to Weights & Biases, through TorchRL's logger."""

    def __init__(self) -> None:
        self._logged: Any = None
        self._has_ended = False

    def begin(self, status: RunStatus) -> None:
        from torchrl.record.loggers import WandbLogger

        logger = WandbLogger(
            _name_of(status),
            save_dir=status.run_dir,
            id=_logged_runs(status.run_dir).get("wandb"),
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            log_env_packages=False,
            reinit="create_new",  # The program may have a run of its own open.
        )
        self._logged = logger.experiment
        _remember(status.run_dir, "wandb", self._logged.id)
        self._logged.config.update(status.config.to_data(), allow_val_change=True)
        # W&B's own step cannot go back, which the frames do when a run is resumed.
        self._logged.define_metric("*", step_metric="frames")

    def observe(self, row: Row) -> None:
        self._logged.log(_numbers_in(row))

    def end(self, status: RunStatus) -> None:
        import wandb

        self._has_ended = True
        if (curves := status.run_dir / "curves.png").exists():
            self._logged.log({"curves": wandb.Image(str(curves))})

    def close(self) -> None:
        if self._logged is not None:
            self._logged.finish(exit_code=0 if self._has_ended else 1)


class MlflowObserver(Observer):
    """Logs to MLflow, through its client: TorchRL's logger cannot resume an earlier run.

    It sends the run's own log from the last row that MLflow has taken. So rows are only late if the
    server is away, and those that are left when the run ends go with the next `resume`.
    """

    def __init__(self) -> None:
        self._client: Any = None
        self._waiting: list[Row] = []
        self._next_try, self._outcome, self._is_away = -math.inf, "FAILED", False

    def begin(self, status: RunStatus) -> None:
        self._status = status
        self._id = _logged_runs(status.run_dir).get("mlflow")
        sent = _logged_runs(status.run_dir).get("mlflow rows", status.progress.iterations)
        first = 0 if self._id is None else int(sent)
        self._waiting = list(itertools.islice(RunFolder(status.run_dir).each_row(), first, None))
        self._try(self._upload)

    def _connect(self) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        client, status = MlflowClient(), self._status
        if self._id is None:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
            found = client.get_experiment_by_name(name)
            experiment = client.create_experiment(name) if found is None else found.experiment_id
            self._id = client.create_run(experiment, run_name=_name_of(status)).info.run_id
            _remember(status.run_dir, "mlflow", self._id)
            _remember(status.run_dir, "mlflow rows", "0")
        if not client.get_run(self._id).data.params:
            settings = [Param(k, str(v)) for k, v in status.config.to_data().items()]
            client.log_batch(self._id, params=settings)
        client.update_run(self._id, "RUNNING")
        # MLflow's parameters cannot change, so what a resume changes shows only here.
        client.log_artifact(self._id, str(status.run_dir / "config.yaml"))
        self._client = client

    def observe(self, row: Row) -> None:
        self._waiting.append(row)
        if time.monotonic() >= self._next_try:
            self._try(self._upload)

    def _upload(self) -> None:
        from mlflow.entities import Metric

        if self._client is None:
            self._connect()
        if self._waiting:
            now = int(time.time() * 1000)
            metrics = [
                Metric(_mlflow_key(key), float(value), now, row["frames"])
                for row in self._waiting
                for key, value in _numbers_in(row).items()
            ]
            self._client.log_batch(self._id, metrics=metrics)
            _remember(self._status.run_dir, "mlflow rows", str(self._waiting[-1]["iteration"]))
            self._waiting = []

    def _try(self, action: Callable[[], None]) -> bool:
        began = time.monotonic()
        try:
            action()
        except Exception as error:  # Each of MLflow's stores has errors of its own.
            if not self._is_away:
                _logger.warning(f"MLflow raised {type(error).__name__}: {error}. Rows will wait.")
            self._is_away = True
        else:
            self._is_away = False
        # A server that is slow to refuse must not take most of the run's time.
        now = time.monotonic()
        self._next_try = now + max(_SECONDS_BETWEEN_UPLOADS, 10 * (now - began) * self._is_away)
        return not self._is_away

    def end(self, status: RunStatus) -> None:
        self._outcome = "FINISHED" if status.finished else "KILLED"

    def close(self) -> None:
        if not (self._try(self._finish) or self._try(self._finish)):
            folder = shortest(self._status.run_dir, quoted=True)
            _logger.warning(f"MLflow lacks the last rows. `truestep resume {folder}` sends them.")

    def _finish(self) -> None:
        self._upload()
        if (curves := self._status.run_dir / "curves.png").exists():
            self._client.log_artifact(self._id, str(curves))
        self._client.set_terminated(self._id, self._outcome)


def _mlflow_key(key: str) -> str:
    """MLflow takes a key for a path, and refuses one that is not in its shortest form."""
    parts = re.sub(r"[^\w./ -]", "_", key).split("/")
    return "/".join(re.sub(r"^\.+", "_", part) or "_" for part in parts)[:250]


_OBSERVERS: dict[str, type[Observer]] = {"wandb": WandbObserver, "mlflow": MlflowObserver}


def make_loggers(config: RunSettings) -> list[Observer]:
    """An observer for each name in the setting `loggers`. None has connected yet."""
    names = () if playing.get() else dict.fromkeys(config.loggers)
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise missing_extra(f"the logger {name}", name)
    return [_OBSERVERS[name]() for name in names]


def _name_of(status: RunStatus) -> str:
    return status.config.label or status.run_dir.name


def _numbers_in(row: Row) -> Row:
    return {key: value for key, value in row.items() if value is not None and math.isfinite(value)}


def _logged_runs(run_dir: Path) -> dict[str, str]:
    """The run's id at each service that it has been logged to."""
    file = run_dir / LOGGED_RUNS
    return json.loads(file.read_text("utf-8")) if file.exists() else {}


def _remember(run_dir: Path, service: str, run_id: str) -> None:
    ids = _logged_runs(run_dir) | {service: run_id}
    RunFolder(run_dir).write(LOGGED_RUNS, json.dumps(ids).encode())
