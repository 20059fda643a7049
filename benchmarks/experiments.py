"""What returns.py runs. Unless an experiment says otherwise, it has the defaults and presets."""

from dataclasses import dataclass
from pathlib import Path

from contenders.workloads import UNTUNED, WORKLOADS, truestep_settings


@dataclass
class Experiment:
    recipe: str
    settings: dict
    seeds: int = 3
    target: float | None = None
    stop_at_target: bool = False
    metric: str = "eval/return"
    ranks: int = 1


# The settings of TorchRL's multi-agent PPO tutorial.
_TUTORIAL = {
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
    "activation": "tanh",
    "preset": False,
    "eval_episodes": 0,
}
_PENDULUM = {"env": "Pendulum-v1"}
_NOISY = {
    "env": f"{Path(__file__).resolve().with_name('noisy_cartpole.py')}:NoisyCartPole",
    "total_frames": 50_000,
}
_NOISY_TEAM = {
    "env": f"{Path(__file__).resolve().with_name('noisy_navigation.py')}:NoisyNavigation",
    "total_frames": 150_000,
    "eval_every": 30_000,
    "eval_episodes": 120,
}
_MILLION = {"total_frames": 1_020_000, "lr": 1e-3}
_DQN = {"eval_episodes": 20, "compile": True}
_MEMORY_TASKS = Path(__file__).resolve().with_name("memory_tasks.py")
# As in SB3-contrib's test of RecurrentPPO on this task.
_NO_VELOCITIES = {
    "env": f"{_MEMORY_TASKS}:CartPoleWithoutVelocities",
    "lr": 7e-4,
    "gae_lambda": 0.98,
    "max_grad_norm": 1.0,
    "eval_every": 5000,
}
_QUICK = {"total_frames": 60_000, "minibatch_size": 256, "epochs": 4, "lr": 3e-3}
_GLIMPSE = _QUICK | {
    "total_frames": 200_000,
    "env": f"{_MEMORY_TASKS}:GlimpsedGoals",
    "max_episode_steps": 16,
    "num_envs": 64,
    "frames_per_batch": 2048,
    "gamma": 0.9,
    "activation": "tanh",
    "eval_every": 0,
    "eval_episodes": 256,
}
# This needs `pip install popgym`.
_REPEAT = _QUICK | {"env": "popgym:popgym-RepeatPreviousEasy-v0", "gamma": 0.5}


def _reference(recipe: str, env: str, episodes: int) -> Experiment:
    settings = {"env": env, "eval_every": 0, "eval_episodes": episodes, "compile": True}
    return Experiment(recipe, settings)


def _team(recipe: str, seeds: int = 3, target: float | None = None, **settings) -> Experiment:
    settings |= {"eval_episodes": 0}
    return Experiment(recipe, settings, seeds, target, metric="agents/train/return")


def _particles(env: str, group: str) -> Experiment:
    """One of PettingZoo's particle environments. This needs `pip install mpe2`."""
    settings = _QUICK | {"env": f"mpe2.{env}_v4:parallel_env", "gamma": 0.9, "activation": "relu"}
    settings |= {"num_envs": 20, "frames_per_batch": 1000, "eval_episodes": 0}
    return Experiment("mappo", settings, metric=f"{group}/train/return")


def _compared(recipe: str, env: str, **own) -> Experiment:
    """Each recipe runs for as long as its defaults or its preset say."""
    every = 12_000 if recipe.endswith("ppo") else 6000
    settings = {"env": env, "eval_every": every, "checkpoint_every": 0, "compile": True}
    return Experiment(recipe, settings | own, metric="agents/eval/return")


def _beside_benchmarl(recipe: str, **own) -> dict[str, Experiment]:
    budget, metric = {"total_frames": 45_000, "lr": 1e-3}, "agents/eval/return"
    settings = truestep_settings(WORKLOADS[recipe]) | budget | own
    settings |= {"eval_episodes": 200, "eval_every": 0, "checkpoint_every": 0, "compile": True}
    return {
        f"{recipe}-as-benchmarl": Experiment(recipe, settings, metric=metric),
        f"benchmarl-{recipe}": Experiment(
            "benchmarl", budget | {"workload": recipe}, metric=metric
        ),
    }


def _by_default(env: str) -> dict[str, Experiment]:
    budget, metric = {"total_frames": 60_000}, "agents/eval/return"
    ours = {"env": env, "env_kwargs": UNTUNED[env], "eval_episodes": 200, "eval_every": 0}
    ours |= {"compile": True}
    theirs = budget | {"workload": env, "lr": None}
    return {
        f"mappo-{env}": Experiment("mappo", ours | budget, metric=metric),
        f"mappo-{env}-300k": Experiment("mappo", ours | {"eval_every": 60_000}, metric=metric),
        f"benchmarl-{env}": Experiment("benchmarl", theirs, metric=metric),
    }


