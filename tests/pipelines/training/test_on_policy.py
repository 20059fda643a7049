import copy
import gc
import itertools
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from torchrl.envs import GymEnv
from torchrl.modules import MLP, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from truestep.components import EnvError, Linear, SetupError, Stepper, trainable_parameters
from truestep.pipelines import Learner, OnPolicyPipeline, Run
from truestep.pipelines.evaluation.episodes import EpisodeTracker
from truestep.pipelines.stages import flatten_time
from truestep.pipelines.training.learner import _apportion
from truestep.recipes import a2c, mappo, ppo, ppo_inverse_dynamics

import toys
from helpers import SMALL_ON_POLICY, SMALL_PPO, SMALL_VMAS, assert_same, take, weights

pytestmark = pytest.mark.usefixtures("no_export")


def build(recipe=ppo, parts=None, **settings):
    return recipe.build(recipe.Config(**SMALL_PPO | settings), **(parts or {}))


def seen_minibatches(pipeline):
    stepper, seen = pipeline.learner.stepper, []
    stepper.after_update.append(lambda: seen.extend(stepper.window))
    return seen


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_accumulation_and_micro_batches_train_the_same_policy(env):
    shared = {"env": env, "optimizer": "sgd", "lr": 0.05, "frames_per_batch": 600, "epochs": 3}
    trained = []
    for split in (
        {"minibatch_size": 256},
        {"minibatch_size": 64, "accumulate": 4},
        {"minibatch_size": 256, "micro_batch_size": 51},
        {"minibatch_size": 64},
    ):
        pipeline = build(ppo_inverse_dynamics, **shared, **split, hidden_sizes=(64, 64))
        take(pipeline, 3)
        trained.append(weights(pipeline))
    differences = [(other - trained[0]).abs().max() for other in trained[1:]]
    assert max(differences[:2]) < 1e-5
    assert differences[2] > 1e-3


def test_each_epoch_uses_each_row_once_and_the_buffer_is_emptied():
    pipeline = build(env="Pendulum-v1", minibatch_size=24, accumulate=2)
    seen = seen_minibatches(pipeline)
    (row,) = take(pipeline, 1)
    assert [len(minibatch) for minibatch in seen] == [24, 24, 16] * 2
    first, second = (torch.cat(part)["action_sample"][:, 0] for part in (seen[:3], seen[3:]))
    assert len(first.unique()) == 64
    assert torch.equal(first.sort().values, second.sort().values)
    assert not torch.equal(first, second)
    assert (row["updates"], len(pipeline.learner.buffer)) == (4, 0)


def test_inverse_dynamics_alone_reaches_the_policy_s_encoder():
    pipeline = build(ppo_inverse_dynamics)
    pipeline.learner.stepper.terms["ppo"].weight = 0.0
    actor = pipeline.learner.actor
    before = copy.deepcopy(actor)
    take(pipeline, 1)
    assert actor.encoder.network[0].weight.grad.abs().max() > 0
    assert not torch.equal(actor.encoder.network[0].weight, before.encoder.network[0].weight)
    assert torch.equal(actor.head.linear.weight, before.head.linear.weight)


def test_ratios_start_at_one_while_observations_drift():
    pipeline = build(env=toys.path("Drift"), env_kwargs={"drift": 3.0}, lr=0)
    seen, actor, means = seen_minibatches(pipeline), pipeline.learner.actor, []

    def check_ratios():
        log_prob = actor.get_dist(seen[-1]).log_prob(seen[-1]["action_sample"])
        assert ((log_prob - seen[-1]["action_log_prob"]).exp() - 1).abs().max() < 1e-5
        means.append(actor.encoder.preprocessor.normalizer.moments.mean[0].item())

    pipeline.learner.stepper.after_update.append(check_ratios)
    take(pipeline, 3)
    assert means[-1] > 20


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_linear_rate_follows_frames(accumulate):
    settings = {"total_frames": 1000, "frames_per_batch": 100, "accumulate": accumulate}
    rows = list(build(lr=Linear(1e-3, 0), **settings))
    assert [row["lr"] for row in rows] == pytest.approx([1e-3 - 1e-4 * n for n in range(10)])


