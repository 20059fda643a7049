"""How well the recipes learn: python benchmarks/returns.py [EXPERIMENT ...]

Runs go to runs/returns/EXPERIMENT/seed-N and are resumed if they are there. Settings were tuned on
seeds from 100 up; the seeds here start at 0.
"""

import argparse
import importlib
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from truestep.components.tables import format_table
from truestep.pipelines.run_folder import RunFolder


@dataclass
class Experiment:
    recipe: str
    settings: dict
    seeds: int = 3
    target: float | None = None
    stop_at_target: bool = False
    metric: str = "eval/return"
    ranks: int = field(default=1, kw_only=True)


# The settings of TorchRL's multi-agent PPO tutorial.
TUTORIAL = {
    "env": "navigation",
    "env_kwargs": {"n_agents": 3, "shared_rew": True},
    "total_frames": 60_000,
    "num_envs": 60,
    "max_episode_steps": 100,
    "frames_per_batch": 6000,
    "epochs": 30,
    "minibatch_size": 400,
    "lr": 3e-4,
    "gamma": 0.99,
    "gae_lambda": 0.9,
    "entropy_coeff": 1e-4,
    "max_grad_norm": 1.0,
    "hidden_sizes": (256, 256),
    "eval_episodes": 0,
}
PENDULUM, TRAINING = {"env": "Pendulum-v1"}, "agents/train/return"
EXPERIMENTS = {
    **{f"{r}-cartpole": Experiment(r, {}, 5, 475) for r in ("ppo", "ppo_inverse_dynamics")},
    **{f"{r}-pendulum": Experiment(r, PENDULUM, 5, -250) for r in ("ppo", "ppo_inverse_dynamics")},
    "ppo-taxi": Experiment("ppo", {"env": "Taxi-v4", "eval_episodes": 50}, 3, 5),
    "a2c-cartpole": Experiment("a2c", {}, 5, 475, True),
    **{f"{r}-pendulum": Experiment(r, PENDULUM, 3, -200, True) for r in ("sac", "td3", "ddpg")},
    "sac-pendulum-16-envs": Experiment("sac", PENDULUM | {"num_envs": 16}, 3, -200, True),
    "sac-pendulum-2-ranks": Experiment("sac", PENDULUM, 3, -200, True, ranks=2),
    "mappo-navigation": Experiment("mappo", TUTORIAL, 3, 2.6, metric=TRAINING),
    **{
        f"{recipe}-{env}": Experiment(recipe, {"env": env, "eval_episodes": 0}, metric=TRAINING)
        for env in ("balance", "simple_spread")
        for recipe in ("mappo", "ippo")
    },
}


def scores(experiment: Experiment, folder: Path) -> list[tuple[int, float]]:
    rows = RunFolder(folder).rows()
    return [
        (row["frames"], row[experiment.metric])
        for row in rows
        if row.get(experiment.metric) is not None
    ]


def reached_at(experiment: Experiment, folder: Path) -> int | None:
    target = float("inf") if experiment.target is None else experiment.target
    return next((frames for frames, score in scores(experiment, folder) if score >= target), None)


def is_done(experiment: Experiment, folder: Path) -> bool:
    reached = experiment.stop_at_target and reached_at(experiment, folder)
    return bool(reached) or (folder / "curves.png").exists()


def train(experiment: Experiment, seed: int, folder: Path) -> None:
    from truestep.pipelines import resume

    recipe = importlib.import_module(f"truestep.recipes.{experiment.recipe}")
    config = recipe.Config(**experiment.settings, seed=seed, run_dir=folder)
    with resume(folder) if (folder / "config.yaml").exists() else recipe.build(config) as pipeline:
        for row in pipeline:
            score = row.get(experiment.metric)
            if experiment.stop_at_target and score is not None and score >= experiment.target:
                break


def summary(name: str, folders: list[Path]) -> list[str]:
    experiment = EXPERIMENTS[name]
    first, last = ([scores(experiment, folder)[end][1] for folder in folders] for end in (0, -1))
    reached = (reached_at(experiment, folder) for folder in folders)
    return [
        name,
        f"{statistics.median(first):.4g}",
        f"{statistics.median(last):.4g}",
        " ".join(f"{score:.4g}" for score in last),
        "-" if experiment.target is None else f"{experiment.target:g}",
        " ".join("-" if frames is None else f"{frames / 1000:.0f}k" for frames in reached),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(EXPERIMENTS), help=", ".join(EXPERIMENTS))
    parser.add_argument("--out", type=Path, default=Path("runs/returns"))
    parser.add_argument("--as-rank", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    table = [["experiment", "first", "last", "last, by seed", "target", "reached at"]]
    for name in options.names:
        experiment = EXPERIMENTS[name]
        folders = [options.out / name / f"seed-{seed}" for seed in range(experiment.seeds)]
        if options.as_rank is not None:
            train(experiment, options.as_rank, folders[options.as_rank])
            sys.exit()
        for seed, folder in enumerate(folders):
            if experiment.ranks == 1 and not is_done(experiment, folder):
                train(experiment, seed, folder)
            elif not is_done(experiment, folder):
                torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={experiment.ranks}"]
                script = [__file__, name, f"--out={options.out}", f"--as-rank={seed}"]
                subprocess.run([sys.executable, *torchrun, *script], check=True)
        table.append(summary(name, folders))
    print(format_table(table))
