"""Trains on navigation with 3 agents, and evaluates with more: python benchmarks/team_sizes.py

Runs go to runs/team-sizes/NETWORK/seed-N and are resumed if they are there. An observation has one
size in any team, so the MLP actor can be evaluated too.
"""

import argparse
from pathlib import Path

from truestep.components.tables import format_table
from truestep.pipelines import evaluate, resume
from truestep.recipes import mappo

# Each agent is paid for its own progress, so that a return means the same in any team.
SETTINGS = {
    "env_kwargs": {"n_agents": 3, "shared_rew": False},
    "total_frames": 120_000,
    "preset": False,
    "num_envs": 200,
    "frames_per_batch": 6000,
    "epochs": 10,
    "activation": "tanh",
    "gamma": 0.99,
    "eval_episodes": 0,
}
_ATTENTION = {"actor_network": "attention", "critic_network": "attention"}
NETWORKS = {
    "attention": _ATTENTION,
    # As far as the lidar reaches: its range, plus the other agent's radius.
    "attention-radius": _ATTENTION | {"attention_radius": 0.45, "agent_positions": (0, 1)},
    "mlp": {},
}
TEAM_SIZES = (3, 5, 8)
EPISODES = 200


def trained(network: str, seed: int, out: Path) -> Path:
    folder = out / network / f"seed-{seed}"
    config = mappo.Config(**SETTINGS, **NETWORKS[network], seed=seed, run_dir=folder)
    with resume(folder) if (folder / "config.yaml").exists() else mappo.build(config) as pipeline:
        for _ in pipeline:
            pass
    return folder


def returns_with(agents: int, folders: list[Path]) -> str:
    team = {"n_agents": agents}
    means = [evaluate(folder, EPISODES, env_kwargs=team)["agents"].mean() for folder in folders]
    return f"{sum(means) / len(means):.2f} ({' '.join(f'{mean:.2f}' for mean in means)})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/team-sizes"))
    options = parser.parse_args()
    table = [["return: mean (by seed)", *(f"{agents} agents" for agents in TEAM_SIZES)]]
    for network in options.networks:
        folders = [trained(network, seed, options.out) for seed in options.seeds]
        table.append([network, *(returns_with(agents, folders) for agents in TEAM_SIZES)])
    print(format_table(table))
