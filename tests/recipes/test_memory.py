"""Policies with memory, from collection to resuming."""

import contextlib
import re

import memory_toys
import pytest
import torch
from memory_toys import ATTENTION, RAGGED, TEAM, built, gradient, staged
from torch import nn
from torchrl.modules import GRUModule

from truestep.components import SetupError
from truestep.pipelines import resume
from truestep.recipes import a2c, ippo, mappo, ppo

import pettingzoo_envs
from helpers import SUPPORT, assert_same_run, quick_only, run_process, take, torchrun, weights

pytestmark = pytest.mark.usefixtures("no_export")

WANDER = RAGGED | {"env": memory_toys.path("Wander")}
CASES = {
    "masks": (ppo, WANDER | {"inverse_dynamics_weight": 0.1, "target_kl": 10.0}),
    "shared encoder": (a2c, WANDER | {"memory": "lstm", "share_encoder": True}),
    "team": (mappo, TEAM | {"inactive_rewards": "count"}),
    "separate": (mappo, TEAM | {"memory": "lstm", "share_parameters": False}),
    "independent": (ippo, TEAM | {"inverse_dynamics_weight": 0.1}),
    "attention": (mappo, TEAM | ATTENTION | {"inverse_dynamics_weight": 0.1}),
    "joining": (mappo, RAGGED | ATTENTION | {"env": pettingzoo_envs.path("Doors")}),
}


@pytest.mark.parametrize("case", CASES)
def test_training_sees_the_ratios_and_values_of_acting_also_from_mid_episode(case):
    with built(*CASES[case]) as pipeline:
        learner = next(iter(pipeline.learners.values()))
        staged(learner, pipeline.collector.rollout())
        rows = staged(learner, pipeline.collector.rollout())
    valid = rows["collector", "mask"]
    assert rows["memory"][::3].any() and rows["critic_memory"][::3].any()
    assert rows["episode_start"].any()
    assert (~rows["padding"]).sum() == 30
    ratios = (
        learner.actor.get_dist(rows).log_prob(rows["action_sample"]) - rows["action_log_prob"]
    ).exp()
    assert (ratios[valid] - 1).abs().max() < 1e-5
    values = learner.critic(rows.copy())["state_value"]
    torch.testing.assert_close(values[valid], rows["state_value"][valid])


def test_a_time_limit_bootstraps_from_the_final_observation_with_its_own_episode_s_state(float64):
    plain = {"standardize_advantages": "none", "normalize_rewards": False, "gae_lambda": 0.0}
    settings = RAGGED | plain | {"env": "Pendulum-v1", "max_episode_steps": 13, "gamma": 0.9}
    with built(ppo, settings | {"sequence_length": 10, "micro_batch_size": 9}) as pipeline:
        batches = [pipeline.collector.rollout() for _ in range(2)]
        rows = [staged(pipeline.learner, batch) for batch in batches][1]
    critic, frames = pipeline.learner.critic, torch.cat(batches, 1)

    def value_after(*observations):
        state = None
        for observation in observations:
            state = critic.memory.cells[0](critic.encoder(observation), state)
        return critic.head(state)

    assert frames["next", "truncated"][:, 12].all()
    seen = frames["observation"].unbind(1)
    final = value_after(*seen[:13], frames["next", "observation"][:, 12])
    expected = frames["next", "reward"][:, 12] + 0.9 * final
    torch.testing.assert_close(rows["value_target"][:, 2], expected, rtol=0, atol=1e-12)
    torch.testing.assert_close(rows["state_value"][:, 4], value_after(*seen[13:15]))


@pytest.mark.parametrize("case", ["shared encoder", "independent", "attention"])
def test_nothing_of_one_episode_changes_a_gradient_in_the_next(case, float64):
    recipe, settings = CASES[case]
    with built(recipe, settings | {"sequence_length": 10}) as pipeline:
        learner = pipeline.learner
        rows = staged(learner, pipeline.collector.rollout())
    loss = next(iter(learner.stepper.terms.values())).loss
    later = rows["episode_start"].cumsum(1) > 0
    assert later.any()
    rows["collector", "mask"] = later

    def gradient_now():
        outputs = loss(rows.copy())
        return gradient(loss, outputs["loss_objective"] + outputs["loss_critic"])

    before = gradient_now()
    rows["observation"][~later] += 0.3
    rows["memory"] += 1
    rows["critic_memory"] += 1
    assert torch.equal(gradient_now(), before)
    rows["episode_start"][:] = False
    assert not torch.allclose(gradient_now(), before)


