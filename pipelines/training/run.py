"""The context in which a recipe builds its parts."""

import atexit
import inspect
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from types import TracebackType
from typing import Any, Self, TypeVar

import psutil
import torch
from torch import distributed as dist
from torchrl.envs import EnvBase

from truestep.components.compile.effort import effort_of_run
from truestep.components.envs.any_env import own_env
from truestep.components.errors import SetupError, TruestepError
from truestep.components.notices import notice
from truestep.components.ranks import Ranks
from truestep.components.state.seeding import RandomStream, derive_seed
from truestep.components.user_code import WithUsersFiles
from truestep.pipelines import context
from truestep.pipelines.capacity import keep_freed_memory, require_memory
from truestep.pipelines.env_sources import Envs, EnvSource
from truestep.pipelines.env_sources.source import with_curriculum
from truestep.pipelines.settings import usage
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.training.compiling import choose_effort

T = TypeVar("T")


class Run:
    """A run's settings, device and ranks.

    Inside `with Run(config)`, the global generators are seeded, so networks start the same each
    time. If the block raises, the environments that it opened are closed. Under `torchrun` the
    process joins the job.
    """

    resuming = context.resuming
    """Set while a saved run is rebuilt, which needs nothing from its `init_from`."""

    playing = context.playing
    """Set while a saved run is rebuilt only to be evaluated, which needs no replay buffer."""

    def __init__(self, config: RunSettings) -> None:
        self.config = config.resolved()
        with usage.recording_reads():  # Checking a setting is not using it.
            if not Run.playing.get():
                self.config.require_trainable()
            for name, size in config.memory_needs().items():
                require_memory(size, f"{name}: {getattr(config, name)}")
        self.device = _pick_device(config.device)
        self.ranks = Ranks() if Run.playing.get() else _join_job(self.device)
        self.source: EnvSource[Any] | None = None
        """What `open_envs` was given. Evaluation makes its environments from it too."""
        self.threads = config.threads or 1
        self._members = self.ranks.share(config.num_envs)
        self._opened: list[EnvBase] = []
        self._seeded = ExitStack()

    def __enter__(self) -> Self:
        self._seeded.enter_context(RandomStream(self.seed("networks")).active())
        self._seeded.enter_context(self.own_threads())
        effort = choose_effort(self.config, self.device)
        self._seeded.enter_context(context.setting(effort_of_run, effort))
        keep_freed_memory()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._seeded.close()
        if error is not None:
            for envs in self._opened:
                envs.close()

    @contextmanager
    def own_threads(self) -> Iterator[None]:
        """Give torch this run's number of threads, and restore the program's afterwards."""
        with ExitStack() as afterwards:
            if (outside := torch.get_num_threads()) != self.threads:
                afterwards.callback(torch.set_num_threads, outside)
                torch.set_num_threads(self.threads)
            # TorchRL announces every storage that it allocates.
            logger = logging.getLogger("torchrl")
            afterwards.callback(logger.setLevel, logger.level)
            logger.setLevel(max(logger.level, logging.WARNING))
            yield

    def seed(self, *purpose: object) -> int:
        """A seed for one purpose, the same on every rank."""
        return derive_seed(self.config.seed, *purpose)

    @property
    def idle(self) -> bool:
        """Whether this rank only learns, because there are more ranks than environments."""
        return not self._members

    def open_envs(self, source: EnvSource[Envs]) -> Envs:
        """This rank's share of the environments. An idle rank gets one, only to read its spaces."""
        try:
            inspect.signature(source).bind(self._members, 0, self.device)
        except TypeError:
            raise SetupError(
                "an env source must be a function of (members, seed, device, render=False)"
            ) from None
        self.source = source = with_curriculum(source, self.config)
        for name, value in self.config.env_kwargs.items():
            if isinstance(value, str) and value.lower() in ("yes", "no", "on", "off", "none"):
                notice(f"env_kwargs.{name} is the text {value!r}, and not true, false or null.")
        # These environments are never stepped if the run is only played.
        with (
            RandomStream(self.seed("env construction", self.ranks.rank)).active(),
            context.setting(context.evaluating, Run.playing.get()),
        ):
            envs = source(self._members or range(1), self.seed("envs"), self.device)
            if own_env(envs) is None:  # Truestep's own have taken the seed already.
                envs.set_seed(self.seed("envs") + self._members.start)
        if Run.playing.get():  # A factory may make batches of only one size.
            self._members = range(envs.batch_size.numel())
        self._opened.append(envs)
        return envs

    def split_envs(self, workers: int) -> list[Callable[[], EnvBase]]:
        """For a `MultiSyncCollector`: functions that each make a part of what `open_envs` made."""
        workers = 1 if Run.playing.get() else workers  # Then they never collect.
        size, rest = divmod(len(self._members), workers)
        if self.source is None or rest or not size:
            raise SetupError(
                f"split_envs comes after open_envs, and {workers} workers must divide this rank's "
                f"{len(self._members)} environments. Set num_envs."
            )
        shares = [self._members[n * size : (n + 1) * size] for n in range(workers)]
        seed = self.seed("envs")
        return [WithUsersFiles(partial(self.source, own, seed, self.device)) for own in shares]

    @property
    def envs(self) -> EnvBase | None:
        """What `open_envs` gave last."""
        return self._opened[-1] if self._opened else None

    def local_frames(self, frames: int) -> int:
        """This rank's part of a number of frames that are spread evenly over the environments."""
        return frames // self.config.num_envs * max(len(self._members), 1)

    def on_first_rank(self, action: Callable[[], T]) -> T:
        """Do something once, and give every rank its result or its error."""
        if self.ranks.size == 1:
            return action()
        try:
            outcome: Any = action() if self.ranks.rank == 0 else None
        except TruestepError as error:
            outcome = error
        outcome = self.ranks.gather(outcome)[0]
        if isinstance(outcome, TruestepError):
            raise outcome
        return outcome  # type: ignore[no-any-return]

    def use_all_cores(self) -> None:
        """Take this rank's share of the cores, as convolutions should, unless `threads` is set."""
        cores = psutil.cpu_count(logical=False) or 1
        if hasattr(os, "sched_getaffinity"):
            cores = min(cores, len(os.sched_getaffinity(0)))
        share, limit = cores // _ranks_here(), int(os.environ.get("OMP_NUM_THREADS") or cores)
        # torchrun sets the variable to 1 by itself.
        share = share if _ranks_here() > 1 and limit == 1 else min(share, limit)
        self.threads = self.config.threads or max(1, share)


