"""Kill runs at random moments and compare them with an unbroken one: python benchmarks/kills.py

Each run checkpoints at every iteration, so that many kills land inside a write.
"""

import logging
import os
import random
import signal
import tempfile
import time
import traceback
from pathlib import Path

import torch

from truestep.pipelines import resume
from truestep.pipelines.runs.checkpoints import find_checkpoint
from truestep.pipelines.runs.run_folder import RunFolder
from truestep.recipes import ppo_inverse_dynamics as recipe

KILLS = 50
SETTINGS = {
    "total_frames": 6400,
    "frames_per_batch": 64,
    "epochs": 1,
    "checkpoint_every": 1,
    "eval_episodes": 0,
}


def train(folder: Path) -> None:
    begun = (folder / "config.yaml").exists()
    list(resume(folder) if begun else recipe.build(recipe.Config(**SETTINGS, run_dir=folder)))


def outcome(folder: Path) -> tuple[list, list]:
    rows = [row | {"seconds": None} for row in RunFolder(folder).rows()]
    return rows, [
        value.tolist() for value in find_checkpoint(folder)["learners"][""]["actor"].values()
    ]


def killed(folder: Path, delay: float) -> bool:
    """Train in a child, forked so that it need not import torch, and kill it if it is not done."""
    child = os.fork()
    if child == 0:
        try:
            train(folder)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    time.sleep(delay)
    os.kill(child, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL), "a run could not be resumed"
    return code != 0


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger("truestep").setLevel(logging.ERROR)
    moments, kills, in_writes, runs = random.Random(0), 0, 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        train(Path(scratch, "whole"))
        while kills < KILLS:
            runs += 1
            folder = Path(scratch, str(runs))
            for _ in range(10):
                kills += killed(folder, moments.uniform(0, 0.7))
                in_writes += any(folder.rglob("*.partial"))
            train(folder)
            assert outcome(folder) == outcome(Path(scratch, "whole")), f"run {runs} differs"
    print(f"{kills} kills, {in_writes} inside a write: all {runs} runs equal the unbroken one")
