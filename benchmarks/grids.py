"""What a grid promises: python benchmarks/grids.py [kills] [parallel]

Both run the real command. `parallel` needs two cores that are otherwise idle.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from truestep.pipelines.runs.run_folder import RunFolder

TRUESTEP = Path(sys.executable).with_name("truestep")

TWELVE_RUNS = """
total_frames: 1200
frames_per_batch: 120
minibatch_size: 60
num_envs: 12
epochs: 2
max_episode_steps: 15
eval_every: 600
checkpoint_every: 240
grid:
  recipe: [mappo, ippo]
  env: [navigation, balance]
  seed: [0, 1, 2]
"""

FOUR_RUNS = """
recipe: mappo
total_frames: 90000
grid:
  seed: [0, 1, 2, 3]
"""


def start(folder: str, parallel: int) -> subprocess.Popen:
    """Returns once the first run begins."""
    command = [TRUESTEP, "grid", "grid.yaml", f"--run-dir={folder}", f"--parallel={parallel}"]
    grid = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)
    print(f"  {grid.stdout.readline().strip()}", flush=True)
    return grid


def finish(grid: subprocess.Popen) -> None:
    output = grid.communicate()[0]
    assert grid.returncode == 0, output


def metrics(folder: str) -> dict[Path, list[dict]]:
    runs = (record.parent for record in Path(folder).rglob("run.json"))
    return {
        run.relative_to(folder): [row | {"seconds": None} for row in RunFolder(run).rows()]
        for run in runs
    }


def kills() -> None:
    Path("grid.yaml").write_text(TWELVE_RUNS)
    whole = start("whole", 2)
    began = time.monotonic()
    finish(whole)
    seconds, moments = time.monotonic() - began, random.Random()
    # All its processes, as in a power cut, or the command alone, which its workers must follow.
    for kill in (os.killpg, os.kill, os.killpg):
        grid = start("killed", 2)
        time.sleep(moments.uniform(0, 0.3 * seconds))
        kill(grid.pid, signal.SIGKILL)
        assert grid.wait() == -signal.SIGKILL, "the grid ended before it was killed"
    finish(start("killed", 2))
    unbroken = metrics("whole")
    assert metrics("killed") == unbroken
    print(f"After 3 kills, all {len(unbroken)} runs have the metrics of the unbroken grid")


def parallel() -> None:
    Path("grid.yaml").write_text(FOUR_RUNS)
    seconds = {}
    for count in (1, 2):
        began = time.monotonic()
        finish(start(f"at-a-time-{count}", count))
        seconds[count] = time.monotonic() - began
    assert metrics("at-a-time-1") == metrics("at-a-time-2")
    print(
        f"With start-up, one at a time takes {seconds[1]:.1f} s and two take {seconds[2]:.1f} s: "
        f"{seconds[1] / seconds[2]:.2f} times as fast"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in sys.argv[1:] or ("kills", "parallel"):
            {"kills": kills, "parallel": parallel}[name]()
