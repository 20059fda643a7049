"""Curiosity and the shared pass of inverse dynamics, where they meet the other features."""

import copy
import dataclasses
from pathlib import Path
from types import SimpleNamespace

import memory_toys
import pytest
import torch
import torchrl_envs
from memory_toys import ATTENTION, RAGGED, TEAM, built, staged
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl import envs, modules

from truestep.components import (
    E3B,
    InverseDynamicsLoss,
    Linear,
    SetupError,
    Stepper,
    trainable_parameters,
)
from truestep.components.envs.reset_rows import mask_reset_rows
from truestep.pipelines import Learner, resume
from truestep.pipelines.stages import GroupView, flatten_time
from truestep.recipes import a2c, mappo, parts, ppo

import pettingzoo_envs
import toys
from helpers import (
    ROOT,
    SMALL_ON_POLICY,
    SMALL_PPO,
    SUPPORT,
    assert_same,
    assert_same_run,
    quick_only,
    run_process,
    start,
    take,
    torchrun,
    weights,
)

FLAT_TEAM = {name: value for name, value in TEAM.items() if "memory" not in name} | {"epochs": 2}
del FLAT_TEAM["sequence_length"]
CASES = {
    "ppo": (ppo, SMALL_PPO | {"curiosity": "e3b", "critic_lr": 0.01}),
    "a2c": (a2c, SMALL_ON_POLICY | {"curiosity": "icm", "env": "Pendulum-v1"}),
    "memory": (
        ppo,
        RAGGED | {"curiosity": "e3b", "env": memory_toys.path("Pictures"), "epochs": 2},
    ),
    "team": (mappo, TEAM | ATTENTION | {"curiosity": "e3b", "epochs": 2}),
    "unshared": (mappo, FLAT_TEAM | {"curiosity": "icm", "share_parameters": False}),
}


def trained(case, iterations=3, **changes):
    recipe, settings = CASES[case]
    with built(recipe, settings | changes) as pipeline:
        return pipeline, take(pipeline, iterations)


def policy(pipeline):
    networks = (pipeline.learner.actor, pipeline.learner.critic)
    return torch.cat([p.detach().flatten() for network in networks for p in network.parameters()])


def returns(rows):
    return [value for row in rows for key, value in row.items() if key.endswith("return")]


@pytest.mark.parametrize("case", quick_only(CASES, "ppo"))
def test_a_weight_of_0_gives_the_run_without_curiosity_bit_for_bit(case):
    plain, plain_rows = trained(case, curiosity=None)
    weightless, rows = trained(case, curiosity_weight=0)
    assert torch.equal(policy(plain), policy(weightless))
    assert returns(plain_rows) == returns(rows)
    assert not torch.equal(policy(plain), policy(trained(case)[0]))


def test_one_group_s_curiosity_leaves_another_s_first_weights_alone():
    settings = SMALL_PPO | {"env": pettingzoo_envs.path("Script")}
    curious = settings | {"groups": {"red": {"curiosity": "e3b"}}}
    with built(mappo, settings) as plain, built(mappo, curious) as mixed:
        has_it = {name: "curiosity" in one.stepper.terms for name, one in mixed.learners.items()}
        assert has_it == {"red": True, "blue": False}
        assert_same(*(run.learners["blue"].actor.state_dict() for run in (plain, mixed)))


def test_the_bonus_is_logged_apart_and_enters_no_return():
    weight = Linear(50.0, 0.0, duration=128)
    _, rows = trained(
        "ppo", curiosity_weight=weight, max_episode_steps=4, eval_episodes=1, eval_every=1
    )
    assert set(returns(rows)) == {4}
    assert [row["curiosity_weight"] for row in rows] == [50, 25, 0]
    assert all(row["curiosity/bonus"] > 0 for row in rows)


@pytest.mark.parametrize("case", quick_only(CASES, "team"))
def test_splitting_changes_nothing(case, float64):
    whole, _ = trained(case, minibatch_size=32, accumulate=1, inverse_dynamics_weight=0.1)
    split, _ = trained(
        case, minibatch_size=16, accumulate=2, micro_batch_size=5, inverse_dynamics_weight=0.1
    )
    assert (weights(whole) - weights(split)).abs().max() < 1e-10


@pytest.mark.parametrize("case", quick_only(CASES, "unshared"))
def test_a_restored_run_goes_on_exactly(case):
    recipe, settings = CASES[case]
    settings = settings | {"curiosity_weight": Linear(1.0, 0.0, duration=500)}
    settings["inverse_dynamics_weight"] = 0.1
    if case == "memory":
        settings["replay_episodes"] = True  # Its environment cannot be saved.
    with built(recipe, settings) as whole, built(recipe, settings) as restored:
        take(whole, 1)
        restored.load_state_dict(copy.deepcopy(whole.state_dict()))
        take(whole, 2)
        take(restored, 2)
    assert torch.equal(weights(whole), weights(restored))


