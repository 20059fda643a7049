"""learn_benchmarl.py NAME FRAMES LR SEED: writes metrics.jsonl here when the run is whole.

NAME is a workload, or an untuned scenario, for which LR is None.
"""

import json
import sys
from pathlib import Path

from benchmarl_training import evaluate, train, train_by_default
from workloads import UNTUNED, WORKLOADS

rows = []


def record(experiment, seconds: float) -> None:
    row = {"frames": experiment.total_frames, "agents/train/return": experiment.mean_return}
    if (name in UNTUNED or not experiment.on_policy) and experiment.total_frames >= int(frames):
        row["agents/eval/return"] = evaluate(experiment)
    rows.append(row | {"seconds": seconds})


name, frames, lr, seed = sys.argv[1:]
if name in UNTUNED:
    train_by_default(name, UNTUNED[name], int(frames), int(seed), record)
else:
    train(WORKLOADS[name], int(frames), float(lr), int(seed), record)
Path("metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
