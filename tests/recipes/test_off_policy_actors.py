"""SAC with discrete actions, and TorchRL's actors in SAC, TD3 and DDPG."""

import math

import gymnasium
import numpy as np
import pytest
import team_games
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import modules
from torchrl.data import Bounded
from torchrl.envs import ExplorationType, set_exploration_type

from truestep.components import Explorer, SetupError, Spaces
from truestep.components.policies.off_policy import as_off_policy_actor
from truestep.recipes import ddpg, maddpg, masac, sac, td3

from helpers import SMALL_OFF_POLICY, quick_only, take, weights


def build(recipe=sac, parts=None, **settings):
    settings = SMALL_OFF_POLICY | {"num_envs": 4, "updates_per_frame": 0.2} | settings
    return recipe.build(recipe.Config(**settings), **(parts or {}))


class Locked(gymnasium.Env):
    """Of the actions 1, 2 and 3, the one that is observed is locked. An action pays its number."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(3, start=1)

    def show(self):
        self.locked = self.np_random.integers(3)
        return self.locked, {"action_mask": np.arange(3) != self.locked}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.show()

    def step(self, action):
        assert action - 1 != self.locked, "a masked action was taken"
        observation, info = self.show()
        return observation, float(action), False, False, info


LOCKED = {"env": f"{__file__}:Locked", "max_episode_steps": 10}


def test_discrete_sac_s_losses_leave_out_masked_actions():
    pipeline = build(**LOCKED, gamma=0.5, initial_alpha=2.0, target_entropy=0.5)
    loss = pipeline.learner.stepper.terms["sac"].loss
    loss.sac.actor_network_params.data.zero_()  # Uniform over what is allowed.
    for parameters, values in (
        (loss.sac.qvalue_network_params, [1.0, 2, 4]),
        (loss.sac.target_qvalue_network_params, [10.0, 20, 1000]),
    ):
        parameters.data.zero_()
        parameters["head", "bias"].data[:] = torch.tensor(values)
    never = [[False]]
    following = {"observation": [2], "action_mask": [[True, True, False]], "reward": [[3.0]]}
    following |= {"done": never, "terminated": never}
    row = {"observation": [0], "action_mask": [[False, True, True]], "action": [3]}
    batch = TensorDict(row | {"next": following}, 1)
    found = loss(batch)

    target = 3 + 0.5 * (15 + 2 * math.log(2))
    assert batch["td_error"].item() == pytest.approx(target - 4)
    assert found["loss_actor"].item() == pytest.approx(-2 * math.log(2) - 3)
    assert found["entropy"].item() == pytest.approx(math.log(2))
    reachable = 0.5 * math.log(2) / math.log(3)
    assert found["loss_alpha"].item() == pytest.approx(math.log(2) * (math.log(2) - reachable))


def test_discrete_exploration_follows_the_policy_and_the_mask():
    actor = build(**LOCKED).learner.actor
    with torch.no_grad():
        actor.head.weight.zero_()
        actor.head.bias[:] = torch.tensor([0.2, 100, 0.8]).log()
    mask = torch.tensor([True, False, True]).expand(20_000, 3)
    inputs, explorer = {"observation": torch.ones(20_000), "action_mask": mask}, Explorer(actor)
    for explorer.warming_up, chances in ((False, [0, 0.2, 0, 0.8]), (True, [0, 0.5, 0, 0.5])):
        shares = explorer.act(inputs)["action"].bincount() / 20_000
        assert shares.tolist() == pytest.approx(chances, abs=0.01)


@pytest.mark.slow
def test_discrete_sac_learns_the_best_allowed_action():
    pipeline = build(**LOCKED, gamma=0.5, lr=0.02, updates_per_frame=1, initial_alpha=0.3)
    take(pipeline, 8)
    inputs = {"observation": torch.arange(3), "action_mask": ~torch.eye(3, dtype=torch.bool)}
    assert pipeline.learner.actor.act(inputs)["action"].tolist() == [3, 3, 2]


def test_demonstrations_need_their_masks():
    pipeline = build(**LOCKED, warmup_frames=0)
    mask = torch.tensor([[False, True, True]])
    following = {"observation": [0], "reward": [1.0], "terminated": [False], "action_mask": mask}
    shown = TensorDict({"observation": [0], "action": [2], "next": following}, 1)
    with pytest.raises(SetupError, match="'action_mask' is missing"):
        pipeline.add_demonstrations(shown)
    pipeline.add_demonstrations(shown.set("action_mask", mask))
    assert take(pipeline, 1)[0]["updates"] == 4
    assert torch.equal(pipeline.learner.buffer[:1]["action_mask"], mask)


BOUNDS = {"low": torch.tensor([-2.0]), "high": torch.tensor([2.0])}


def gaussian(size=1, kind=modules.TanhNormal, reads="observation", **bounds):
    layers = nn.Sequential(nn.LazyLinear(2 * size), NormalParamExtractor())
    parameters = TensorDictModule(layers, [reads], ["loc", "scale"])
    return modules.ProbabilisticActor(
        parameters, ["loc", "scale"], distribution_class=kind, distribution_kwargs=bounds
    )


def categorical(size=2):
    logits = TensorDictModule(nn.LazyLinear(size), ["observation"], ["scores"])
    return modules.ProbabilisticActor(
        logits, {"logits": "scores"}, distribution_class=modules.OneHotCategorical
    )


def tanh_delta(bounds=BOUNDS):
    parameters = TensorDictModule(nn.Linear(3, 1), ["observation"], ["param"])
    return modules.ProbabilisticActor(
        parameters, ["param"], distribution_class=modules.TanhDelta, distribution_kwargs=bounds
    )


def plain(size=1):
    return modules.Actor(nn.Sequential(nn.LazyLinear(size), nn.Tanh()))


ACTORS = {
    "gaussian": (sac, lambda _: gaussian(**BOUNDS), {}),
    "categorical": (sac, lambda _: categorical(), {"env": "CartPole-v1"}),
    "tanh_delta": (td3, lambda _: tanh_delta(), {}),
    "plain": (ddpg, lambda _: plain(), {}),
}


@pytest.mark.parametrize("name", ACTORS)
def test_a_torchrl_actor_is_trained_in_place_whatever_the_split(name, float64):
    recipe, make, settings = ACTORS[name]
    trained = []
    for split in ({}, {"micro_batch_size": 13}):
        pipeline = build(recipe, {"actor": make}, **settings, **split)
        own = next(pipeline.learner.actor.module.parameters())
        before = own.clone()
        take(pipeline, 2)
        assert not torch.equal(own, before)
        trained.append(weights(pipeline))
    assert (trained[0] - trained[1]).abs().max() < 1e-10


def test_a_tanh_normal_s_draws_keep_their_density():
    module = gaussian(low=-2.0, high=2.0, tanh_loc=True)
    actor = build(parts={"actor": module}).learner.actor
    batch = TensorDict(observation=torch.randn(5, 3), noise=torch.randn(5, 1) / 2, batch_size=5)
    action, log_prob = actor.get_dist(batch).rsample_and_log_prob()
    # Ours is on the scale where the bounds are -1 and 1.
    expected = module.get_dist(batch).log_prob(action) + math.log(2)
    torch.testing.assert_close(log_prob, expected, rtol=0, atol=1e-3)


def test_a_tanh_delta_acts_as_in_torchrl_also_between_uneven_bounds():
    module, seen = tanh_delta({"low": -1.0, "high": 3.0}), torch.randn(5, 3)
    agent = Spaces(spaces.Box(-9, 9, (3,)), spaces.Box(-1, 3, (1,)))
    found = as_off_policy_actor(module, agent).act({"observation": seen})["action"]
    torch.testing.assert_close(found, module(TensorDict(observation=seen))["action"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ACTORS)
def test_a_torchrl_actor_is_exported(name):
    recipe, make, settings = ACTORS[name]
    pipeline = build(recipe, {"actor": make}, **settings, total_frames=40)
    pipeline.run()
    seen = pipeline.learner.buffer[:5].select("observation")
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        expected = pipeline.learner.actor.module(seen.copy())["action"].detach()
    found = torch.export.load(pipeline.run_dir / "policy.pt2").module()(seen["observation"])
    torch.testing.assert_close(found, expected.argmax(-1) if name == "categorical" else expected)


@pytest.mark.parametrize("recipe", quick_only([masac, maddpg], masac))
def test_groups_take_torchrl_actors_also_when_frozen(recipe, float64):
    def make(_):
        return gaussian(2) if recipe is masac else plain(2)

    trained = []
    for size in (None, 13):
        groups = {"agent": {"frozen": True}}
        pipeline = team_games.build(
            recipe, {"actor": make}, env="simple_tag", groups=groups, micro_batch_size=size
        )
        assert take(pipeline, 2)[-1]["adversary/updates"] == 3
        trained.append(weights(pipeline))
    assert (trained[0] - trained[1]).abs().max() < 1e-10


def stays(observation):
    return observation[..., :2] * 0 + 0.25


@pytest.mark.parametrize("how", quick_only(["module", "played_by"], "module"))
def test_a_centralised_critic_knows_what_a_scripted_group_does_next(how):
    own, parts = {"played_by": f"{__file__}:stays"}, {}
    if how == "module":
        scripted = TensorDictModule(stays, ["observation"], ["action"])
        own, parts = {"frozen": True}, {"actor": {"agent": lambda _: scripted}}
    pipeline = team_games.build(masac, parts, env="simple_tag", groups={"agent": own})
    stepper, seen = pipeline.learners["adversary"].stepper, []
    stepper.add_hook("look", lambda: seen.append(stepper.window[0]))
    take(pipeline, 2)
    assert seen[0]["other_actions"].unique().tolist() == [0.25]
    assert seen[0]["next", "other_actions"].unique().tolist() == [0.25]


def with_own_noise():
    return TensorDictSequential(plain(), modules.AdditiveGaussianModule(Bounded(-2, 2, (1,))))


@pytest.mark.parametrize(
    ("recipe", "make", "message"),
    [
        (sac, lambda: gaussian(kind=modules.TruncatedNormal), "distribution is TruncatedNormal"),
        (sac, gaussian, "`low` does not match the action space"),
        (sac, lambda: gaussian(reads="pixels"), r"it reads \['pixels'\], but the environment"),
        (sac, lambda: gaussian(3), r"shape \(2, 1\) here, but gave \(2, 3\)"),
        (sac, plain, "SAC needs a ProbabilisticActor"),
        (sac, lambda: nn.Linear(3, 1), "Pass a plain network as encoder"),
        (td3, lambda: gaussian(**BOUNDS), "need a deterministic one"),
        (td3, with_own_noise, "leave out its AdditiveGaussianModule"),
    ],
)
def test_an_actor_that_does_not_suit_is_refused(recipe, make, message):
    with pytest.raises(SetupError, match=message):
        build(recipe, {"actor": make()})
