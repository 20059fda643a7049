"""A contender's side of taking turns. Only the standard library is used."""

import json
import resource
import sys
import time

from workloads import WORKLOADS

WORKLOAD, VARIANT = WORKLOADS[sys.argv[1]], sys.argv[2]


class Turns:
    """Call it between iterations with the frames so far. It waits whenever a turn is used up."""

    def __init__(self) -> None:
        self.frames, self.began, self.seconds = 0, time.perf_counter(), 0.0

    def __call__(self, frames: int) -> None:
        elapsed = time.perf_counter() - self.began
        if frames < WORKLOAD["warm"] or elapsed < self.seconds:
            return
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(json.dumps({"rate": (frames - self.frames) / elapsed, "peak_mib": peak}), flush=True)
        self.seconds = float(input())
        self.frames, self.began = frames, time.perf_counter()
