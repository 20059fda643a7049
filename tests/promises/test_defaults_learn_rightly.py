"""Under default settings, what is learnt is what the task rewards."""

from functools import partial

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from truestep.components import Linear, PrioritySampler, SetupError, Stepper, VmasWorlds
from truestep.pipelines import resume
from truestep.recipes import a2c, dqn, ippo, iql, isac, maddpg, mappo, masac, ppo, qmix, vdn

import traps
from helpers import SMALL, SMALL_OFF_POLICY, SMALL_PPO, MeanProduct, rows, start, take, weights

pytestmark = pytest.mark.usefixtures("no_export")

DISCRETE = {"continuous_actions": False}
REPLAYED = {"warmup_frames": 500, "frames_per_iteration": 500, "total_frames": 2500, "tau": 0.1}
REPLAYED |= {"lr": 0.01, "updates_per_frame": 0.1, "num_envs": 50, "minibatch_size": 64}
BATCHED = {"num_envs": 50, "frames_per_batch": 500, "total_frames": 4000, "lr": 0.01, "epochs": 4}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        (mappo, BATCHED),
        (iql, REPLAYED),
        slow(ippo, BATCHED | DISCRETE),
        slow(vdn, REPLAYED),
        slow(qmix, REPLAYED),
        slow(maddpg, REPLAYED),
        slow(masac, REPLAYED),
        slow(isac, REPLAYED | DISCRETE),
    ],
)
def test_no_agent_learns_to_drop_out_of_a_shared_cost(recipe, settings):
    config = recipe.Config(**SMALL | settings | {"hidden_sizes": (16,)}, env=traps.path("DropOut"))
    pipeline = recipe.build(config)
    pipeline.run()
    assert pipeline.evaluate(1)["agents"] == pytest.approx([-1])


@pytest.mark.parametrize(("recipe", "small"), [(mappo, SMALL_PPO), (iql, SMALL_OFF_POLICY)])
@pytest.mark.parametrize(
    ("env", "expected"), [("PrizeAfterLeaving", 10), ("PrizeOnJoining", 3), ("Nap", 4)]
)
def test_a_return_holds_every_reward(recipe, small, env, expected):
    config = recipe.Config(**small | {"num_envs": 1, "eval_episodes": 1}, env=traps.path(env))
    with recipe.build(config) as pipeline:
        assert next(pipeline)["agents/train/return"] == expected
        assert pipeline.evaluate()["agents"] == [expected]


def test_a_return_in_training_goes_on_through_an_inactive_step():
    plain = {"gamma": 1.0, "gae_lambda": 1.0, "normalize_rewards": False}
    with mappo.build(mappo.Config(**SMALL_PPO | plain, env=traps.path("Nap"))) as pipeline:
        batch = next(iter(pipeline.collector))
        for stage in pipeline.learner.stages[:2]:
            batch = stage(batch)
    assert batch["value_target"][0, :4, 0, 0].tolist() == pytest.approx([4, 3, 2, 1])


@pytest.mark.parametrize("env", [traps.LongGame, partial(traps.Native, 150, agents=2)])
def test_the_default_time_limit_is_for_vmas_alone(env):
    with ippo.build(ippo.Config(**SMALL_PPO | {"num_envs": 1}), env=env) as pipeline:
        assert pipeline.evaluate(1)["agents"] == [1]


def test_a_scenario_of_ones_own_has_the_default_time_limit():
    class Endless(traps.Nap):
        def done(self):
            return self.time < 0

    with ippo.build(ippo.Config(**SMALL_PPO | {"num_envs": 1}), env=Endless) as pipeline:
        assert pipeline.evaluate(1)["agents"] == [100]


def test_dqn_takes_the_arm_with_the_higher_mean():
    settings = {"warmup_frames": 2000, "total_frames": 2600, "lr": 0.03, "num_envs": 20}
    pipeline = dqn.build(dqn.Config(**SMALL | settings, updates_per_frame=0.5), env=traps.Bandit)
    pipeline.run()
    values = pipeline.learner.actor(TensorDict(observation=torch.ones(1, 1), batch_size=1))
    assert values["action"] == 1


@pytest.mark.parametrize("view", [False, True])
@pytest.mark.parametrize("together", [False, True])
def test_tensors_that_share_memory_still_do_after_a_partial_reset(together, view):
    kwargs = {"together": together, "view": view}
    worlds = VmasWorlds(traps.Alias, 4, scenario_kwargs=kwargs, spare_starts=True)
    worlds.restart()
    for _ in range(20):
        result = worlds.advance({"agents": {"action": torch.zeros(4, 1, 2)}})
        spot, goal = result["agents"]["observation"].unbind(-1)
        assert torch.equal(spot, goal)
        if result["done"].any():
            worlds.restart(result["done"][:, 0])


