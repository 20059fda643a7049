"""Under torchrun: ranks that share each sample end where one process does."""

from unittest import mock

import torch
from q_games import SMALL_Q, Forbidding
from torch import distributed as dist

from truestep.components.ranks import Ranks
from truestep.recipes import dqn, iql, qmix, vdn

import scenarios
from helpers import take, weights

SHARED = SMALL_Q | {"num_envs": 1, "prioritized_replay": True, "n_step": 2, "accumulate": 2}
TEAM = {"env": scenarios.path("Gather"), "env_kwargs": {"drop_at": 2}, "max_episode_steps": 5}

if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.set_default_dtype(torch.float64)
    for recipe, size in ((dqn, 7), (dqn, 1), (qmix, 7), (vdn, 7), (iql, 7)):
        own, parts = ({}, {"env": Forbidding}) if recipe is dqn else (TEAM, {})
        config = recipe.Config(**SHARED | own | {"minibatch_size": size})
        with mock.patch("truestep.pipelines.training.run._join_job", return_value=Ranks()):
            single = recipe.build(config, **parts)
        shared = recipe.build(config, **parts)
        assert take(single, 3)[-1]["updates"] == take(shared, 3)[-1]["updates"] == 8
        assert (weights(single) - weights(shared)).abs().max() < 1e-10
        first, second = (one.learner.buffer.sampler.priorities for one in (single, shared))
        assert len(first.unique()) > 5
        assert (first - second).abs().max() < 1e-10
    dist.destroy_process_group()
