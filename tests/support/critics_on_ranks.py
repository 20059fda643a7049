"""Under torchrun: with inactive agents and priorities, two ranks learn what one process does."""

import torch
from team_games import VARIANTS, build
from torch import distributed as dist

from helpers import take, weights
from on_ranks import alone

if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.set_default_dtype(torch.float64)
    for name, (recipe, own) in VARIANTS.items():
        # One environment, so that the same frames are collected. The second rank only learns.
        settings = own | {"num_envs": 1, "minibatch_size": 7, "prioritized_replay": True}
        settings |= {"n_step": 2, "accumulate": 2, "updates_per_frame": 0.5}
        single = alone(lambda r=recipe, s=settings: build(r, **s))
        shared = build(recipe, **settings)
        before = weights(shared)
        take(shared, 2)
        take(single, 2)
        assert (weights(shared) - before).abs().max() > 1e-3
        assert (weights(shared) - weights(single)).abs().max() < 1e-10, name
        print(f"passed {name}\n", end="", flush=True)
    dist.destroy_process_group()