class Dropping(nn.Linear):
    def forward(self, inputs):
        return nn.functional.dropout(super().forward(inputs), 0.5, self.training)


class AlongTheBatch(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.gru = nn.GRU(4, 8)

    def forward(self, inputs):
        return self.gru(inputs)[0]


class Centering(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs - inputs.mean(0))


@pytest.mark.parametrize("recipe", [ppo, a2c])
@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (lambda _: nn.Sequential(nn.Linear(4, 8), nn.Dropout()), "contains Dropout"),
        (lambda _: nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)), "contains BatchNorm1d"),
        (lambda _: Dropping(4, 8), "draws random numbers"),
        (AlongTheBatch, "GRU runs along the batch.*memory="),
        (lambda _: Centering(4, 8), "mixes the rows"),
    ],
)
def test_an_actor_that_would_not_repeat_its_probabilities_is_refused(recipe, encoder, message):
    with pytest.raises(SetupError, match=message):
        recipe.build(recipe.Config(**SMALL), encoder=encoder)


def test_batch_norm_trains_only_unsplit():
    loss = MeanProduct()
    loss.norm = nn.BatchNorm1d(1).requires_grad_(False)
    Stepper({"main": loss}, torch.optim.SGD([loss.w], 0.1)).step(rows(1, 2))
    with pytest.raises(SetupError, match="BatchNorm1d, which compares the rows"):
        Stepper({"main": loss}, torch.optim.SGD([loss.w], 0.1), accumulate=2)


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_large_observations_are_centred_before_they_are_rounded(dtype):
    config = ppo.Config(**SMALL_PPO, total_frames=640, lr=0.01, env_kwargs={"dtype": dtype})
    pipeline = ppo.build(config, env=traps.FarFromZero)
    pipeline.run()
    assert pipeline.evaluate(20)[""].mean() == 1


def test_a_rate_that_decays_over_the_run_decays_over_the_extended_run():
    start(lr=Linear(start=0.1, end=0), total_frames=128).run()
    pipeline = resume("run", total_frames=256)
    before = weights(pipeline)
    assert [row["lr"] for row in pipeline] == pytest.approx([0.05, 0.025])
    assert not torch.equal(before, weights(pipeline))


def test_extending_a_run_whose_rate_ran_out_earlier_is_refused():
    start(lr=Linear(start=0.1, end=0, duration=64), total_frames=128).run()
    with pytest.raises(SetupError, match=r"has reached 0.*--lr"):
        resume("run", total_frames=256)
    assert resume("run", total_frames=192, lr=0.01).run()["lr"] == 0.01


def test_new_rows_get_the_largest_priority_in_use():
    sampler = PrioritySampler(100)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100), sampler=sampler)
    buffer.extend(rows(*range(90)))
    buffer.update_priority(torch.arange(90), torch.full((90,), 5.0))
    buffer.update_priority(torch.arange(90), torch.full((90,), 1e-3))
    buffer.extend(rows(*range(10)))
    assert sampler.priorities[90:].sum() / sampler.priorities.sum() == pytest.approx(0.1)


@pytest.mark.parametrize("divides", [True, False])
def test_a_loss_splits_exactly_whether_or_not_it_divides_by_its_priority_weights(divides):
    class Weighted(MeanProduct):
        def forward(self, batch):
            weights = batch["priority_weight"]
            total = (self.w * batch["x"] * weights).sum()
            return TensorDict(loss=total / (weights.sum() if divides else len(batch)))

    loss, batch = Weighted(), rows(1, 2, 6).set("priority_weight", torch.tensor([1.0, 1.0, 4.0]))
    stepper = Stepper({"main": loss}, torch.optim.SGD([loss.w], 0.0), micro_batch_size=2)
    assert stepper.step(batch)["grad_norm"] == pytest.approx(27 / (6 if divides else 3))


def test_an_entry_that_no_network_would_read_is_refused():
    env = partial(traps.Native, goal=True)
    with pytest.raises(SetupError, match=r"gives \['goal'\].*CatTensors"):
        ppo.build(ppo.Config(**SMALL_PPO), env=env)
    assert take(ppo.build(ppo.Config(**SMALL_PPO, unread_entries="ignore"), env=env), 1)


def test_a_central_critic_reads_the_state_of_a_torchrl_team():
    with mappo.build(mappo.Config(**SMALL_PPO), env=partial(traps.Native, agents=2)) as pipeline:
        next(pipeline)
        assert pipeline.learner.critic.encoder.network[0].in_features == 7
