"""A grid's workers as processes on this machine."""

import contextlib
import importlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

import psutil

from truestep.pipelines.context import assigned_gpu
from truestep.pipelines.experiments.grid.jobs import Job
from truestep.pipelines.experiments.grid.work import Outcome, Task

# A forked worker inherits these, which would take each run about ten seconds to import.
_SHARED_IMPORTS = (
    "truestep.pipelines.saved_runs",
    "truestep.pipelines.logging.plots",
    "torch._dynamo",
    "torch.utils.tensorboard",
)


class Processes:
    """One fresh process for each job, so that a crash or a leak ends with its run."""

    def __init__(self, parallel: int) -> None:
        self._threads = max(1, _cores() // parallel) if parallel > 1 else None
        self._running: dict[Connection, tuple[Job, BaseProcess]] = {}
        self._gpus: dict[Connection, int] = {}

    def start(self, task: Task, job: Job) -> None:
        if sys.platform == "linux":
            # Otherwise asking whether there is a GPU would leave it unusable after a fork.
            os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
            for module in _SHARED_IMPORTS:
                importlib.import_module(module)
            context = multiprocessing.get_context("fork")
        else:
            context = multiprocessing.get_context("spawn")
        receiver, sender = context.Pipe(duplex=False)
        gpu = self._gpus[receiver] = self._least_used_gpu()
        arguments = (task, job, sender, os.getpid(), self._threads, gpu)
        process = context.Process(target=_work, args=arguments)
        process.start()
        sender.close()
        self._running[receiver] = job, process

    def _least_used_gpu(self) -> int:
        import torch  # Not at the top, so that a mistake in a grid shows at once.

        in_use = [self._gpus[receiver] for receiver in self._running]
        return min(range(torch.cuda.device_count()), key=in_use.count, default=0)

    def ended(self, seconds: float) -> list[tuple[Job, Outcome]]:
        """The jobs that have ended, after waiting at most so long for one."""
        wait(list(self._running), seconds)
        ended = []
        for receiver, (job, process) in list(self._running.items()):
            # A dead worker's own children may hold its end of the pipe open.
            if not process.is_alive() or receiver.poll():
                del self._running[receiver], self._gpus[receiver]
                ended.append((job, _outcome(receiver, process)))
        return ended

    def stop(self) -> None:
        """Ask every run to save and stop."""
        for _, process in self._running.values():
            process.terminate()

    def close(self) -> None:
        for _, process in self._running.values():
            process.kill()
            process.join()


def _cores() -> int:
    cores: int = psutil.cpu_count(logical=False) or 1
    return min(cores, len(os.sched_getaffinity(0))) if sys.platform == "linux" else cores


def _outcome(receiver: Connection, process: BaseProcess) -> Outcome:
    with receiver:
        try:
            outcome: Outcome | None = receiver.recv() if receiver.poll() else None
        except EOFError:
            outcome = None
    process.join()
    code = process.exitcode or 0
    if outcome is not None:
        return outcome
    if -code in (signal.SIGINT, signal.SIGTERM):
        return Outcome("stopped")
    if code >= 0:
        return Outcome("failed", f"its process exited with the code {code}")
    hint = ", as happens when memory runs out" if -code == signal.SIGKILL else ""
    return Outcome("failed", f"its process was ended by {signal.Signals(-code).name}{hint}")


def _work(
    task: Task, job: Job, sender: Connection, grid: int, threads: int | None, gpu: int
) -> None:
    assigned_gpu.set(gpu)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if threads is not None:  # A run with images would otherwise take every core.
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    threading.Thread(target=_die_with, args=[grid], daemon=True).start()
    sender.send(task(job))


def _die_with(grid: int) -> None:
    """If the grid is killed, its workers must not hold on to the runs' folders."""
    while os.getppid() == grid:
        time.sleep(0.1)
    worker = psutil.Process()
    for process in [*worker.children(recursive=True), worker]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
