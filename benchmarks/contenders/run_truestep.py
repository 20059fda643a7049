import importlib

from turns import VARIANT, WORKLOAD, Turns
from workloads import timed_settings

recipe, turns = importlib.import_module(f"truestep.recipes.{WORKLOAD['algorithm']}"), Turns()
for row in recipe.build(recipe.Config(**timed_settings(WORKLOAD), compile=VARIANT == "compile")):
    # With evaluations, a turn ends only on one, so that each has its share of them.
    if "agents/eval/return" in row or not WORKLOAD.get("defaults"):
        turns(row["frames"])
