"""How memory and time grow: python benchmarks/scaling.py [NAME ...]"""

import argparse
import contextlib
import io
import itertools
import json
import operator
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import torch
from tensordict import TensorDict

from truestep.components import trainable_parameters
from truestep.pipelines import evaluate, resume
from truestep.pipelines.runs.checkpoints import Checkpoints, find_checkpoint
from truestep.recipes import a2c, maddpg, mappo, masac, ppo, qmix, sac

QUIET = {"total_frames": 10**9, "eval_episodes": 0, "preset": False, "compile": False}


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
    rows = pipeline.learner.stages[0](pipeline.collector.rollout()).reshape(-1)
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


def _navigation(agents: int) -> dict:
    # VMAS would search for ever for room for 30 agents and their goals in the default area.
    area = {"world_spawning_x": 4, "world_spawning_y": 4}
    return {"n_agents": agents, "collisions": False, **area}


def envs_and_agents() -> None:
    """Time per frame at ten times the environments, and at ten times the agents."""
    variants = {
        f"PPO, {n} envs": ppo.Config(**QUIET, num_envs=n, frames_per_batch=128 * n, epochs=4)
        for n in (16, 160)
    }
    for agents in (3, 30):
        kwargs = _navigation(agents)
        variants[f"MAPPO, {agents} agents"] = mappo.Config(**QUIET, env_kwargs=kwargs, epochs=4)
    for label, config in variants.items():
        recipe = ppo if label.startswith("PPO") else mappo
        with contextlib.closing(recipe.build(config)) as pipeline:
            take(pipeline, 1)
            print(f"{label}: {take(pipeline, 2) * 1e6:,.0f} us per frame")


def auxiliary_costs() -> None:
    """An iteration's time with inverse dynamics or curiosity, as a multiple of that without."""
    variants = {
        "plain": {},
        "inverse dynamics": {"inverse_dynamics_weight": 0.1},
        "E3B": {"curiosity": "e3b"},
        "ICM": {"curiosity": "icm"},
    }
    for compile in (False, True):
        for recipe, env, turns in ((ppo, "CartPole-v1", 15), (mappo, "balance", 5)):
            config = recipe.Config(**QUIET | {"compile": compile}, env=env)
            pipelines = [recipe.build(config.replace(**added)) for added in variants.values()]
            _, *rounds = ([take(one, 1) for one in pipelines] for _ in range(1 + turns))
            for index, label in list(enumerate(variants))[1:]:
                ratio = statistics.median(times[index] / times[0] for times in rounds)
                print(f"{env}{', compiled' * compile}, {label}: {ratio:.2f}")
            for pipeline in pipelines:
                pipeline.close()


def _replay_costs(recipe, agents: int, frames: int, **settings) -> str:
    """Of a step of 10 worlds and its 10 updates, with a full buffer."""
    sizes = {
        "num_envs": 10,
        "frames_per_iteration": 10,
        "warmup_frames": 100,
        "buffer_size": frames,
    }
    config = recipe.Config(
        **QUIET, **sizes, **settings, env_kwargs=_navigation(agents), updates_per_frame=1
    )
    with contextlib.closing(recipe.build(config)) as pipeline:
        take(pipeline, 11)
        buffer, before = pipeline.learner.buffer, psutil.Process().memory_info().rss
        rows = buffer[:100].exclude("index", "priority_weight").clone()
        while len(buffer) < frames:
            buffer.extend(rows.repeat(10))
        grown = (psutil.Process().memory_info().rss - before) / 2**20
        began = time.process_time()
        take(pipeline, 3)
        cost = (time.process_time() - began) / 30 * 1000
        weights = sum(
            p.numel() for p in trainable_parameters(*pipeline.learner.stepper.terms.values())
        )
    data = rows.bytes() / len(rows) * frames / 2**20
    return f"{cost:.1f} ms per update, {weights:,} weights, {data:.0f} MiB stored, +{grown:.0f} MiB"


def teams_with_replay() -> None:
    """Off-policy teams at ten times the agents, and at ten times the buffer."""
    for label, recipe, settings in (
        ("MADDPG", maddpg, {}),
        ("MASAC with attention", masac, {"critic_network": "attention"}),
        ("QMIX with priorities", qmix, {"prioritized_replay": True}),
    ):
        for agents, frames in ((3, 50_000), (30, 50_000), (3, 500_000)):
            costs = _replay_costs(recipe, agents, frames, **settings)
            print(f"{label}, {agents} agents, {frames:,} frames: {costs}")


