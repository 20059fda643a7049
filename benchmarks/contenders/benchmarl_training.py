"""BenchMARL's algorithms at a workload's sizes, with its own defaults for the rest."""

import os
import time
from collections.abc import Callable

import torch
from benchmarl.algorithms import algorithm_config_registry
from benchmarl.environments import VmasTask
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.models import GruConfig, MlpConfig, SequenceModelConfig
from torchrl.envs import ExplorationType, set_exploration_type


class BetweenIterations(Callback):
    def on_train_end(self, training_td, group) -> None:
        self.report()


def train(workload: dict, frames: int, lr: float, seed: int, after_iteration: Callable) -> None:
    algorithm = algorithm_config_registry[workload["algorithm"]].get_from_yaml()
    if "initial_alpha" in workload:
        algorithm.alpha_init = workload["initial_alpha"]
    config = _config(workload, algorithm.on_policy())
    config.lr, config.max_n_frames = lr, frames
    task = VmasTask[workload["env"].upper()].get_from_yaml()
    assert workload["kwargs"].items() <= task.config.items(), task.config
    _run(task, algorithm, _model(workload), config, seed, after_iteration)


def train_by_default(
    env: str, kwargs: dict, frames: int, seed: int, after_iteration: Callable
) -> None:
    """MAPPO, with nothing chosen but the task and the length."""
    config = _quiet_config()
    config.max_n_frames, config.evaluation_episodes = frames, 200
    task = VmasTask[env.upper()].get_from_yaml()
    assert kwargs.items() <= task.config.items(), task.config
    algorithm = algorithm_config_registry["mappo"].get_from_yaml()
    _run(task, algorithm, MlpConfig.get_from_yaml(), config, seed, after_iteration)


def _run(task, algorithm, model, config, seed: int, after_iteration: Callable) -> None:
    callback = BetweenIterations()
    experiment = Experiment(task, algorithm, model, seed, config, model, [callback])
    began = time.perf_counter()
    # Only now, because the experiment pickles its callbacks when it is made.
    callback.report = lambda: after_iteration(experiment, time.perf_counter() - began)
    experiment.run()


def _quiet_config() -> ExperimentConfig:
    config = ExperimentConfig.get_from_yaml()
    config.evaluation = config.render = config.create_json = False
    config.loggers, config.save_folder = [], os.curdir
    return config


def _config(workload: dict, on_policy: bool) -> ExperimentConfig:
    config = _quiet_config()
    if on_policy:
        config.on_policy_n_envs_per_worker = workload["envs"]
        config.on_policy_collected_frames_per_batch = workload["batch"]
        config.on_policy_minibatch_size = workload["minibatch"]
        config.on_policy_n_minibatch_iters = workload["epochs"]
    else:
        config.off_policy_n_envs_per_worker = workload["envs"]
        config.off_policy_collected_frames_per_batch = workload["batch"]
        config.off_policy_train_batch_size = workload["minibatch"]
        config.off_policy_n_optimizer_steps = workload["updates"]
        config.gamma, config.polyak_tau = workload["gamma"], workload["tau"]
        config.evaluation_episodes = 200
    return config


def _model(workload: dict) -> MlpConfig | SequenceModelConfig:
    layers = MlpConfig.get_from_yaml()
    layers.num_cells = workload["hidden"]
    if workload.get("memory") != "gru":
        return layers
    # In a sequence, the MLP's output layer is the last of its hidden ones.
    *layers.num_cells, width = workload["hidden"]
    memory = GruConfig.get_from_yaml()
    memory.hidden_size, memory.mlp_num_cells = workload["memory_size"], []
    return SequenceModelConfig([layers, memory], intermediate_sizes=[width])


@torch.no_grad()
def evaluate(experiment: Experiment) -> float:
    """The deterministic policy's return in each test world's first episode, as a mean."""
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        played = experiment.test_env.rollout(
            experiment.max_steps, experiment.policy, break_when_any_done=False
        )
    done = played["next", "done"][..., 0].long()
    in_first_episode = done.cumsum(1) - done == 0
    (group,) = experiment.group_map
    rewards = played["next", group, "reward"].mean((-2, -1))
    return (rewards * in_first_episode).sum(1).mean().item()
