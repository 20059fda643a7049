"""The sizes at which all libraries are compared."""

from pathlib import Path

_EXAMPLE = Path(__file__).parents[2] / "recipes" / "examples" / "scenario.py"
_PPO = {"algorithm": "ppo", "envs": 16, "batch": 2048, "minibatch": 256, "epochs": 4, "warm": 4096}
_CARTPOLE = _PPO | {"env": "CartPole-v1", "hidden": [64, 64]}
_MAPPO = {
    "algorithm": "mappo",
    "envs": 600,
    "batch": 60_000,
    "minibatch": 4000,
    "epochs": 4,
    "warm": 60_000,
}
_NAVIGATION = {
    "env": "navigation",
    "kwargs": {"n_agents": 3, "shared_rew": False},
    "hidden": [64, 64],
}
# Each round collects "batch" frames, and then makes "updates" updates.
_REPLAY = _NAVIGATION | {
    "envs": 30,
    "batch": 3000,
    "updates": 200,
    "minibatch": 128,
    "gamma": 0.9,
    "tau": 0.02,
    "warm": 6000,
}


def _simple_spread(envs: int) -> dict:
    """The settings of JaxMARL's IPPO baseline."""
    batch = 128 * envs
    sizes = {"envs": envs, "batch": batch, "minibatch": batch // 4, "epochs": 4, "warm": 2 * batch}
    task = {"continuous_actions": False, "max_episode_steps": 25, "entropy_coeff": 0.01}
    return sizes | {"algorithm": "ippo", "env": "simple_spread", "hidden": [64, 64], "own": task}


WORKLOADS = {
    "A": _CARTPOLE,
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
    "E": _MAPPO | _NAVIGATION,
    # All of mappo at its default settings, evaluation and checkpoints included.
    "F1": {"algorithm": "mappo", "env": "navigation", "envs": 120, "warm": 6000, "defaults": True},
    "F2": {"algorithm": "mappo", "env": "balance", "envs": 120, "warm": 6000, "defaults": True},
    "spread-16": _simple_spread(16),
    "spread-512": _simple_spread(512),
    # Workload A, where only Truestep gets Gymnasium's native vector env.
    "ppo-vector": _CARTPOLE | {"native_vector": True},
    "ppo-lstm": _CARTPOLE
    | {"envs": 8, "batch": 1024, "epochs": 10, "warm": 2048}
    | {"memory": "lstm", "memory_size": 64, "sequence_length": 16},
    "mappo-gru": _MAPPO
    | _NAVIGATION
    | {"envs": 60, "batch": 6000, "minibatch": 1000, "warm": 12_000}
    | {"memory": "gru", "memory_size": 128, "sequence_length": 20},
    # Scenarios that the code was not tuned on. The last is written as a user would.
    "transport": _MAPPO | {"env": "transport", "hidden": [64, 64], "kwargs": {"n_agents": 4}},
    "flocking": _MAPPO | {"env": "flocking", "hidden": [64, 64], "kwargs": {"n_agents": 4}},
    "own": _MAPPO | {"env": f"{_EXAMPLE}:Meet", "hidden": [64, 64]},
    # The RL Zoo's sizes for CartPole.
    "dqn": {
        "algorithm": "dqn",
        "env": "CartPole-v1",
        "hidden": [256, 256],
        "envs": 1,
        "batch": 256,
        "updates": 128,
        "minibatch": 64,
        "warm": 1024,
    },
    "maddpg": _REPLAY | {"algorithm": "maddpg"},
    "masac": _REPLAY | {"algorithm": "masac", "initial_alpha": 0.01},
    "qmix": _REPLAY | {"algorithm": "qmix"},
}

# Scenarios without a preset, with BenchMARL's arguments. Each library has its own defaults.
UNTUNED = {
    "dropout": {},
    "discovery": {"shared_reward": True},
    "simple_reference": {},
}

_PEERS_PPO = {"activation": "tanh", "gamma": 0.99, "gae_lambda": 0.9}
_AS_IN_BENCHMARL = {"activation": "tanh", "max_grad_norm": 5.0}
# What makes a recipe do the same work as its peer. Neither peer has double Q.
_AS_THE_PEER = {
    "dqn": {"double_q": False, "tau": 1.0, "target_update_every": 128, "epsilon": 0.04},
    "mappo": _PEERS_PPO,
    "ippo": _PEERS_PPO,
    "maddpg": _AS_IN_BENCHMARL,
    "masac": _AS_IN_BENCHMARL,
    "qmix": _AS_IN_BENCHMARL | {"double_q": False, "td_loss": "squared", "mixer_size": 32},
}


def truestep_settings(workload: dict) -> dict:
    settings = {
        "env": workload["env"],
        "env_kwargs": workload.get("kwargs", {}),
        "hidden_sizes": workload["hidden"],
        "minibatch_size": workload["minibatch"],
        "eval_episodes": 0,
        "preset": False,
        **workload.get("own", {}),
    }
    if workload["algorithm"] == "sac":
        return settings | {"warmup_frames": 100, "frames_per_iteration": 50}
    settings["num_envs"] = workload["envs"]
    if "updates" in workload:
        return settings | _replay_settings(workload)
    settings |= _AS_THE_PEER.get(workload["algorithm"], {})
    if "memory" in workload:
        settings |= {name: workload[name] for name in ("memory", "memory_size", "sequence_length")}
    return settings | {"frames_per_batch": workload["batch"], "epochs": workload["epochs"]}


def _replay_settings(workload: dict) -> dict:
    settings = _AS_THE_PEER[workload["algorithm"]] | {
        "collection_steps": workload["batch"] // workload["envs"],
        "frames_per_iteration": workload["batch"],
        "updates_per_frame": workload["updates"] / workload["batch"],
        "warmup_frames": 0,
        "n_step": 1,
    }
    named_alike = ("gamma", "tau", "initial_alpha")
    return settings | {name: workload[name] for name in named_alike if name in workload}


def timed_settings(workload: dict) -> dict:
    """Without normalisation, which the peers do not do by default."""
    if workload.get("defaults"):
        intervals = {"eval_every": 30_000, "checkpoint_every": 30_000}  # As in a run of 300,000.
        return {"env": workload["env"], "total_frames": 10**9, **intervals}
    settings = {"lr": 3e-4, "total_frames": 10**9, "normalize_observations": False}
    if "epochs" in workload:
        settings["normalize_rewards"] = False
    return truestep_settings(workload) | settings