def sequence_buffer() -> None:
    """QMIX with memory, whose buffer is filled to the usual size and to ten times that."""
    for frames in (1_000_000, 10_000_000):
        sizes = {"num_envs": 10, "frames_per_iteration": 160, "buffer_size": frames}
        config = qmix.Config(**QUIET, **sizes, memory="gru", env_kwargs=_navigation(3))
        with contextlib.closing(qmix.build(config)) as pipeline:
            take(pipeline, 1)
            buffer, before = pipeline.learner.buffer, psutil.Process().memory_info().rss
            rows = buffer[:].exclude("index").repeat(50)
            while len(buffer) < buffer.storage.max_size:
                buffer.extend(rows)
            grown = (psutil.Process().memory_info().rss - before) / 2**20
        print(f"{frames:,} frames: +{grown:,.0f} MiB")


def _cost(action) -> str:
    """The time, and the growth of peak memory, in a child process that has no earlier peak."""
    read, write = os.pipe()
    if os.fork() == 0:
        before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            action()
        seconds = time.perf_counter() - began
        grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
        os.write(write, f"{seconds:.2f} s, +{grown:,.0f} MiB".encode())
        os._exit(0)
    os.close(write)
    os.wait()
    return os.read(read, 100).decode() or "failed"


def _run_with_a_log(folder: str, rows: int) -> None:
    """A finished run whose log and counters are made to look `rows` iterations long."""
    config = ppo.Config(**QUIET | {"total_frames": 8}, frames_per_batch=8, run_dir=folder)
    row = next(ppo.build(config)) | {"train/return": 1.0}
    with Path(folder, "metrics.jsonl").open("w") as log:
        for iteration in range(1, rows + 1):
            print(json.dumps(row | {"iteration": iteration, "frames": 8 * iteration}), file=log)
    state = find_checkpoint(Path(folder))
    state["progress"] |= {"iterations": rows, "frames": 8 * rows}
    Checkpoints(Path(folder)).save(state, rows, keep=2)


def long_log() -> None:
    """Resuming a run for one iteration, with its export and its plot."""
    for rows in (100_000, 1_000_000):
        _run_with_a_log(f"log-{rows}", rows)
        pipeline = partial(resume, f"log-{rows}", total_frames=8 * rows + 8)
        print(f"{rows:,} rows: {_cost(lambda make=pipeline: make().run())}")


def many_envs() -> None:
    """A checkpoint of Pendulum environments, 50 steps in."""
    for count in (100, 1000):
        sizes = {"num_envs": count, "frames_per_batch": 50 * count, "minibatch_size": 50 * count}
        config = ppo.Config(**QUIET, **sizes, env="Pendulum-v1", epochs=1)
        with contextlib.closing(ppo.build(config)) as pipeline:
            next(pipeline)
            save = _cost(lambda: Checkpoints(Path()).save(pipeline.state_dict(), 1, keep=2))
            print(f"{count:,} envs: save {save}; read {_cost(partial(find_checkpoint, Path()))}")


def large_buffer() -> None:
    """Evaluating a run of SAC, and the size of its checkpoints, by the rows in its buffer."""
    for rows in (100_000, 1_000_000):
        folder = Path(f"buffer-{rows}")
        pipeline = sac.build(sac.Config(total_frames=250, eval_episodes=1, run_dir=folder))
        flags, values = torch.zeros(rows - 250, 1), torch.zeros(rows - 250, 3)
        following = {"observation": values, "reward": flags, "terminated": flags}
        shown = {"observation": values, "action": flags, "next": following}
        pipeline.add_demonstrations(TensorDict(shown, len(flags)))
        next(pipeline)
        best, last = (file.stat().st_size / 2**20 for file in sorted(folder.glob("*/*.pt")))
        cost = _cost(partial(evaluate, folder, 1))
        print(f"{rows:,} rows: evaluate {cost}; best.pt {best:.1f} MiB, the latest {last:.1f} MiB")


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
    with contextlib.closing(alone), contextlib.closing(together):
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
    for f in (
        activation_memory,
        micro_batch_cost,
        run_length,
        pong,
        envs_and_agents,
        auxiliary_costs,
        teams_with_replay,
        sequence_buffer,
        long_log,
        many_envs,
        large_buffer,
        ranks,
    )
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
