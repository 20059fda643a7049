"""JaxMARL's own feed-forward IPPO, unchanged, from the checkout that JAXMARL names."""

import itertools
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import yaml

from turns import WORKLOAD, Turns

if "JAXMARL" not in os.environ:
    sys.exit("Clone JaxMARL, and name its folder in the JAXMARL environment variable.")
checkout = Path(os.environ["JAXMARL"])
sys.path[:0] = [str(checkout), str(checkout / "baselines" / "IPPO")]

# The baseline logs once for each batch, which is where it takes its turns. W&B is never loaded.
turns, batches = Turns(), itertools.count(1)
sys.modules["wandb"] = SimpleNamespace(log=lambda _: turns(next(batches) * WORKLOAD["batch"]))

from ippo_ff_mpe import make_train  # noqa: E402

config = yaml.safe_load((checkout / "baselines/IPPO/config/ippo_ff_mpe.yaml").read_text())
config |= {"NUM_ENVS": WORKLOAD["envs"], "TOTAL_TIMESTEPS": 10**8}
jax.block_until_ready(jax.jit(make_train(config))(jax.random.PRNGKey(0)))
