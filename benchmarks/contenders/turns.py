"""The workloads, and a contender's side of taking turns. Only the standard library is used."""

import json
import resource
import sys
import time

_PPO = {"algorithm": "ppo", "envs": 16, "batch": 2048, "minibatch": 256, "epochs": 4, "warm": 4096}
_MAPPO = {
    "algorithm": "mappo",
    "envs": 600,
    "batch": 60_000,
    "minibatch": 4000,
    "epochs": 4,
    "warm": 60_000,
}
WORKLOADS = {
    "A": _PPO | {"env": "CartPole-v1", "hidden": [64, 64]},
    "B": _PPO | {"env": "HalfCheetah-v5", "hidden": [64, 64]},
    "C": {
        "algorithm": "sac",
        "env": "Pendulum-v1",
        "hidden": [256, 256],
        "minibatch": 256,
        "warm": 150,
    },
    "D": _MAPPO
    | {
        "env": "balance",
        "hidden": [64, 64],
        "kwargs": {"n_agents": 4, "random_package_pos_on_line": True, "package_mass": 5},
    },
    "E": _MAPPO
    | {"env": "navigation", "hidden": [64, 64], "kwargs": {"n_agents": 3, "shared_rew": False}},
}
WORKLOAD, VARIANT = WORKLOADS[sys.argv[1]], sys.argv[2]


class Turns:
    """Call it between iterations with the frames so far. It waits whenever a turn is used up."""

    def __init__(self) -> None:
        self.frames, self.began, self.seconds = 0, time.perf_counter(), 0.0

    def __call__(self, frames: int) -> None:
        elapsed = time.perf_counter() - self.began
        if frames < WORKLOAD["warm"] or elapsed < self.seconds:
            return
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(json.dumps({"rate": (frames - self.frames) / elapsed, "peak_mib": peak}), flush=True)
        self.seconds = float(input())
        self.frames, self.began = frames, time.perf_counter()
