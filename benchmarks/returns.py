"""How well the recipes learn: python benchmarks/returns.py [EXPERIMENT ...]

Runs go to runs/returns/EXPERIMENT/seed-N and are resumed if they are there. Settings were tuned on
seeds from 100 up; the seeds here start at 0.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from truestep.components.tables import format_table
from truestep.pipelines import resume
from truestep.pipelines.experiments.reports.statistics import estimate
from truestep.pipelines.runs.run_folder import RunFolder
from truestep.recipes import ppo

from experiments import EXPERIMENTS, Experiment
from speed import HERE, PEERS, python_of

COLUMNS = [
    "experiment",
    "last return: mean [95%]",
    "by seed",
    "training: last tenth",
    "training: whole run",
    "first reached",
    "seconds",
]


def rows_of(folder: Path) -> list[dict]:
    file = folder / "metrics.jsonl"
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def scores(folder: Path, metric: str) -> dict[int, float]:
    found = {row["frames"]: row.get(metric) for row in rows_of(folder)}
    return {frames: score for frames, score in found.items() if score is not None}


def reached_at(experiment: Experiment, folder: Path) -> int | None:
    target = float("inf") if experiment.target is None else experiment.target
    found = scores(folder, experiment.metric)
    return next((frames for frames, score in found.items() if score >= target), None)


def is_done(experiment: Experiment, folder: Path) -> bool:
    reached = experiment.stop_at_target and reached_at(experiment, folder)
    if experiment.recipe in PEERS:
        return (folder / "metrics.jsonl").exists()
    begun = (folder / "config.yaml").exists()
    return bool(reached) or (begun and RunFolder(folder).status() == "finished")


def train(experiment: Experiment, seed: int, folder: Path) -> None:
    recipe = importlib.import_module(f"truestep.recipes.{experiment.recipe}")
    config = recipe.Config(**experiment.settings, seed=seed, run_dir=folder)
    with resume(folder) if (folder / "config.yaml").exists() else recipe.build(config) as pipeline:
        for row in pipeline:
            score = row.get(experiment.metric)
            if experiment.stop_at_target and score is not None and score >= experiment.target:
                break


def train_peer(experiment: Experiment, seed: int, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if experiment.recipe == "benchmarl":
        arguments = [*(experiment.settings[k] for k in ("workload", "total_frames", "lr")), seed]
    else:
        arguments = [json.dumps(ppo.Config(**experiment.settings, seed=seed).resolved().to_data())]
    script = HERE / "contenders" / f"learn_{experiment.recipe}.py"
    variables = os.environ | {"OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1"}
    command = [python_of(experiment.recipe), script, *map(str, arguments)]
    subprocess.run(command, cwd=folder, env=variables, check=True)


def with_interval(values: list[float]) -> str:
    return "{:.4g} [{:.4g}, {:.4g}]".format(*estimate(values, "mean"))


def summary(name: str, folders: list[Path]) -> list[str]:
    experiment = EXPERIMENTS[name]
    last = [list(scores(folder, experiment.metric).values())[-1] for folder in folders]
    in_training = experiment.metric.replace("eval/", "train/")
    curves = [list(scores(folder, in_training).values()) for folder in folders]
    reached = (reached_at(experiment, folder) for folder in folders)
    at = " ".join("-" if frames is None else f"{frames / 1000:.0f}k" for frames in reached)
    return [
        name,
        with_interval(last),
        " ".join(f"{score:.4g}" for score in last),
        with_interval([statistics.mean(curve[-len(curve) // 10 :]) for curve in curves]),
        with_interval([statistics.mean(curve) for curve in curves]),
        "-" if experiment.target is None else f"{experiment.target:g} at {at}",
        f"{statistics.median(rows_of(folder)[-1]['seconds'] for folder in folders):.0f}",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(EXPERIMENTS), help=", ".join(EXPERIMENTS))
    parser.add_argument("--out", type=Path, default=Path("runs/returns"))
    parser.add_argument("--as-rank", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    table = [COLUMNS]
    for name in options.names:
        experiment = EXPERIMENTS[name]
        folders = [options.out / name / f"seed-{seed}" for seed in range(experiment.seeds)]
        if options.as_rank is not None:
            train(experiment, options.as_rank, folders[options.as_rank])
            sys.exit()
        for seed, folder in enumerate(folders):
            if is_done(experiment, folder):
                continue
            if experiment.ranks > 1:
                torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={experiment.ranks}"]
                script = [__file__, name, f"--out={options.out}", f"--as-rank={seed}"]
                subprocess.run([sys.executable, *torchrun, *script], check=True)
            elif experiment.recipe in PEERS:
                train_peer(experiment, seed, folder)
            else:
                train(experiment, seed, folder)
        table.append(summary(name, folders))
    print(format_table(table))