# BenchMARL's, over the first third of the run.
_FADING = {"kind": "linear", "start": 0.8, "end": 0.01, "duration": 15_000}
_DISPERSION = {
    "agent_ids": True,
    "continuous_actions": False,
    "total_frames": 2_400_000,
    "num_envs": 200,
    "frames_per_batch": 20_000,
    "minibatch_size": 1000,
    "epochs": 8,
    "activation": "relu",
    "gamma": 0.95,
    "gae_lambda": 0.8,
    "entropy_coeff": 0.05,
    "eval_episodes": 100,
    "eval_every": 240_000,
}
_NO_PRESET = {"preset": False, "eval_every": 60_000, "eval_episodes": 120}

EXPERIMENTS = {
    "ppo-acrobot": _reference("ppo", "Acrobot-v1", 100),
    "ppo-lunarlander": _reference("ppo", "LunarLander-v3", 100),
    "ppo-halfcheetah": _reference("ppo", "HalfCheetah-v5", 20),
    "baselines-halfcheetah": Experiment(
        "baselines", {"env": "HalfCheetah-v5", "eval_episodes": 20}, seeds=1
    ),
    "ppo-hopper": _reference("ppo", "Hopper-v5", 20),
    "sac-pendulum": Experiment("sac", _PENDULUM | {"eval_episodes": 100, "compile": True}, 3, -200),
    **{
        name: experiment
        for key, workload in WORKLOADS.items()
        if key in ("D", "E")
        for name, experiment in {
            f"mappo-{workload['env']}-1m": _team("mappo", **truestep_settings(workload) | _MILLION),
            f"benchmarl-{workload['env']}-1m": _team("benchmarl", workload=key, **_MILLION),
        }.items()
    },
    "ppo-cartpole": Experiment("ppo", {}, 5, 475, True),
    "ppo-pendulum": Experiment("ppo", _PENDULUM, 5, -250, True),
    "ppo-noise": Experiment("ppo", _NOISY, 5),
    "ppo-noise-inverse": Experiment("ppo", _NOISY | {"inverse_dynamics_weight": 0.1}, 5),
    "ppo-taxi": Experiment("ppo", {"env": "Taxi-v4", "eval_episodes": 50}, 3, 5),
    "a2c-cartpole": Experiment("a2c", {}, 5, 475, True),
    **{f"{r}-pendulum": Experiment(r, _PENDULUM, 3, -200, True) for r in ("td3", "ddpg")},
    "sac-pendulum-16-envs": Experiment("sac", _PENDULUM | {"num_envs": 16}, 3, -200, True),
    "sac-pendulum-2-ranks": Experiment("sac", _PENDULUM, 3, -200, True, ranks=2),
    "dqn-cartpole": Experiment("dqn", {"eval_every": 2500} | _DQN, 3, 475, True),
    "dqn-acrobot": Experiment("dqn", {"env": "Acrobot-v1"} | _DQN, 3, -90, True),
    "dqn-lunarlander": Experiment("dqn", {"env": "LunarLander-v3"} | _DQN, 3, 150, True),
    "ppo-no-velocities-lstm": Experiment("ppo", _NO_VELOCITIES | {"memory": "lstm"}, 5, 475, True),
    "ppo-no-velocities": Experiment("ppo", _NO_VELOCITIES, 5, 100),
    "mappo-glimpse-gru": Experiment(
        "mappo", _GLIMPSE | {"memory": "gru"}, metric="agents/eval/return"
    ),
    "mappo-glimpse": Experiment("mappo", _GLIMPSE, metric="agents/eval/return"),
    "ppo-repeat-previous-gru": Experiment("ppo", _REPEAT | {"memory": "gru"}, 3, 0.99, True),
    "ppo-repeat-previous": Experiment("ppo", _REPEAT),
    "mappo-tutorial": _team("mappo", 3, 2.6, **_TUTORIAL),
    "mappo-tutorial-compiled": _team("mappo", 3, 2.6, **_TUTORIAL, compile=True),
    "ppo-cartpole-compiled": Experiment("ppo", {"compile": True}, 5, 475, True),
    "mpe2-spread": _particles("simple_spread", "agents"),
    "mpe2-speaker-listener": _particles("simple_speaker_listener", "listener"),
    **{
        f"mappo-noise-{weight}": _compared("mappo", **_NOISY_TEAM, inverse_dynamics_weight=weight)
        for weight in (0, 0.1, 1)
    },
    "mappo-navigation": _compared("mappo", "navigation", **_NO_PRESET),
    "ippo-navigation": _compared("ippo", "navigation", **_NO_PRESET),
    "ippo-navigation-lambda": _compared("ippo", "navigation", **_NO_PRESET, gae_lambda=0.9),
    **{name: own for env in UNTUNED for name, own in _by_default(env).items()},
    "vdn-foraging": _compared(
        "vdn", "lbforaging:Foraging-8x8-2p-2f-coop-v3", eval_episodes=100, eval_every=120_000
    ),
    "mappo-dispersion": _compared("mappo", "dispersion", **_DISPERSION),
    **_beside_benchmarl("maddpg", exploration_noise=_FADING),
    **_beside_benchmarl("masac"),
    **_beside_benchmarl("qmix", epsilon=_FADING),
}
