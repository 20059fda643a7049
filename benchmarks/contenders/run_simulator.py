"""The environments with random actions and no learning, which nothing can beat."""

import contextlib
import io
import itertools

import gymnasium

from turns import WORKLOAD, Turns

turns = Turns()
if WORKLOAD["algorithm"] == "mappo":
    with contextlib.redirect_stderr(io.StringIO()):
        import vmas

    env = vmas.make_env(WORKLOAD["env"], WORKLOAD["envs"], **WORKLOAD.get("kwargs", {}))
    actions = [list(env.get_random_actions()) for _ in range(100)]
else:
    env = gymnasium.make_vec(WORKLOAD["env"], WORKLOAD["envs"], vectorization_mode="sync")
    actions = [env.action_space.sample() for _ in range(100)]
for batches in itertools.count(1):
    if batches == 1 or WORKLOAD["algorithm"] == "mappo":
        env.reset()
    for action in actions:
        env.step(action)
    turns(batches * len(actions) * WORKLOAD["envs"])
