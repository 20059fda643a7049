"""learn_baselines.py SETTINGS: Stable-Baselines3's PPO with Truestep's settings, given as JSON.

Writes metrics.jsonl here when the run is whole.
"""

import json
import math
import statistics
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

ours = SimpleNamespace(**json.loads(sys.argv[1]))
assert (ours.lr["kind"], ours.lr["end"]) == ("linear", 0)
envs = VecNormalize(make_vec_env(ours.env, ours.num_envs, ours.seed), gamma=ours.gamma)
model = PPO(
    "MlpPolicy",
    envs,
    learning_rate=lambda remaining: remaining * ours.lr["start"],
    n_steps=ours.frames_per_batch // ours.num_envs,
    batch_size=ours.minibatch_size,
    n_epochs=ours.epochs,
    gamma=ours.gamma,
    gae_lambda=ours.gae_lambda,
    clip_range=ours.clip_epsilon,
    ent_coef=ours.entropy_coeff,
    vf_coef=ours.critic_coeff,
    max_grad_norm=ours.max_grad_norm,
    stats_window_size=ours.num_envs,
    seed=ours.seed,
    policy_kwargs={
        "net_arch": ours.hidden_sizes,
        "activation_fn": {"tanh": nn.Tanh, "relu": nn.ReLU}[ours.activation],
        "log_std_init": math.log(ours.initial_std),
    },
)
rows, began = [], time.perf_counter()


def record(*_) -> bool:
    if model.num_timesteps % ours.frames_per_batch == 0 and model.ep_info_buffer:
        mean = statistics.mean(episode["r"] for episode in model.ep_info_buffer)
        seconds = time.perf_counter() - began
        rows.append({"frames": model.num_timesteps, "train/return": mean, "seconds": seconds})
    return True


model.learn(ours.total_frames, record)
envs.training = False
rows[-1]["eval/return"] = float(evaluate_policy(model, envs, ours.eval_episodes)[0])
Path("metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
