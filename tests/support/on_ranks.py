"""Checks that every rank of a torchrun job runs. The first that fails ends the job."""

import copy
import itertools
import sys
from contextlib import closing
from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torchrl.data import LazyTensorStorage, RandomSampler, TensorDictReplayBuffer

from truestep.components import Linear, Stepper
from truestep.components.networks.normalizer import RunningMoments
from truestep.components.optim.window_hooks import KLLimit
from truestep.components.ranks import Ranks
from truestep.pipelines import resume
from truestep.recipes import a2c, mappo, ppo, ppo_inverse_dynamics, sac, td3

import toys
from helpers import (
    SMALL_OFF_POLICY,
    SMALL_ON_POLICY,
    SMALL_PPO,
    SMALL_VMAS,
    MeanProduct,
    assert_same,
    assert_same_run,
    read_rows,
    rows,
    take,
    trained_convolution,
    uniform_ppo,
    weights,
    with_ratios,
)


def alone(make):
    """Build as a single process would."""
    with mock.patch("truestep.pipelines.training.run._join_job", return_value=Ranks()):
        return make()


def unequal_shares_give_one_process_s_gradient(ranks):
    loss = MeanProduct()
    loss.w.data.fill_(1 + ranks.rank)
    stepper = Stepper(
        {"main": loss},
        torch.optim.SGD([loss.w], 1.0),
        process_group=ranks.group,
        micro_batch_size=2,
        accumulate=2,
    )
    share = [rows(1, 2, 3, 4, 5), rows(10, 20, 27), rows()][ranks.rank]
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        stepper.step(share)
        metrics = stepper.flush()
    assert (loss.w.item(), metrics["loss"]) == pytest.approx((1 - 9, 9))
    assert all_reduce.call_count == 2  # The counts, and then the gradients.

    stepper.step(rows(torch.nan if ranks.rank == 1 else 1))
    stepper.flush()
    assert (stepper.updates, stepper.skipped_updates) == (1, 1)


def ppo_on_shares_equals_one_process(ranks):
    for optimizer in ("sgd", "adam"):
        config = ppo_inverse_dynamics.Config(
            **SMALL_PPO, env="Pendulum-v1", optimizer=optimizer, lr=0.01, micro_batch_size=7
        )
        single = alone(lambda config=config: ppo_inverse_dynamics.build(config))
        shared = ppo_inverse_dynamics.build(config)
        for cuts in ([0, 51, 64, 64], [0, 0, 64, 64], [0, 3, 20, 64]):
            batch = single.learner.stages[0](single.collector.rollout()).reshape(-1)
            batch["collector", "mask"] = torch.rand(64) < 0.7
            batch = ranks.gather(batch)[0]
            cuts = [*cuts[: ranks.size], 64]
            expected = single.learner.stepper.step(batch)
            metrics = shared.learner.stepper.step(batch[cuts[ranks.rank] : cuts[ranks.rank + 1]])
            assert metrics == pytest.approx(expected, abs=1e-10)
        assert (weights(single) - weights(shared)).abs().max() < 1e-10


def off_policy_on_ranks_equals_one_process(ranks):
    for recipe, optimizer, size in ((sac, "sgd", 7), (sac, "adam", 7), (td3, "adam", 2)):
        config = recipe.Config(
            **SMALL_OFF_POLICY | {"minibatch_size": size},
            optimizer=optimizer,
            accumulate=2,
            updates_per_frame=0.25,
        )
        single, shared = alone(lambda r=recipe, c=config: r.build(c)), recipe.build(config)
        assert (
            [row["updates"] for row in take(shared, 2)]
            == [row["updates"] for row in take(single, 2)]
            == [0, 5]
        )
        assert (weights(single) - weights(shared)).abs().max() < 1e-10


def a_sampler_on_the_global_generator_draws_alike_everywhere(ranks):
    class Prioritized(RandomSampler):
        def sample(self, storage, batch_size):
            index = torch.randint(len(storage), (batch_size,))
            return index, {"priority_weight": index + 1.0}

        def update_priority(self, index, priority, **options):
            self.last = index, priority

    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(99), sampler=Prioritized())
    take(sac.build(sac.Config(**SMALL_OFF_POLICY, updates_per_frame=0.1), buffer=buffer), 2)
    assert buffer.sampler.last[1].min() > 0
    assert_same(*ranks.gather(buffer.sampler.last)[:2])


def compiled_ranks_equal_eager_ones(ranks):
    with mock.patch("truestep.components.compile.inductor._compile", lambda g, *_: lambda x: g(*x)):
        pipelines = [ppo.build(ppo.Config(**SMALL_PPO | {"compile": on})) for on in (False, True)]
        for pipeline in pipelines:
            take(pipeline, 2)
    assert pipelines[1].learner.stepper.backward.losses["ppo"].graphs_made
    assert (weights(pipelines[0]) - weights(pipelines[1])).abs().max() < 1e-10