@pytest.mark.slow
def test_a_run_resumes_from_its_folder_but_cannot_lose_its_curiosity():
    settings = {"curiosity": "e3b", "env": toys.path("SavedDrift")}
    start("whole", **settings).run()
    with start("broken", **settings) as pipeline:
        take(pipeline, 3)
        pipeline.close()
    with pytest.raises(SetupError, match="curiosity"):
        resume("broken", curiosity="icm")
    resume("broken").run()
    assert_same_run("whole", "broken")
    assert Path("broken/policy.pt2").exists()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["ppo", "a2c", "memory"])
def test_compiling_gives_the_same_run(case, float64, without_inductor, caplog):
    eager, compiled = trained(case)[0], trained(case, compile=True)[0]
    assert (weights(eager) - weights(compiled)).abs().max() < 1e-10
    assert "without compilation" not in caplog.text
    stepper = compiled.learner.stepper
    assert stepper.graphs or stepper.backward.losses["curiosity"].graphs_made


@pytest.mark.slow
def test_two_ranks_update_as_one_process_does():
    job = run_process(*torchrun(2, SUPPORT / "curiosity_on_ranks.py"))
    assert job.stdout.count("passed") == 2, job.stderr


def test_its_encoder_s_statistics_follow_the_observations():
    pipeline, _ = trained("ppo", iterations=1)
    encoders = (
        pipeline.learner.stepper.terms["curiosity"].loss.encoder,
        pipeline.learner.actor.encoder,
    )
    own, actors = (encoder.preprocessor.normalizer.moments for encoder in encoders)
    assert own is not actors
    assert torch.equal(own.state_dict(), actors.state_dict())


@pytest.mark.slow
def test_only_curiosity_crosses_an_empty_lake():
    lake = {"env": f"{ROOT}/benchmarks/sparse_tasks.py:EmptyLake", "env_kwargs": {"size": 10}}
    settings = lake | {"eval_episodes": 0, "num_envs": 16, "epochs": 4, "lr": 3e-3}

    def best(**changes):
        with built(ppo, settings | changes) as pipeline:
            return max(row["train/return"] for row in take(pipeline, 30))

    assert best() < 0.1
    assert best(curiosity="e3b") > 0.5


@pytest.mark.parametrize("kind", quick_only(["icm", "e3b"], "icm"))
def test_a_torchrl_actor_s_one_hot_actions_are_read_as_choices(kind):
    logits = TensorDictModule(nn.Linear(4, 2), ["observation"], ["logits"])
    actor = modules.ProbabilisticActor(
        logits, ["logits"], distribution_class=modules.OneHotCategorical, return_log_prob=True
    )
    settings = SMALL_PPO | {"curiosity": kind, "num_envs": 1, "frames_per_batch": 8}
    settings["minibatch_size"] = 8
    with built(ppo, settings, env=lambda: envs.GymEnv("CartPole-v1"), actor=actor) as pipeline:
        rows, loss = first_rows(pipeline), pipeline.learner.stepper.terms["curiosity"].loss
    logits = loss.head(torch.cat(loss.features(rows), -1))
    expected = nn.functional.cross_entropy(logits, rows["action"].float())
    torch.testing.assert_close(loss(rows)["loss_inverse_dynamics"], expected)


def test_a_step_that_only_resets_gets_no_bonus_and_leaves_nothing_behind():
    settings = SMALL_PPO | {"curiosity": "e3b", "num_envs": 1, "frames_per_batch": 32}
    with built(ppo, settings, env=torchrl_envs.counters) as pipeline:
        batch, stage = mask_reset_rows(pipeline.collector.rollout()), pipeline.learner.stages[0]
    # Every episode shows the same three steps, and a reset follows.
    gains = (stage(batch)["next", "reward"] - batch["next", "reward"]).view(8, 4)
    assert (gains == gains[0]).all()
    assert gains[0].bool().tolist() == [True, True, True, False]


def test_a_recipe_of_one_s_own_gets_the_stage_whatever_its_stages_are():
    with built(ppo, SMALL_PPO) as pipeline:
        run, usual, spaces = pipeline._run, pipeline.learner, pipeline.spaces[""]
        config, advantage, view = (
            pipeline.config.replace(curiosity="e3b"),
            usual.stages[0],
            GroupView(""),
        )

        def stages(spaces=spaces, **given):
            stepper = Stepper({"ppo": usual.stepper.terms["ppo"]}, usual.stepper.optimizers[""])
            learner = Learner(actor=usual.actor, stepper=stepper, **given)
            parts.add_curiosity(run, config, spaces, learner)
            return [E3B if isinstance(s, E3B) else s for s in learner.stages]

        assert stages(stages=[advantage, flatten_time]) == [E3B, advantage, flatten_time]
        assert stages(stages=[flatten_time]) == [E3B, flatten_time]
        assert stages(stages=[view, flatten_time]) == [view, E3B, flatten_time]
        with pytest.raises(SetupError, match="GroupView"):
            stages(dataclasses.replace(spaces, agents=2))


