"""The sizes at which all libraries are compared."""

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
        "envs": 1,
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
    # All of mappo at its default settings, evaluation and checkpoints included.
    "F1": {"algorithm": "mappo", "env": "navigation", "envs": 60, "warm": 6000, "defaults": True},
    "F2": {"algorithm": "mappo", "env": "balance", "envs": 60, "warm": 6000, "defaults": True},
}


def truestep_settings(workload: dict) -> dict:
    settings = {
        "env": workload["env"],
        "env_kwargs": workload.get("kwargs", {}),
        "hidden_sizes": workload["hidden"],
        "minibatch_size": workload["minibatch"],
        "eval_episodes": 0,
        "preset": False,
    }
    if workload["algorithm"] == "sac":
        return settings | {"warmup_frames": 100, "frames_per_iteration": 50}
    return settings | {
        "num_envs": workload["envs"],
        "frames_per_batch": workload["batch"],
        "epochs": workload["epochs"],
    }


def timed_settings(workload: dict) -> dict:
    """Without normalisation, which the peers do not do by default."""
    if workload.get("defaults"):
        intervals = {"eval_every": 30_000, "checkpoint_every": 30_000}  # As in a run of 300,000.
        return {"env": workload["env"], "total_frames": 10**9, **intervals}
    settings = {"lr": 3e-4, "total_frames": 10**9, "normalize_observations": False}
    if workload["algorithm"] != "sac":
        settings["normalize_rewards"] = False
    return truestep_settings(workload) | settings