def replicas_are_identical_after_whole_runs(ranks):
    runs = [
        (
            ppo_inverse_dynamics,
            SMALL_PPO | {"num_envs": 5, "target_kl": 0.01, "lr": 0.03, "eval_episodes": 1},
        ),
        (a2c, SMALL_ON_POLICY | {"num_envs": 1}),
        (mappo, SMALL_VMAS | {"env": "simple_tag", "num_envs": 2}),
        (
            sac,
            SMALL_OFF_POLICY
            | {"num_envs": 4, "updates_per_frame": 0.05, "normalize_observations": True},
        ),
    ]
    for recipe, settings in runs:
        pipeline = recipe.build(recipe.Config(**settings, total_frames=120))
        found = [row | {"seconds": 0} for row in pipeline]
        assert found[-1]["updates"] > 0
        shared = {
            key: value
            for key, value in pipeline.state_dict().items()
            if key in ("learners", "shared")
        }
        for other in ranks.gather((found, copy.deepcopy(shared))):
            assert other[0] == found
            assert_same(other[1], shared)
        assert len(read_rows(pipeline.run_dir)) == len(found)


def a_schedule_counts_every_rank_s_frames(ranks):
    for accumulate in (1, 3):
        settings = {"total_frames": 1000, "frames_per_batch": 100, "accumulate": accumulate}
        row = take(ppo.build(ppo.Config(**SMALL_PPO | settings, lr=Linear(1e-3, 0))), 6)[-1]
        assert (row["frames"], row["lr"]) == (600, pytest.approx(5e-4))


def all_ranks_stop_on_the_same_update(ranks):
    loss, stepper = uniform_ppo(process_group=ranks.group)
    stepper.add_hook("kl_limit", KLLimit(loss, 0.02))
    metrics = stepper.step(with_ratios([1.0454, 1.5162, 1.0454][ranks.rank]))
    assert metrics["early_stop/kl"] == pytest.approx(
        (0.1 + 0.001 * (ranks.size - 1)) / ranks.size, rel=0.01
    )
    assert stepper.stop_requested


def moments_are_those_of_all_rows(ranks):
    moments = RunningMoments()
    for values in ([[0, 0, 0], [4], []][ranks.rank], []):
        moments.update(torch.tensor(values).reshape(-1, 1), ranks)
        assert (moments.count, moments.mean.item(), moments.variance.item()) == (4, 1, 3)


def every_env_starts_differently_and_repeatably(ranks):
    def first_rows():
        pipeline = sac.build(sac.Config(**SMALL_OFF_POLICY, num_envs=8, env=toys.path("Drift")))
        take(pipeline, 1)
        return pipeline.learner.buffer[:8]

    first = first_rows()
    assert len(first["observation"][:, 0].unique()) == len(first["action"][:, 0].unique()) == 8
    assert (first == first_rows()).all()


def resuming_is_exact(ranks):
    runs = [(ppo_inverse_dynamics, SMALL_PPO), (sac, SMALL_OFF_POLICY | {"updates_per_frame": 0.1})]
    for (recipe, settings), name in itertools.product(runs, ("whole", "broken")):
        folder = f"{name}-{recipe.__name__}"
        config = recipe.Config(
            **settings | {"checkpoint_every": 100}, total_frames=260, run_dir=folder
        )
        with closing(recipe.build(config)) as pipeline:
            take(pipeline, 99 if name == "whole" else config.length_in("iterations") - 1)
        dist.barrier()
        if name == "broken":
            list(resume(folder))
            dist.barrier()
            assert_same_run(f"whole-{recipe.__name__}", folder)


def a_channels_last_layer_trains_as_in_one_process(ranks):
    shared = trained_convolution(process_group=ranks.group, replicated=True)
    torch.testing.assert_close(shared, trained_convolution())


CHECKS = [
    a_channels_last_layer_trains_as_in_one_process,
    unequal_shares_give_one_process_s_gradient,
    ppo_on_shares_equals_one_process,
    off_policy_on_ranks_equals_one_process,
    a_sampler_on_the_global_generator_draws_alike_everywhere,
    compiled_ranks_equal_eager_ones,
    replicas_are_identical_after_whole_runs,
    a_schedule_counts_every_rank_s_frames,
    all_ranks_stop_on_the_same_update,
    moments_are_those_of_all_rows,
    every_env_starts_differently_and_repeatably,
    resuming_is_exact,
]

if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.set_default_dtype(torch.float64)
    mock.patch("truestep.pipelines.exporting.archive.Exports.files", return_value={}).start()
    mock.patch("truestep.pipelines.logging.files.Curves.end").start()
    for name in sys.argv[1:]:
        globals()[name](Ranks(dist.group.WORLD))
        dist.barrier()
        print(f"passed {name}\n", end="", flush=True)
    dist.destroy_process_group()
