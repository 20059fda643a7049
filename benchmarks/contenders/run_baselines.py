"""Stable-Baselines3, or SBX, which has the same interface."""

import importlib

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from turns import VARIANT, WORKLOAD, Turns

library, turns = importlib.import_module(VARIANT), Turns()


class BetweenIterations(BaseCallback):
    def _on_rollout_start(self) -> None:
        turns(self.model.num_timesteps)

    def _on_step(self) -> bool:
        return True


shared = {"batch_size": WORKLOAD["minibatch"], "policy_kwargs": {"net_arch": WORKLOAD["hidden"]}}
if WORKLOAD["algorithm"] == "sac":
    model = library.SAC("MlpPolicy", WORKLOAD["env"], learning_starts=100, seed=0, **shared)
else:
    envs = make_vec_env(WORKLOAD["env"], WORKLOAD["envs"])
    steps = WORKLOAD["batch"] // WORKLOAD["envs"]
    model = library.PPO(
        "MlpPolicy", envs, n_steps=steps, n_epochs=WORKLOAD["epochs"], seed=0, **shared
    )
model.learn(10**9, BetweenIterations())
