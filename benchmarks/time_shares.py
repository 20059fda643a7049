"""Where Truestep's time goes: python benchmarks/time_shares.py WORKLOAD [--compile]

The stack is sampled, since a tracing profiler would inflate the Python overhead that it looks for.
"""

import argparse
import importlib
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing

from contenders.workloads import WORKLOADS, timed_settings

# A sample goes to the first part that has one of its functions on the stack.
PARTS = {
    "simulator": {
        "TimeLimit.step",
        "Environment.step",
        "Environment.reset",
        "VmasWorlds.advance",
        "VmasWorlds.restart",
    },
    "acting": {"Actor.act", "Explorer.act", "CompiledActing.__call__"},
    "other collection": {"LeanCollector.rollout"},
    "losses": {"Stepper._backward", "UpdateGraph.__call__"},
    "other stepper": {"Stepper.step", "Stepper.flush", "CompiledStepper.step_through"},
}


def shares(pipeline, seconds: float) -> dict[str, float]:
    spent, last = Counter(), time.process_time()

    def sample(_, frame) -> None:
        nonlocal last
        if sys.getprofile():  # A reset is being watched, and would seem to read the clock.
            return
        stack = set()
        while frame is not None:
            stack.add(frame.f_code.co_qualname)
            frame = frame.f_back
        part = next((name for name, functions in PARTS.items() if functions & stack), "rest")
        spent[part] += time.process_time() - last
        last = time.process_time()

    signal.signal(signal.SIGALRM, sample)
    signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
    while spent.total() < seconds:
        next(pipeline)
    signal.setitimer(signal.ITIMER_REAL, 0)
    return {part: spent[part] / spent.total() for part in [*PARTS, "rest"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    # F traces evaluation's step in mid-run, and would take the sampler for part of the scenario.
    parser.add_argument("workload", choices=[name for name in WORKLOADS if name[0] != "F"])
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    workload = WORKLOADS[options.workload]
    recipe = importlib.import_module(f"truestep.recipes.{workload['algorithm']}")
    with tempfile.TemporaryDirectory() as folder:
        config = recipe.Config(**timed_settings(workload), compile=options.compile, run_dir=folder)
        with closing(recipe.build(config)) as pipeline:
            while next(pipeline)["frames"] < workload["warm"]:
                pass
            print(", ".join(f"{part} {share:.0%}" for part, share in shares(pipeline, 8).items()))
