"""Callbacks, ending a run early, and the critic's own rate."""

from contextlib import closing
from pathlib import Path

import pytest
import torch
from torch import nn

from truestep.components import EnvError, Linear, SetupError
from truestep.pipelines import resume
from truestep.pipelines.runs.checkpoints import find_checkpoint
from truestep.pipelines.runs.run_folder import RunFolder
from truestep.recipes import ppo, sac

from helpers import SMALL_OFF_POLICY, SMALL_PPO, assert_same_run, read_rows, start, take, weights

EVALUATED = {"eval_episodes": 2, "max_episode_steps": 8}


def saved_iteration(run="run"):
    return find_checkpoint(Path(run))["progress"]["iterations"]


def test_a_callback_s_numbers_are_logged_and_true_finishes_the_run(no_export):
    def callback(row):
        row["twice"] = torch.tensor(2 * row["iteration"])
        return row["iteration"] == 1

    pipeline = start(**EVALUATED)
    pipeline.add_callback(callback)
    pipeline.run()
    (row,) = read_rows("run")
    assert (row["twice"], row["eval/return"]) == (2, 8)
    assert (saved_iteration(), RunFolder("run").status()) == (1, "finished")


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (lambda row: row.update(note="text"), "only numbers are logged"),
        (lambda row: row.update(frames=0), "cannot set the entry 'frames'"),
        (lambda row: row | {"more": 1}, "returned a dict"),
        (lambda row: 1 / 0, "division by zero"),
    ],
)
def test_a_failing_callback_loses_nothing(callback, message):
    pipeline = start()
    pipeline.add_callback(callback)
    with pytest.raises((SetupError, ZeroDivisionError), match=message):
        next(pipeline)
    assert saved_iteration() == 1
    assert read_rows("run")[0]["frames"] == 64


def test_finish_in_a_callback_waits_for_the_row(no_export):
    pipeline = start()
    pipeline.add_callback(lambda row: pipeline.finish() if row["iteration"] == 3 else None)
    assert len(list(pipeline)) == len(read_rows("run")) == saved_iteration() == 3


def test_leaving_a_with_block_saves_and_the_run_can_go_on_exactly(no_export):
    start("whole").run()
    with start() as pipeline:
        take(pipeline, 3)
    assert (saved_iteration(), RunFolder("run").status()) == (3, "finished")
    resume("run").run()
    assert_same_run("whole", "run")


def test_leaving_with_an_error_or_before_the_start_saves_nothing():
    with pytest.raises(KeyError), start() as pipeline:
        take(pipeline, 3)
        raise KeyError
    assert (saved_iteration(), RunFolder("run").status()) == (2, "running")
    with start("unused"):
        pass
    assert not Path("unused").exists()


def test_stop_at_return_ends_at_the_first_evaluation_that_reaches_it(no_export):
    start(**EVALUATED, stop_at_return=8).run()
    assert saved_iteration() == 3
    assert resume("run").run() == {}
    assert resume("run", stop_at_return=9).run()["iteration"] == 6
    with pytest.raises(SetupError, match="stop_at_return needs evaluations"):
        start("other", stop_at_return=8)


def test_a_start_that_failed_leaves_its_folder_free(no_export, monkeypatch):
    def fail(*args):
        raise EnvError("broken")

    with monkeypatch.context() as patch, pytest.raises(EnvError):
        patch.setattr("truestep.components.GymEnvs.advance_arrays", fail)
        start(lr=0.5).run()
    start(lr=0.25, total_frames=64).run()
    assert RunFolder("run").settings()["lr"] == 0.25
    assert '"changes": []' in Path("run/run.json").read_text()
    with pytest.raises(SetupError, match="already holds a run"):
        start().run()


def changes_in_one_iteration(pipeline):
    networks = pipeline.learner.actor, pipeline.learner.critic
    before = [nn.utils.parameters_to_vector(one.parameters()).detach() for one in networks]
    with closing(pipeline):
        row = next(pipeline)
    after = [nn.utils.parameters_to_vector(one.parameters()).detach() for one in networks]
    return row, *(new - old for new, old in zip(after, before, strict=True))


def test_critic_lr_scales_the_critic_s_step_alone(float64):
    one_step = {"optimizer": "sgd", "epochs": 1, "minibatch_size": 64, "lr": 0.1}
    _, actor, critic = changes_in_one_iteration(start("same", **one_step))
    row, own_actor, own_critic = changes_in_one_iteration(start(**one_step, critic_lr=0.3))
    torch.testing.assert_close(own_actor, actor)
    torch.testing.assert_close(own_critic, 3 * critic)
    assert (row["lr"], row["critic_lr"]) == pytest.approx((0.1, 0.3))


def test_a_scheduled_critic_lr_resumes_exactly(no_export):
    schedule = Linear(1e-2, 0.0, clock="iterations")
    whole = start("whole", critic_lr=schedule, share_encoder=True)
    assert whole.run()["critic_lr"] == pytest.approx(1e-2 / 6)
    with closing(start(critic_lr=schedule, share_encoder=True)) as pipeline:
        take(pipeline, 3)
    with pytest.raises(SetupError, match="cannot gain or lose it"):
        resume("run", critic_lr=None)
    resumed = resume("run")
    resumed.run()
    assert torch.equal(weights(resumed), weights(whole))


def test_every_optimizer_s_rate_is_logged():
    config = sac.Config(**SMALL_OFF_POLICY, lr=1e-3, critic_lr=4e-3)
    with closing(sac.build(config)) as pipeline:
        row = take(pipeline, 2)[-1]
    rates = [row[f"lr/{name}"] for name in ("actor", "critic", "alpha")]
    assert rates == pytest.approx([1e-3, 4e-3, 1e-3])


def test_a_missing_logger_is_refused_at_the_start(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(SetupError, match="needs the 'wandb' extra"):
        ppo.build(ppo.Config(**SMALL_PPO, loggers=["wandb"]))
