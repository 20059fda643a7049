import importlib

import gymnasium

from turns import VARIANT, WORKLOAD, Turns
from workloads import timed_settings


def native_vector(num_envs: int) -> gymnasium.vector.VectorEnv:
    return gymnasium.make_vec(WORKLOAD["env"], num_envs, vectorization_mode="vector_entry_point")


recipe, turns = importlib.import_module(f"truestep.recipes.{WORKLOAD['algorithm']}"), Turns()
config = recipe.Config(
    **timed_settings(WORKLOAD), **({"compile": False} if VARIANT == "eager" else {})
)
for row in recipe.build(config, env=native_vector if WORKLOAD.get("native_vector") else None):
    # With evaluations, a turn ends only on one, so that each has its share of them.
    if "agents/eval/return" in row or not WORKLOAD.get("defaults"):
        turns(row["frames"])
