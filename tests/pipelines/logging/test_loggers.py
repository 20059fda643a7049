"""W&B offline and MLflow on local files, each in a process that can reach only loopback."""

import json
import sys
from pathlib import Path

import pytest

from helpers import read_rows, run_process

pytestmark = pytest.mark.slow

OFFLINE = [
    *("WANDB_MODE=offline", "WANDB_ERROR_REPORTING=false", "WANDB_SILENT=true"),
    *("MLFLOW_DISABLE_TELEMETRY=true", "DO_NOT_TRACK=true"),
]
TRAIN_AND_RESUME = """
import json, os
from helpers import start
from truestep.pipelines import resume

os.environ["MLFLOW_TRACKING_URI"] = "sqlite:///mlflow.db"
start(loggers=["wandb", "mlflow"], label="my run", total_frames=128, lr=0.125).run()
resume("run", total_frames=256).run()

from mlflow import MlflowClient

client = MlflowClient()
(logged,) = client.search_runs([client.get_experiment_by_name("truestep").experiment_id])
found = {
    "run": [logged.info.run_name, logged.info.status, logged.data.params["lr"]],
    "loss": [(m.step, m.value) for m in client.get_metric_history(logged.info.run_id, "loss")],
    "files": sorted(file.path for file in client.list_artifacts(logged.info.run_id)),
}
json.dump(found, open("mlflow.json", "w"))

os.environ["MLFLOW_TRACKING_URI"] = "nowhere://broken"
start("despite", loggers=["mlflow"], total_frames=128).run()
"""


def test_a_resumed_run_goes_on_in_the_same_logged_run(loopback_only):
    result = run_process(*loopback_only, "env", *OFFLINE, sys.executable, "-c", TRAIN_AND_RESUME)
    assert result.returncode == 0, result.stderr
    rows, mlflow = read_rows("run"), json.loads(Path("mlflow.json").read_text())
    assert mlflow["run"] == ["my run", "FINISHED", "0.125"]
    assert mlflow["loss"] == [[row["frames"], row["loss"]] for row in rows]
    assert mlflow["files"] == ["config.yaml", "curves.png"]

    logs = sorted(Path("run/wandb").glob("offline-run-*/run-*.wandb"))
    assert len(logs) == 2
    assert logs[0].name == logs[1].name
    for log, own in zip(logs, (rows[:2], rows[2:]), strict=True):
        for text in ("my run", "frames_per_batch", *(f"{row['loss']:.12f}"[:8] for row in own)):
            assert text.encode() in log.read_bytes()
        assert list(log.parent.glob("files/media/images/curves*.png"))

    assert result.stderr.count("MLflow raised") == 1
    assert "MLflow lacks the last rows" in result.stderr
    assert len(read_rows("despite")) == 2


OUTAGE_AND_COPY = """
import json, os, shutil
from helpers import start
from truestep.pipelines import resume
from truestep.pipelines.logging import loggers

os.environ["MLFLOW_TRACKING_URI"] = "sqlite:///mlflow.db"
from mlflow import MlflowClient

loggers._SECONDS_BETWEEN_UPLOADS = 0
log_batch = MlflowClient.log_batch
pipeline = start(loggers=["mlflow"], total_frames=256)
pipeline.add_callback(lambda row: row.update({"hits//shots": 0.5}))
for row in pipeline:
    MlflowClient.log_batch = None if row["iteration"] == 1 else log_batch
shutil.copytree("run", "copy")
resume("copy", total_frames=320).run()

client = MlflowClient()
runs = client.search_runs([client.get_experiment_by_name("truestep").experiment_id])
found = {
    run.info.run_name: [
        sorted(metric.step for metric in client.get_metric_history(run.info.run_id, key))
        for key in ("loss", "hits/_/shots")
    ]
    for run in runs
}
json.dump(found, open("mlflow.json", "w"))
"""


def test_no_row_is_lost_while_mlflow_is_away_and_a_copy_logs_apart(loopback_only):
    result = run_process(*loopback_only, "env", *OFFLINE, sys.executable, "-c", OUTAGE_AND_COPY)
    assert result.returncode == 0, result.stderr
    assert "Rows will wait" in result.stderr
    frames = [64, 128, 192, 256]
    logged = json.loads(Path("mlflow.json").read_text())
    assert logged == {"run": [frames, frames], "copy": [[*frames, 320], frames]}
