import os

from benchmarl.algorithms import MappoConfig
from benchmarl.environments import VmasTask
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.models import MlpConfig

from turns import WORKLOAD, Turns

turns = Turns()


class BetweenIterations(Callback):
    def on_train_end(self, training_td, group) -> None:
        turns(self.experiment.total_frames)


config, model = ExperimentConfig.get_from_yaml(), MlpConfig.get_from_yaml()
config.on_policy_n_envs_per_worker = WORKLOAD["envs"]
config.on_policy_collected_frames_per_batch = WORKLOAD["batch"]
config.on_policy_minibatch_size = WORKLOAD["minibatch"]
config.on_policy_n_minibatch_iters = WORKLOAD["epochs"]
config.lr, config.max_n_frames = 3e-4, 6 * 10**8
config.evaluation = config.render = config.create_json = False
config.loggers, config.save_folder = [], os.curdir
model.num_cells = WORKLOAD["hidden"]
task = VmasTask[WORKLOAD["env"].upper()].get_from_yaml()
assert WORKLOAD["kwargs"].items() <= task.config.items(), task.config
os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Its progress bar cannot be switched off.
Experiment(task, MappoConfig.get_from_yaml(), model, 0, config, model, [BetweenIterations()]).run()
