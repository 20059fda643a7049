import importlib

from turns import VARIANT, WORKLOAD, Turns
from workloads import truestep_settings

# The peers do not normalise by default.
settings = truestep_settings(WORKLOAD) | {"lr": 3e-4, "normalize_observations": False}
if WORKLOAD["algorithm"] != "sac":
    settings["normalize_rewards"] = False
recipe, turns = importlib.import_module(f"truestep.recipes.{WORKLOAD['algorithm']}"), Turns()
config = recipe.Config(**settings, compile=VARIANT == "compile", total_frames=10**9)
for row in recipe.build(config):
    turns(row["frames"])
