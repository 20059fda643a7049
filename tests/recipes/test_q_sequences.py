"""Q-learning from a buffer of sequences."""

import pytest
import torch
from q_games import SMALL_Q, Cue, Forbidding

from truestep.components import SetupError
from truestep.recipes import dqn, qmix

from helpers import take

SEQUENCES = SMALL_Q | {"sequence_length": 6, "memory_size": 3, "gamma": 0.9, "tau": 0.3}


@pytest.mark.parametrize("td_lambda", [None, 0.7])
@pytest.mark.parametrize("memory", ["gru", "lstm"])
def test_the_loss_equals_a_plain_loop_over_each_sequence(memory, td_lambda, float64):
    config = dqn.Config(**SEQUENCES, memory=memory, td_lambda=td_lambda, lr=0.05)
    pipeline = dqn.build(config, env=Forbidding)
    take(pipeline, 4)
    learner = pipeline.learner
    actor, loss, rows = learner.actor, learner.stepper.terms["dqn"].loss, learner.buffer[:]
    assert rows["next", "terminated"].any()
    assert (rows["next", "done"] & ~rows["next", "terminated"]).any()

    def values_along(row):
        state, now, then = row["memory"][None], [], []
        for step in range(6):
            values, kept = actor.values_and_state(
                {"observation": row["observation"][step, None], "memory": state}
            )
            following = {"observation": row["next", "observation"][step, None]} | kept["next"]
            now.append(values[0]), then.append(actor.values_and_state(following)[0][0])
            state = kept["next"]["memory"] * ~row["next", "done"][step]
        return now, then

    errors = []
    for row in rows:
        now, then = values_along(row)
        with loss.target_network_params.to_module(loss.network, preserve_module_state=False):
            of_target = values_along(row)[1]
        later = None
        for step in reversed(range(6)):
            best = then[step].masked_fill(~row["next", "action_mask"][step], -torch.inf).argmax()
            future = of_target[step][best] * ~row["next", "terminated"][step, 0]
            if td_lambda and later is not None and not row["next", "done"][step]:
                future = (1 - td_lambda) * future + td_lambda * later
            later = row["next", "reward"][step, 0] + 0.9 * future
            errors.append((now[step][row["action"][step] - 5] - later) ** 2)
    assert abs(loss(rows)["loss"] - torch.stack(errors).mean()) < 1e-10


def test_a_row_begins_with_the_state_that_acting_had():
    pipeline = dqn.build(dqn.Config(**SEQUENCES, memory="gru", lr=0.0), env=Forbidding)
    take(pipeline, 3)
    actor, rows = pipeline.learner.actor, pipeline.learner.buffer[:]
    first, second = rows[:4], rows[4:8]
    features = actor.encoder(first["observation"])
    states = actor.memory.states_after(features, first["memory"], first["episode_start"])
    assert second["memory"].any()
    torch.testing.assert_close(second["memory"], states[:, -1] * ~first["next", "done"][:, -1])


def test_sizes_are_in_frames_and_n_step_is_refused():
    pipeline = dqn.build(dqn.Config(**SEQUENCES, td_lambda=0.5, buffer_size=60))
    assert (pipeline.learner.buffer.storage.max_size, pipeline.learner.minibatch_size) == (10, 2)
    with pytest.raises(SetupError, match="n_step cannot go with memory"):
        dqn.build(dqn.Config(**SEQUENCES, td_lambda=0.5, n_step=3))
    assert qmix.Config(memory="gru").resolved().n_step == 1  # The preset has 3.


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_qmix_recalls_a_cue_only_with_memory(seed, no_export):
    settings = {"num_envs": 8, "total_frames": 4000, "frames_per_iteration": 400, "seed": seed}
    settings |= {"warmup_frames": 400, "updates_per_frame": 0.2, "epsilon": 0.5, "tau": 0.05}
    settings |= {"lr": 3e-3, "eval_episodes": 200, "eval_every": 0, "hidden_sizes": [32]}
    recalls = qmix.Config(**settings, memory="gru", sequence_length=6, td_lambda=0.6)
    assert qmix.build(recalls, env=Cue).run()["agents/eval/return"] == 1
    assert abs(qmix.build(qmix.Config(**settings), env=Cue).run()["agents/eval/return"] - 0.5) < 0.1