@pytest.mark.parametrize("case", quick_only(CASES, "masks", "shared encoder", "team"))
def test_an_update_does_not_depend_on_how_its_sequences_are_split(case, float64):
    recipe, settings = CASES[case]
    settings = settings | {"optimizer": "sgd", "lr": 0.1} | ({} if recipe is a2c else {"epochs": 1})
    split = {"minibatch_size": 16, "micro_batch_size": 13}
    results = []
    for changes in ({"minibatch_size": 36}, split | ({} if recipe is a2c else {"accumulate": 3})):
        with built(recipe, settings | changes) as pipeline:
            results.append(weights(pipeline))
            take(pipeline, 2)
            results.append(weights(pipeline))
            assert pipeline.learner.stepper.updates == 2
    start, whole, _, in_pieces = results
    assert (whole - start).abs().max() > 1e-3
    assert (whole - in_pieces).abs().max() < 1e-10


@pytest.mark.parametrize("case", ["masks", "team", "attention"])
def test_padding_counts_in_no_loss_and_no_statistic(case, float64):
    """A sequence of 13 steps holds the same 10 frames as one of 10, and three of padding."""
    recipe, settings = CASES[case]
    results = []
    for length in (10, 13):
        with built(recipe, settings | {"sequence_length": 10, "epochs": 2}) as pipeline:
            pipeline.learner.stages[-1].length = length
            row = take(pipeline, 1)[0]
            metrics = {key: row[key] for key in row if re.search("loss|kl|ratio|clip|entropy", key)}
            moments = [
                one.normalizer.moments.state_dict() for one in pipeline.learner.preprocessors()
            ]
            results.append([weights(pipeline), metrics, *moments])
    torch.testing.assert_close(*results, rtol=0, atol=1e-10)


@pytest.mark.parametrize("case", quick_only(["masks", "attention"], "masks"))
def test_a_run_resumes_exactly_in_mid_episode(case):
    recipe, settings = CASES[case]
    settings = settings | {"total_frames": 90, "checkpoint_every": 30, "epochs": 1}
    settings |= {"replay_episodes": True} if recipe is ppo else {}
    with built(recipe, settings | {"run_dir": "whole"}) as pipeline:
        take(pipeline, 3)
    with built(recipe, settings | {"run_dir": "broken"}) as pipeline:
        take(pipeline, 1)
    take(resume("broken"), 2)
    assert_same_run("whole", "broken")


def test_fresh_episodes_begin_with_blank_memories():
    settings = RAGGED | {"total_frames": 30, "epochs": 1, "run_dir": "run"}
    with built(ppo, settings) as pipeline:
        take(pipeline, 1)
    pipeline = resume("run", total_frames=60, num_envs=2)
    rows = staged(pipeline.learner, pipeline.collector.rollout())
    pipeline.close()
    assert not rows["memory"][0].any() and not rows["critic_memory"][0].any()


def test_a_schedule_in_updates_lasts_as_long_as_the_run():
    falling = {"kind": "linear", "start": 1e-3, "end": 0, "clock": "updates"}
    settings = RAGGED | {"minibatch_size": 9, "epochs": 2, "total_frames": 30, "lr": falling}
    with built(ppo, settings) as pipeline:
        assert take(pipeline, 1)[0]["updates"] == pipeline.config.lr.duration == 10


def test_a_schedule_that_a_user_s_cell_makes_too_short_is_refused():
    falling = {"kind": "linear", "start": 1e-3, "end": 0, "clock": "updates"}
    settings = RAGGED | {"minibatch_size": 9, "epochs": 2, "total_frames": 30, "memory": None}
    with pytest.raises(SetupError, match="lr lasts 8 updates, but with memory= the run makes 10"):
        ppo.build(ppo.Config(**settings | {"lr": falling}), memory=nn.GRUCell(8, 5))
    settings |= {"lr": falling | {"duration": 10}}
    with built(ppo, settings, memory=nn.GRUCell(8, 5)) as pipeline:
        assert take(pipeline, 1)[0]["updates"] == 10


@pytest.mark.parametrize(("length", "is_told"), [(10, False), (11, True), (16, False)])
def test_a_chosen_length_that_no_rollout_has_is_reported(length, is_told, caplog):
    ppo.build(ppo.Config(**RAGGED | {"sequence_length": length})).close()
    assert ("a rollout has only 10 steps" in caplog.text) == is_told