def test_driving_a_run_in_pieces_changes_nothing():
    settings = {"total_frames": 64 * 30, "epochs": 1, "lr": Linear(1e-3, 0, clock="updates")}
    whole, pieces = build(**settings), build(**settings)
    rows = []
    for _ in range(3):
        rows += take(pieces, 10)
        torch.rand(3), np.random.rand()
    assert [row["lr"] for row in rows] == [row["lr"] for row in whole]
    assert rows[-1]["lr"] == pytest.approx(1e-3 / 60)
    assert torch.equal(weights(whole), weights(pieces))


def test_weights_stop_changing_where_the_rate_reaches_zero():
    pipeline = build(frames_per_batch=20, lr=Linear(1e-2, 0, duration=100), optimizer="adamw")
    history = [weights(pipeline)] + [
        weights(pipeline) for _ in zip(range(7), pipeline, strict=False)
    ]
    moved = [not torch.equal(a, b) for a, b in itertools.pairwise(history)]
    assert moved == [True] * 5 + [False] * 2


def test_target_kl_ends_the_iteration_s_updates():
    rows = take(build(lr=0.1, epochs=20, target_kl=1e-4), 2)
    # The first update sees the collecting policy itself, and the second is the one too far.
    assert [row["updates"] for row in rows] == [2, 4]


def test_the_seed_decides_the_run_and_evaluation_does_not():
    def trained(**settings):
        pipeline = build(**settings)
        take(pipeline, 3)
        return weights(pipeline)

    assert torch.equal(trained(), trained(eval_episodes=2, eval_every=64))
    assert not torch.equal(trained(), trained(seed=1))


@pytest.mark.parametrize(
    "make",
    [
        lambda: build(ppo_inverse_dynamics, env="Pendulum-v1", accumulate=2),
        lambda: mappo.build(mappo.Config(**SMALL_VMAS, env="simple_tag")),
    ],
)
def test_the_state_dict_round_trips(make):
    original, restored = make(), make()
    take(original, 2)
    restored.load_state_dict(copy.deepcopy(original.state_dict()))
    first, second = (take(pipeline, 2)[-1] | {"seconds": 0} for pipeline in (original, restored))
    assert first == second
    assert_same(original.state_dict()["learners"], restored.state_dict()["learners"])


def test_rows_count_episodes_and_info():
    rows = take(build(env=toys.path("Counter"), frames_per_batch=12, total_episodes=8), 9)
    assert [row["train/return"] for row in rows] == [None, 5, None, 5]
    assert [row["episodes"] for row in rows] == [0, 4, 4, 8]
    assert [row["frames"] for row in rows] == [12, 24, 36, 48]
    assert rows[0]["info/count"] == 2
    assert "info/text" not in rows[0]


def test_episode_totals_span_batches():
    rewards = torch.arange(1.0, 17).reshape(2, 8, 1)
    done = torch.tensor([[0, 1, 1, 0, 0, 0, 1, 0], [0, 0, 0, 0, 0, 1, 0, 1]]).bool()[..., None]
    batch, tracker = (
        TensorDict({"next": {"reward": rewards, "done": done}}, [2, 8]),
        EpisodeTracker([""]),
    )
    totals = [tracker.update(half)[1].tolist() for half in batch.split(4, 1)]
    assert totals == [[[3, 2], [3, 1]], [[22, 4], [69, 6], [31, 2]]]


@pytest.mark.parametrize("ending", ["finish", "fail", "abandon", "fail to build"])
def test_envs_are_always_closed(ending):
    made = []

    def make():
        made.append(toys.Faulty("raise", at=20 if ending == "fail" else -1))
        return made[-1]

    settings = {"parts": {"env": make}, "total_frames": 128, "eval_episodes": 1, "eval_every": 1}
    if ending == "finish":
        build(**settings).run()
    elif ending == "fail":
        with pytest.raises(EnvError):
            kept = build(**settings)
            kept.run()
    elif ending == "abandon":
        take(build(**settings), 1)
        gc.collect()
    else:
        with pytest.raises(SetupError):
            build(**settings, actor_observations=["x"])
    assert (
        len(made) == {"fail to build": 4, "fail": 5, "abandon": 6, "finish": 7}[ending]
    )  # One for each evaluation.
    assert all(env.closed for env in made)


def test_without_evaluation_there_is_no_second_env():
    made = []
    build(parts={"env": lambda: made.append(1) or toys.Counter()}, total_frames=64).run()
    assert len(made) == 4