def _ranks_here() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise SetupError(f"device: {name!r} cannot be used: torch finds no GPU here")
    gpus = torch.cuda.device_count() if name == "cuda" else 1
    if name.startswith("cuda") and _ranks_here() > gpus:
        raise SetupError(
            "device: each rank needs a GPU of its own; use fewer ranks, or --device cpu"
        )
    if name == "cuda" and "LOCAL_RANK" in os.environ:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    elif name == "cuda" and context.assigned_gpu.get() is not None:
        name = f"cuda:{context.assigned_gpu.get()}"
    try:
        probe = torch.zeros(1, device=name)
        device, _ = probe.device, probe.item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise SetupError(f"device: {name!r} cannot be used: {str(error).splitlines()[0]}") from None
    # Copies to the host wait only for the current device.
    if device.index is not None and hasattr(torch.get_device_module(device), "set_device"):
        torch.get_device_module(device).set_device(device.index)
    return device


@contextmanager
def _new_threads_do_not_preempt() -> Iterator[None]:
    """Threads inherit Linux's scheduling policy.

    With every core busy, gloo's threads take about half as long over a collective if one that
    wakes up leaves the core to the one that woke it.
    """
    with ExitStack() as stack:
        with suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _join_job(device: torch.device) -> Ranks:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        # The others wait while the first rank evaluates or saves, which may take long.
        backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
        with _new_threads_do_not_preempt():
            dist.init_process_group(backend, timeout=timedelta(hours=2))
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    return Ranks(dist.group.WORLD if dist.is_initialized() else None)