def test_matrices_that_cannot_fit_in_memory_are_refused(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=2**21 - 1))
    with pytest.raises(SetupError, match="4 matrices of 256 by 256"):
        built(ppo, SMALL_PPO | {"curiosity": "e3b", "hidden_sizes": (256,)})


def first_rows(pipeline):
    return staged(pipeline.learner, pipeline.collector.rollout())


@pytest.mark.parametrize("networks", [{}, ATTENTION], ids=["mlp", "attention"])
def test_inverse_dynamics_ignores_inactive_agents(networks, float64):
    with built(mappo, FLAT_TEAM | networks | {"inverse_dynamics_weight": 1.0}) as pipeline:
        rows, loss = first_rows(pipeline), pipeline.learner.stepper.terms["inverse_dynamics"].loss
    active, expected = rows["collector", "mask"], loss(rows)["loss_inverse_dynamics"]
    assert not active.all()
    for key in ("observation", "action", ("next", "observation")):
        gone = ~active if key[0] != "next" else ~(active | rows["next", "active"][..., 0])
        rows[key] = rows[key] + 9 * gone[..., None]
    assert loss(rows)["loss_inverse_dynamics"] == expected
    before, after = loss.features(rows)
    errors = (loss.head(torch.cat([before, after], -1)) - rows["action"]).square()
    torch.testing.assert_close(expected, errors[active].mean())


@pytest.mark.usefixtures("float64", "without_inductor")
@pytest.mark.parametrize("compile", quick_only([False, True], False))
@pytest.mark.parametrize("case", quick_only(["ppo", "a2c", "memory", "team"], "ppo", "a2c"))
def test_one_pass_of_the_encoder_gives_the_gradient_of_separate_ones(case, compile):
    recipe, settings = CASES[case]
    settings = settings | {"curiosity": None, "inverse_dynamics_weight": 0.5, "max_grad_norm": None}
    settings |= {"inactive_rewards": "ignore"} if recipe is mappo else {}
    with built(recipe, settings | {"accumulate": 1, "compile": compile}) as pipeline:
        rows, stepper = first_rows(pipeline), pipeline.learner.stepper
    stepper.step(rows)  # The audit has passes of its own.
    policy_loss, inverse = (term.loss for term in stepper.terms.values())
    assert isinstance(inverse, InverseDynamicsLoss)
    plain = sum(value for key, value in policy_loss(rows.copy()).items() if key.startswith("loss"))
    plain = plain + 0.5 * inverse(rows)["loss_inverse_dynamics"]
    parameters = [p for group in stepper.optimizers[""].param_groups for p in group["params"]]
    expected = torch.autograd.grad(plain, parameters)

    calls = []
    if not compile:  # A hook that changes Python state keeps a loss eager.
        inverse.encoder.register_forward_hook(lambda *_: calls.append(1))
    stepper.step(rows)
    if compile:
        (graph,) = stepper.graphs.values()
        assert [list(traced.terms) for traced in graph.losses] == [list(stepper.terms)]
    else:
        assert len(calls) == 1
    for parameter, gradient in zip(parameters, expected, strict=True):
        assert (parameter.grad - gradient).abs().max() < 1e-10


class Imitation(nn.Module):
    def __init__(self, actor, teacher):
        super().__init__()
        self.actor, self.teacher = actor, teacher.requires_grad_(False)

    def forward(self, batch):
        own, taught = (
            one.get_dist(batch).log_prob(batch["action_sample"])
            for one in (self.actor, self.teacher)
        )
        return TensorDict(loss=(own - taught).square().mean())


def test_another_actor_in_a_loss_of_one_s_own_is_not_given_the_shared_features():
    with built(ppo, SMALL_PPO) as pipeline, built(ppo, SMALL_PPO | {"seed": 7}) as other:
        rows, actor = first_rows(pipeline), pipeline.learner.actor
    own = Imitation(actor, other.learner.actor)
    config = pipeline.config.replace(inverse_dynamics_weight=1.0)
    losses = parts.with_auxiliary_losses(pipeline._run, config, {"own": own}, actor, None)
    expected = own(rows)["loss"].item()
    optimizer = torch.optim.SGD(trainable_parameters(*losses.values()))
    assert Stepper(losses, optimizer).step(rows)["own/loss"] == pytest.approx(expected)
