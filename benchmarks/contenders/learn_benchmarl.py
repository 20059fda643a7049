"""learn_benchmarl.py WORKLOAD FRAMES LR SEED: writes metrics.jsonl here when the run is whole."""

import json
import sys
from pathlib import Path

from benchmarl_training import evaluate, train
from workloads import WORKLOADS

rows = []


def record(experiment, seconds: float) -> None:
    row = {"frames": experiment.total_frames, "agents/train/return": experiment.mean_return}
    if not experiment.on_policy and experiment.total_frames >= int(frames):
        row["agents/eval/return"] = evaluate(experiment)
    rows.append(row | {"seconds": seconds})


workload, frames, lr, seed = sys.argv[1:]
train(WORKLOADS[workload], int(frames), float(lr), int(seed), record)
Path("metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
