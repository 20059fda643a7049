"""How memory and time grow: python benchmarks/scaling.py [NAME ...]"""

import argparse
import itertools
import operator
import os
import statistics
import subprocess
import sys
import tempfile
import time
from unittest import mock

import psutil
import torch

from truestep.recipes import a2c, mappo, ppo, sac

QUIET = {"total_frames": 10**9, "eval_episodes": 0, "preset": False}


def take(pipeline, iterations: int) -> float:
    """Seconds per frame."""
    began, frames = time.perf_counter(), pipeline.progress.frames
    for _ in itertools.islice(pipeline, iterations):
        pass
    return (time.perf_counter() - began) / (pipeline.progress.frames - frames)


def resident() -> str:
    return f"{psutil.Process().memory_info().rss / 2**20:,.0f} MiB"


def wide_ppo(micro_batch_size: int | None):
    sizes = {
        "num_envs": 16,
        "frames_per_batch": 4096,
        "minibatch_size": 4096,
        "hidden_sizes": (256, 256),
    }
    pipeline = ppo.build(ppo.Config(**QUIET, **sizes, micro_batch_size=micro_batch_size))
    rows = pipeline.learner.advantage(pipeline.collector.rollout()).reshape(-1)
    pipeline.learner.stepper.step(rows)
    return lambda: pipeline.learner.stepper.step(rows)


def activation_memory() -> None:
    """The peak of torch's allocations in one update of 4,096 rows with 256x256 networks."""
    for size in (4096, 1024, 256):
        update = wide_ppo(size)
        with torch.profiler.profile(profile_memory=True) as profile:
            update()
        events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
        changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
        print(f"micro_batch_size {size}: {max(itertools.accumulate(changes)) / 2**20:.1f} MiB")


def micro_batch_cost() -> None:
    """Four micro-batches of 1,024 rows against one pass of 4,096."""
    updates, seconds = [wide_ppo(None), wide_ppo(1024)], [[], []]
    for _ in range(40):
        for update, times in zip(updates, seconds, strict=True):
            began = time.perf_counter()
            update()
            times.append(time.perf_counter() - began)
    whole, split = map(statistics.median, seconds)
    print(f"one pass {whole * 1000:.0f} ms, four {split * 1000:.0f} ms, ratio {split / whole:.2f}")


def _over_time(pipeline, iterations: int) -> None:
    take(pipeline, 5)
    for tenth in range(1, 11):
        cost = take(pipeline, iterations // 10)
        if tenth in (1, 2, 5, 10):
            print(
                f"{pipeline.progress.frames:,} frames: {cost * 1e6:,.0f} us per frame, {resident()}"
            )


def run_length() -> None:
    """A2C on CartPole over 1,000 iterations."""
    _over_time(a2c.build(a2c.Config(**QUIET)), 1000)


def pong() -> None:
    """A2C on 50,000 frames of Pong."""
    _over_time(a2c.build(a2c.Config(env="ALE/Pong-v5", eval_episodes=0)), 1250)


def envs_and_agents() -> None:
    """Time per frame at ten times the environments, and at ten times the agents."""
    variants = {
        f"PPO, {n} envs": ppo.Config(**QUIET, num_envs=n, frames_per_batch=128 * n, epochs=4)
        for n in (16, 160)
    }
    for agents in (3, 30):
        # VMAS would search for ever for room for 30 agents and their goals in the default area.
        area = {"world_spawning_x": 4, "world_spawning_y": 4}
        kwargs = {"n_agents": agents, "collisions": False, **area}
        variants[f"MAPPO, {agents} agents"] = mappo.Config(**QUIET, env_kwargs=kwargs, epochs=4)
    for label, config in variants.items():
        with (ppo if label.startswith("PPO") else mappo).build(config) as pipeline:
            take(pipeline, 1)
            print(f"{label}: {take(pipeline, 2) * 1e6:,.0f} us per frame")


def ranks() -> None:
    """SAC with 256x256 networks and minibatches of 1,024, on one rank and on two, in turns."""
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    subprocess.run([sys.executable, *torchrun, __file__, "--as-rank"], check=True)


def as_rank() -> None:
    rank = int(os.environ["RANK"])
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank]})
    config = sac.Config(**QUIET, minibatch_size=1024, warmup_frames=10, frames_per_iteration=10)
    with mock.patch.dict(os.environ, WORLD_SIZE="1"):
        alone = sac.build(config)
    together, ones, twos = sac.build(config), [], []
    with alone, together:
        for turn in range(42):
            # The cores take turns at training alone, since one may be slower than the other.
            if turn % 2 == rank:
                ones.append(take(alone, 1))
            together.ranks.gather(None)
            twos.append(take(together, 1))
        ones = [cost for pair in zip(*together.ranks.gather(ones), strict=True) for cost in pair]
    ones, twos = ones[4:], twos[4:]
    ratio = statistics.median(map(operator.truediv, ones, twos))
    if rank == 0:
        one, two = (statistics.median(costs) * 1000 for costs in (ones, twos))
        print(f"one rank {one:.0f} ms per update, two {two:.0f} ms, ratio {ratio:.2f}")


MEASUREMENTS = {
    f.__name__: f
    for f in (activation_memory, micro_batch_cost, run_length, pong, envs_and_agents, ranks)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=list(MEASUREMENTS), help=", ".join(MEASUREMENTS)
    )
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        if options.as_rank:
            as_rank()
        for name in [] if options.as_rank else options.names:
            print(f"\n{MEASUREMENTS[name].__doc__}")
            MEASUREMENTS[name]()