def test_a_video_shows_the_episode_that_evaluation_plays():
    """It is collected one step at a time, so the state has to outlive each batch."""
    settings = RAGGED | {"env": memory_toys.path("Filmed"), "max_episode_steps": 6}
    with built(ppo, settings) as pipeline, pipeline.make_evaluator(1, render=True) as evaluator:
        pictures = []
        filmed = evaluator(pipeline.policy, 1, on_frame=pictures.append)[""]
    actor, expected = pipeline.learner.actor, 0.0
    inputs = {"observation": torch.ones(1, 1), **actor.initial_state(1)}
    for _ in range(6):
        acted = actor.act(inputs, deterministic=True)
        inputs, expected = inputs | acted["next"], expected + acted["action"].item()
    assert len(pictures) == 5
    assert filmed[0] == pytest.approx(expected, rel=1e-5)


def test_a_user_s_module_is_the_actor_s_memory_and_a_copy_is_the_critic_s():
    module = GRUModule(input_size=8, hidden_size=6, in_key="features", out_key="output")
    before = module.gru.weight_hh_l0.clone()
    with built(ppo, WANDER | {"memory": None, "memory_size": 64}, memory=module) as pipeline:
        take(pipeline, 1)
    own = pipeline.learner.critic.memory.cells[0].layers.weight_hh_l0
    assert not torch.equal(module.gru.weight_hh_l0, before)
    assert not torch.equal(own, before) and not torch.equal(own, module.gru.weight_hh_l0)


@pytest.mark.parametrize("batch_first", [False, True])
def test_an_encoder_that_takes_the_batch_for_time_is_refused(batch_first):
    class OverStack(nn.Module):
        def __init__(self, space):
            super().__init__()
            self.layer = nn.GRU(4, 8, batch_first=batch_first)

        def forward(self, stack):
            return self.layer(stack.unflatten(-1, (2, 4)))[0][:, -1]

    refusal = pytest.raises(SetupError, match="GRU runs along the batch")
    with contextlib.nullcontext() if batch_first else refusal:
        ppo.build(ppo.Config(**RAGGED | {"frame_stack": 2}), encoder=OverStack).close()


def test_a_user_s_encoder_gets_one_batch_dimension():
    def encoder(space):
        return nn.Sequential(nn.Conv2d(*space.shape[:1], 2, 3), nn.Flatten())

    with built(
        ppo, RAGGED | {"env": memory_toys.path("Pictures"), "epochs": 1}, encoder=encoder
    ) as pipeline:
        assert take(pipeline, 1)[0]["ppo/max_ratio"] == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"critic": lambda space: nn.Linear(3, 1)}, "gives the value itself"),
        ({"critic": nn.Sequential(nn.Linear(3, 4), nn.LSTM(4, 4))}, "LSTM gets no state.*memory="),
        ({"actor": lambda spaces: None}, "memory cannot be added to an actor of your own"),
    ],
)
def test_parts_that_leave_no_place_for_memory_are_refused(parts, message):
    with pytest.raises(SetupError, match=message):
        ppo.build(ppo.Config(**WANDER), **parts)


def test_a_cell_as_the_encoder_is_refused():
    with pytest.raises(SetupError, match=r"GRUCell gets no state.*memory="):
        ppo.build(ppo.Config(**WANDER | {"memory": None}), encoder=nn.GRUCell(3, 4))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["shared encoder", "attention"])
def test_compiled_graphs_train_as_the_plain_code_does(case, float64, without_inductor, caplog):
    recipe, settings = CASES[case]
    settings = settings | {"sequence_length": 2, "minibatch_size": 10}
    results = []
    for compile in (False, True):
        with built(
            recipe,
            settings
            | {"compile": compile, "accumulate": 1}
            | ({} if recipe is a2c else {"epochs": 1}),
        ) as pipeline:
            take(pipeline, 2)
            results.append(weights(pipeline))
    stepper = pipeline.learner.stepper
    assert stepper.graphs or all(loss.graphs_made for loss in stepper.backward.losses.values())
    assert not re.search("(acts|' runs) without compilation", caplog.text)
    assert (results[0] - results[1]).abs().max() < 1e-8


@pytest.mark.slow
def test_two_ranks_update_as_one_process_does():
    job = run_process(*torchrun(2, SUPPORT / "memory_on_ranks.py"))
    assert job.stdout.count("passed") == 2, job.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("memory", "low", "high"), [("gru", 1, 1), (None, 0.3, 0.7)])
def test_only_memory_recalls_a_cue(memory, low, high):
    settings = {"env": memory_toys.path("Recall"), "total_frames": 3072, "lr": 3e-3, "epochs": 4}
    sizes = {"frames_per_batch": 256, "hidden_sizes": (16,), "eval_episodes": 0}
    with built(ppo, settings | sizes | {"memory": memory}) as pipeline:
        take(pipeline, 11)
        assert low <= pipeline.evaluate(100)[""].mean() <= high
