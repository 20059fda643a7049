"""What each rank of a torchrun job checks about learning from sequences."""

from unittest import mock

import memory_toys
import torch
from memory_toys import ATTENTION, RAGGED, TEAM, built, staged

from truestep.components.ranks import Ranks
from truestep.recipes import mappo, ppo

from helpers import take, weights

WANDER = RAGGED | {"env": memory_toys.path("Wander")}


def unequal_shares_of_two_batches_give_one_process_s_weights(recipe, settings):
    settings = settings | {"optimizer": "sgd", "lr": 0.1, "inverse_dynamics_weight": 0.1}
    with mock.patch("truestep.pipelines.training.run._join_job", return_value=Ranks()):
        single = recipe.build(recipe.Config(**settings))
    shared = recipe.build(recipe.Config(**settings | {"micro_batch_size": 8}))
    share = shared.ranks.share(3)
    for _ in range(2):
        batch = shared.ranks.gather(single.collector.rollout())[0]
        for pipeline, own in ((single, batch), (shared, batch[share.start : share.stop])):
            rows = staged(pipeline.learner, own)
            pipeline.learner.stepper.step(rows)
            pipeline.learner.update_normalizers(rows, pipeline.ranks)
    assert shared.learner.stepper.updates == 2
    assert (weights(single) - weights(shared)).abs().max() < 1e-10


def a_rank_without_environments_keeps_in_step():
    with built(ppo, WANDER | {"num_envs": 1, "epochs": 1}) as pipeline:
        take(pipeline, 2)
        assert torch.equal(*pipeline.ranks.gather(weights(pipeline)))


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    unequal_shares_of_two_batches_give_one_process_s_weights(ppo, WANDER | {"memory": "lstm"})
    unequal_shares_of_two_batches_give_one_process_s_weights(mappo, TEAM | ATTENTION)
    a_rank_without_environments_keeps_in_step()
    print("passed")