def test_evaluation_of_an_endless_env_stops_at_the_stated_limit(caplog):
    pipeline = build(env=toys.path("Counter"), env_kwargs={"length": -1}, eval_max_steps=37)
    assert np.isnan(pipeline.evaluate(6)[""]).all()
    assert caplog.text.count("not ended after 37 steps") == 1


def test_evaluation_does_not_favour_short_episodes():
    lengths = iter([5, 5, 1, 30])
    pipeline = build(parts={"env": lambda: toys.Counter(next(lengths))}, num_envs=2)
    assert pipeline.evaluate(4)[""].tolist() == [1, 30, 1, 30]


def test_torchrl_s_own_parts_fit_the_pipeline():
    config = ppo.Config(**SMALL_PPO | {"num_envs": 1, "total_frames": 128})
    with Run(config) as run:
        logits = TensorDictModule(MLP(4, 2, num_cells=[8]), ["observation"], ["logits"])
        actor = ProbabilisticActor(
            logits,
            ["logits"],
            distribution_class=torch.distributions.Categorical,
            return_log_prob=True,
        )
        critic = ValueOperator(MLP(4, 1, num_cells=[8]))
        loss = ClipPPOLoss(actor, critic)
        learner = Learner(
            actor=actor,
            stages=[
                GAE(gamma=0.9, lmbda=0.9, value_network=critic, average_gae=True),
                flatten_time,
            ],
            buffer=ReplayBuffer(storage=LazyTensorStorage(64), sampler=SamplerWithoutReplacement()),
            stepper=Stepper({"ppo": loss}, torch.optim.Adam(trainable_parameters(loss))),
            minibatch_size=32,
        )
        env = GymEnv("CartPole-v1", categorical_action_encoding=True)
        collector = Collector(
            env, actor, frames_per_batch=64, auto_register_policy_transforms=False
        )
        rows = list(OnPolicyPipeline(run, collector, learner))
    assert [row["updates"] for row in rows] == [2, 4]
    assert math.isfinite(rows[-1]["ppo/loss_objective"])


def test_shares_of_a_minibatch_add_up_and_never_shrink():
    for counts in ([5, 3], [7, 0, 2], [0, 4], [1, 1, 1, 9]):
        shares = np.array([_apportion(rows, counts) for rows in range(sum(counts) + 1)])
        assert shares.sum(1).tolist() == list(range(sum(counts) + 1))
        assert (np.diff(shares, axis=0) >= 0).all()
        assert shares[-1].tolist() == counts


def test_a2c_makes_one_update_from_all_of_a_rollout_and_from_nothing_older():
    pipeline = a2c.build(
        a2c.Config(**SMALL_ON_POLICY | {"env": "Pendulum-v1", "minibatch_size": 24})
    )
    seen = seen_minibatches(pipeline)
    assert [row["updates"] for row in take(pipeline, 2)] == [1, 2]
    assert [len(minibatch) for minibatch in seen] == [24, 24, 16] * 2
    assert len(torch.cat(seen)["action_sample"].unique()) == 128


@pytest.mark.slow
def test_a2c_keeps_no_tensors_from_earlier_iterations():
    def live_tensors():
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    pipeline = a2c.build(a2c.Config(**SMALL_ON_POLICY | {"num_envs": 1, "frames_per_batch": 2}))
    take(pipeline, 10)
    before = live_tensors()
    take(pipeline, 1000)
    assert live_tensors() < before + 10


@pytest.mark.parametrize("recipe", [a2c, ppo])
def test_a_shared_trunk_runs_once_per_pass_and_both_gradients_reach_it(recipe):
    image = spaces.Box(0, 255, (8, 8, 3), np.uint8)
    pipeline = recipe.build(
        recipe.Config(**SMALL_ON_POLICY), env=lambda: toys.Sampler(image, spaces.Discrete(2))
    )
    seen, learner = seen_minibatches(pipeline), pipeline.learner
    take(pipeline, 1)
    assert seen[0]["observation"].dtype == torch.uint8
    trunk, calls = learner.actor.encoder.network, []
    trunk.register_forward_hook(lambda *_: calls.append(1))
    (term,) = learner.stepper.terms.values()
    losses = term.loss(seen[0])
    assert len(calls) == 1
    for key in ("loss_objective", "loss_critic"):
        assert torch.autograd.grad(losses[key], next(trunk.parameters()), retain_graph=True)[
            0
        ].any()
