"""BenchMARL's MAPPO at a workload's sizes, with its own defaults for the rest."""

import os
import time
from collections.abc import Callable

from benchmarl.algorithms import MappoConfig
from benchmarl.environments import VmasTask
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.models import MlpConfig


class BetweenIterations(Callback):
    def on_train_end(self, training_td, group) -> None:
        self.report()


def train(workload: dict, frames: int, lr: float, seed: int, after_iteration: Callable) -> None:
    config, model = ExperimentConfig.get_from_yaml(), MlpConfig.get_from_yaml()
    config.on_policy_n_envs_per_worker = workload["envs"]
    config.on_policy_collected_frames_per_batch = workload["batch"]
    config.on_policy_minibatch_size = workload["minibatch"]
    config.on_policy_n_minibatch_iters = workload["epochs"]
    config.lr, config.max_n_frames = lr, frames
    config.evaluation = config.render = config.create_json = False
    config.loggers, config.save_folder = [], os.curdir
    model.num_cells = workload["hidden"]
    task = VmasTask[workload["env"].upper()].get_from_yaml()
    assert workload["kwargs"].items() <= task.config.items(), task.config
    algorithm = MappoConfig.get_from_yaml()
    callback = BetweenIterations()
    experiment = Experiment(task, algorithm, model, seed, config, model, [callback])
    began = time.perf_counter()
    # Only now, because the experiment pickles its callbacks when it is made.
    callback.report = lambda: after_iteration(experiment, time.perf_counter() - began)
    experiment.run()
