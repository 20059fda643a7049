"""Where Truestep's time goes: python benchmarks/time_shares.py WORKLOAD [--no-compile]

The stack is sampled, since a tracing profiler would inflate the Python overhead that it looks for.
"""

import argparse
import importlib
import signal
import tempfile
import time
from collections import Counter
from contextlib import closing

from contenders.workloads import WORKLOADS, timed_settings

# A sample goes to the first part that has one of its functions on the stack.
PARTS = {
    "evaluation": {"Evaluator.__call__"},
    "native rollout": {"NativeRollout._run"},
    "simulator": {"TimeLimit.step", "EagerWorlds.advance", "EagerWorlds.restart"},
    "acting": {"Actor.act", "Explorer.act", "CompiledCollector._act"},
    "other collection": {"LeanCollector.rollout"},
    "losses": {"Backward.__call__", "UpdateGraph.__call__", "UpdateGraph.repeat"},
    "other stepper": {"Stepper.step", "Stepper.flush", "CompiledStepper.step_through"},
}


def shares(pipeline, seconds: float) -> dict[str, float]:
    spent, last = Counter(), time.process_time()

    def sample(_, frame) -> None:
        nonlocal last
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
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--no-compile", action="store_true")
    options = parser.parse_args()
    workload = WORKLOADS[options.workload]
    recipe = importlib.import_module(f"truestep.recipes.{workload['algorithm']}")
    with tempfile.TemporaryDirectory() as folder:
        compile = False if options.no_compile else "auto"
        config = recipe.Config(**timed_settings(workload), compile=compile, run_dir=folder)
        with closing(recipe.build(config)) as pipeline:
            while next(pipeline)["frames"] < workload["warm"]:
                pass
            print(", ".join(f"{part} {share:.0%}" for part, share in shares(pipeline, 8).items()))
