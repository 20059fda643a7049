"""Sending a run's settings, rows and curves to Weights & Biases or MLflow.

Each service reads its own environment variables for where to log, and under which project.
"""

import importlib.util
import json
import math
import os
import re
import time
from pathlib import Path
from typing import Any

from truestep.components.errors import missing_extra
from truestep.pipelines.logging.observers import Observer, RunStatus
from truestep.pipelines.runs.run_folder import LOGGED_RUNS, Row, RunFolder
from truestep.pipelines.training.run import Run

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
    """Logs to MLflow, through its client: TorchRL's logger cannot go on in an earlier run."""

    def __init__(self) -> None:
        self._id: str | None = None
        self._waiting: list[Any] = []
        self._last_upload, self._outcome = -math.inf, "FAILED"

    def begin(self, status: RunStatus) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = MlflowClient()
        self._id = _logged_runs(status.run_dir).get("mlflow")
        if self._id is None:
            logged = self._client.create_run(self._experiment(), run_name=_name_of(status))
            self._id = logged.info.run_id
            _remember(status.run_dir, "mlflow", logged.info.run_id)
            settings = [Param(k, str(v)) for k, v in status.config.to_data().items()]
            self._client.log_batch(self._id, params=settings)
        self._client.update_run(self._id, "RUNNING")
        # MLflow's parameters cannot change, so what a resume changes shows only here.
        self._client.log_artifact(self._id, str(status.run_dir / "config.yaml"))

    def _experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        found = self._client.get_experiment_by_name(name)
        return str(self._client.create_experiment(name) if found is None else found.experiment_id)

    def observe(self, row: Row) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        for key, value in _numbers_in(row).items():
            allowed_key = re.sub(r"[^\w./ -]", "_", key)
            self._waiting.append(Metric(allowed_key, float(value), now, row["frames"]))
        if time.monotonic() - self._last_upload > _SECONDS_BETWEEN_UPLOADS:
            self._upload()

    def _upload(self) -> None:
        metrics, self._waiting = self._waiting, []
        self._client.log_batch(self._id, metrics=metrics)
        self._last_upload = time.monotonic()

    def end(self, status: RunStatus) -> None:
        self._outcome = "FINISHED" if status.finished else "KILLED"
        if (curves := status.run_dir / "curves.png").exists():
            self._client.log_artifact(self._id, str(curves))

    def close(self) -> None:
        if self._id is not None:
            self._upload()
            self._client.set_terminated(self._id, self._outcome)


_OBSERVERS: dict[str, type[Observer]] = {"wandb": WandbObserver, "mlflow": MlflowObserver}


def make_loggers(run: Run) -> list[Observer]:
    """An observer for each name in the setting `loggers`. None has connected yet."""
    names = () if Run.playing.get() else dict.fromkeys(run.config.loggers)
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
