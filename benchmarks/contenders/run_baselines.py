"""Stable-Baselines3, or SBX or SB3-contrib, which have the same interface."""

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


network = {"net_arch": WORKLOAD["hidden"]}
shared = {"batch_size": WORKLOAD["minibatch"], "policy_kwargs": network, "seed": 0}
if WORKLOAD["algorithm"] == "sac":
    model = library.SAC("MlpPolicy", WORKLOAD["env"], learning_starts=100, **shared)
elif WORKLOAD["algorithm"] == "dqn":
    model = library.DQN(
        "MlpPolicy",
        WORKLOAD["env"],
        learning_rate=3e-4,
        learning_starts=0,
        train_freq=WORKLOAD["batch"],
        gradient_steps=WORKLOAD["updates"],
        target_update_interval=WORKLOAD["batch"],
        # Epsilon as for most of a run. A random action skips the network.
        exploration_initial_eps=0.04,
        exploration_final_eps=0.04,
        **shared,
    )
else:
    envs = make_vec_env(WORKLOAD["env"], WORKLOAD["envs"])
    shared |= {"n_steps": WORKLOAD["batch"] // WORKLOAD["envs"], "n_epochs": WORKLOAD["epochs"]}
    if "memory" in WORKLOAD:
        network["lstm_hidden_size"] = WORKLOAD["memory_size"]
        model = library.RecurrentPPO("MlpLstmPolicy", envs, **shared)
    else:
        model = library.PPO("MlpPolicy", envs, **shared)
model.learn(10**9, BetweenIterations())
