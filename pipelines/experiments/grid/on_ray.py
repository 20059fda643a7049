"""A grid's workers as tasks on a Ray cluster, whose machines all see the grid's folder."""

import os
from pathlib import Path
from typing import Any

from truestep.components.errors import SetupError
from truestep.pipelines.experiments.grid.jobs import Job
from truestep.pipelines.experiments.grid.work import Outcome, Task


class RayTasks:
    """Made once Ray has started.

    Args:
        gpus: For each run. It may be a fraction.
        shared_file: One that this machine has written, and that the others must see.
    """

    def __init__(self, gpus: float, shared_file: Path) -> None:
        import ray

        if gpus > ray.cluster_resources().get("GPU", 0):
            raise SetupError(f"--gpus-per-run is {gpus:g}, but the cluster has fewer GPUs")
        self._ray, self._gpus, self._shared_file = ray, gpus, shared_file
        self._remote = ray.remote(num_cpus=1, num_gpus=gpus, max_calls=1, max_retries=0)(_work)
        self._running: dict[Any, Job] = {}

    def room(self) -> int:
        """How many runs the cluster can hold at a time."""
        resources = self._ray.cluster_resources()
        by_gpus = [resources["GPU"] / self._gpus] if self._gpus else []
        return max(1, int(min([resources.get("CPU", 1), *by_gpus])))

    def start(self, task: Task, job: Job) -> None:
        self._running[self._remote.remote(task, job, self._shared_file, self._gpus)] = job

    def ended(self, seconds: float) -> list[tuple[Job, Outcome]]:
        ready, _ = self._ray.wait(list(self._running), timeout=seconds)
        return [(self._running.pop(reference), self._outcome(reference)) for reference in ready]

    def _outcome(self, reference: Any) -> Outcome:
        try:
            outcome: Outcome = self._ray.get(reference)
        except self._ray.exceptions.TaskCancelledError:
            return Outcome("stopped")
        except self._ray.exceptions.RayError as error:
            return Outcome("failed", " ".join(str(error).split())[-300:])
        return outcome

    def stop(self) -> None:
        for reference in self._running:
            self._ray.cancel(reference)  # The run takes it for a Ctrl-C.

    def close(self) -> None:
        for reference in self._running:
            self._ray.cancel(reference, force=True)


def _work(task: Task, job: Job, shared_file: Path, gpus: float) -> Outcome:
    if not shared_file.exists():
        return Outcome(
            "failed",
            f"a machine of the cluster does not see {shared_file.parent}. Put --run-dir on a file "
            "system that they all share.",
        )
    if not gpus:  # Ray lets a task that asked for no GPU see all of them.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return task(job)
