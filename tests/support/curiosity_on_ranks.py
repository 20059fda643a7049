"""What each rank of a torchrun job checks about curiosity."""

import torch
from memory_on_ranks import WANDER, unequal_shares_of_two_batches_give_one_process_s_weights
from memory_toys import TEAM, built

from truestep.recipes import mappo, ppo

from helpers import take, weights

if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    for recipe, settings, kind in ((ppo, WANDER, "icm"), (mappo, TEAM, "e3b")):
        curious = settings | {"curiosity": kind, "curiosity_weight": 1.0}
        unequal_shares_of_two_batches_give_one_process_s_weights(recipe, curious)
    with built(ppo, WANDER | {"curiosity": "e3b", "num_envs": 1, "epochs": 1}) as pipeline:
        take(pipeline, 2)  # The second rank has no environment.
        assert torch.equal(*pipeline.ranks.gather(weights(pipeline)))
    print("passed")
