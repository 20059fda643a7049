import importlib

from turns import VARIANT, WORKLOAD, Turns

settings = {
    "env": WORKLOAD["env"],
    "env_kwargs": WORKLOAD.get("kwargs", {}),
    "hidden_sizes": WORKLOAD["hidden"],
    "minibatch_size": WORKLOAD["minibatch"],
    "lr": 3e-4,
    "normalize_observations": False,
    "compile": VARIANT == "compile",
    "total_frames": 10**9,
    "eval_episodes": 0,
    "preset": False,
}
if WORKLOAD["algorithm"] == "sac":
    settings |= {"warmup_frames": 100, "frames_per_iteration": 50}
else:
    settings |= {"num_envs": WORKLOAD["envs"], "frames_per_batch": WORKLOAD["batch"]}
    settings |= {"epochs": WORKLOAD["epochs"], "normalize_rewards": False}
recipe, turns = importlib.import_module(f"truestep.recipes.{WORKLOAD['algorithm']}"), Turns()
for row in recipe.build(recipe.Config(**settings)):
    turns(row["frames"])
