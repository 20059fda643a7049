"""What `truestep compare` costs, and whether rliable agrees: python benchmarks/comparing.py

The second needs a Python that has rliable, which pins old libraries:

    python -m venv benchmarks/.peers/rliable
    benchmarks/.peers/rliable/bin/pip install rliable 'arch<8' 'pandas<3'
"""

import argparse
import itertools
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from truestep.pipelines.experiments.reports.compare import compare_runs
from truestep.pipelines.runs.origin import Origin
from truestep.pipelines.runs.run_folder import RunFolder
from truestep.recipes.catalog import settings_of

HERE = Path(__file__).resolve().parent
TASKS = ("balance", "navigation", "sampling", "transport", "wheel")
METHODS = list(itertools.product(("mappo", "ippo"), (3e-4, 3e-3)))
# With these, a row is as long as one of mappo's.
OTHER_KEYS = [f"agents/ppo/metric_{index}" for index in range(17)]


def write_runs(folder: str, tasks: int, seeds: int, rows: int) -> None:
    generator = np.random.default_rng(0)
    others = json.dumps({key: generator.normal() for key in OTHER_KEYS})[1:]
    for method, env, seed in itertools.product(range(len(METHODS)), TASKS[:tasks], range(seeds)):
        recipe, lr = METHODS[method]
        config = settings_of(recipe)(env=env, lr=lr, seed=seed, total_frames=6000 * rows)
        level = generator.normal(5 + method / 2, 1.5)
        returns = level * np.linspace(0, 1, rows) + generator.normal(0, 0.3, rows)
        with closing(RunFolder(f"{folder}/{method}/{env}/{seed}")) as run:
            run.claim()
            run.begin(Origin(recipe), config.resolved().to_data(), 0, 0)
            with (run.path / "metrics.jsonl").open("w") as log:
                for index, value in enumerate(returns.tolist(), 1):
                    row = {"iteration": index, "frames": 6000 * index, "episodes": 60 * index}
                    row |= {"updates": index, "seconds": index / 3, "agents/train/return": value}
                    log.write(f"{json.dumps(row)[:-1]}, {others}\n")
            run.set_status("finished")


def cost() -> None:
    write_runs("long", tasks=5, seeds=5, rows=10_000)
    command = [Path(sys.executable).with_name("truestep"), "compare", "long"]
    began = time.monotonic()
    subprocess.run([*command, "--plot=a.pdf", "--table=a.tex"], check=True, capture_output=True)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"100 runs of 10,000 rows: {time.monotonic() - began:.1f} s, with "
        f"{used.ru_utime + used.ru_stime:.1f} s over all cores, and "
        f"{used.ru_maxrss / 1024:.0f} MiB in the largest process"
    )


def agreement(python: Path) -> None:
    for tasks, seeds in ((3, 3), (5, 10)):
        write_runs(f"short-{seeds}", tasks, seeds, rows=10)
        found = compare_runs(f"short-{seeds}")
        scores = [np.stack(list(own.values()), 1).tolist() for own in found.normalized.values()]
        thresholds = found.profiles[found.methods[0]].x.tolist()
        ours = {
            "interquartile means": list(found.iqm.values()),
            "profiles": np.concatenate([np.stack(p[1:], 1) for p in found.profiles.values()]),
            "probabilities": [found.improvement[p] for p in itertools.pairwise(found.methods)],
        }
        answer = subprocess.run(
            [python, HERE / "contenders" / "ask_rliable.py"],
            input=json.dumps([scores, thresholds]),
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        )
        first, second = json.loads(answer.stdout)
        print(f"{tasks} tasks and {seeds} seeds:")
        for name, values in ours.items():
            apart = np.abs(np.subtract(values, first[name]))
            noise = np.abs(np.subtract(second[name], first[name]))
            print(
                f"  {name}: estimates differ by at most {apart[:, 0].max():.1e}. The intervals' "
                f"ends differ by {apart[:, 1:].mean():.4f} on average, and rliable's from its own "
                f"with another seed by {noise[:, 1:].mean():.4f}"
            )
            assert apart[:, 0].max() < 1e-9


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["cost", "agreement"])
    parser.add_argument("--python", type=Path, default=HERE / ".peers/rliable/bin/python")
    options = parser.parse_args()
    python = options.python.absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        if "cost" in options.parts:
            cost()
        if "agreement" in options.parts:
            agreement(python)
