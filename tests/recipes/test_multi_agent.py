import copy

import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.modules import IndependentNormal, ProbabilisticActor

from truestep.components import SetupError
from truestep.components.envs.vmas.scenario import BUNDLED_SCENARIOS
from truestep.recipes import ippo, mappo

import scenarios
from helpers import SMALL_VMAS, quick_only, take, weights

pytestmark = pytest.mark.usefixtures("no_export")

GATHER = scenarios.path("Gather")


def build(recipe=mappo, parts=None, **settings):
    return recipe.build(recipe.Config(**SMALL_VMAS | {"env": GATHER} | settings), **(parts or {}))


def trained(iterations=2, **settings):
    pipeline = build(**settings)
    rows = take(pipeline, iterations)
    return weights(pipeline), rows[-1]


@pytest.mark.parametrize("scenario", quick_only(BUNDLED_SCENARIOS, "balance", "simple_tag"))
def test_every_bundled_scenario_trains_and_is_restored_exactly(scenario):
    settings = {
        "env": scenario,
        "num_envs": 2,
        "frames_per_batch": 4,
        "max_episode_steps": 3,
        "epochs": 1,
        "entropy_coeff": 0.01,  # In pollock, every reward and observation is zero.
    }
    original, restored = build(**settings), build(**settings)
    before = weights(original)
    take(original, 1)
    restored.load_state_dict(copy.deepcopy(original.state_dict()))
    first, second = (take(pipeline, 1)[0] | {"seconds": 0} for pipeline in (original, restored))
    assert first == second
    assert not torch.equal(weights(original), before)
    assert not any(value for key, value in first.items() if key.endswith("skipped_updates"))


@pytest.mark.parametrize("recipe", [mappo, ippo])
@pytest.mark.parametrize("share", [True, False])
def test_accumulation_is_exact_with_bounded_actions_and_masks(recipe, share, float64):
    settings = {
        "recipe": recipe,
        "share_parameters": share,
        "env_kwargs": {"drop_at": 3},
        "squash_actions": True,
        "entropy_coeff": 0.01,
        "inverse_dynamics_weight": 0.5,
        "frames_per_batch": 100,
        "iterations": 1,
    }
    whole, row = trained(minibatch_size=64, **settings)
    split, split_row = trained(minibatch_size=16, accumulate=4, micro_batch_size=7, **settings)
    assert (whole - split).abs().max() < 1e-10
    assert split_row["agents/loss"] == pytest.approx(row["agents/loss"], abs=1e-10)


@pytest.mark.parametrize("multidiscrete", [False, True])
def test_discrete_actions(multidiscrete):
    pipeline = build(
        continuous_actions=False, multidiscrete_actions=multidiscrete, inverse_dynamics_weight=1
    )
    assert pipeline.learner.actor.layout.choices == ([3, 3] if multidiscrete else [9])
    assert 0 < take(pipeline, 1)[0]["agents/inverse_dynamics/accuracy"] < 1


@pytest.mark.parametrize("standardize", ["batch", "agent"])
def test_ignored_rewards_change_nothing(standardize):
    quiet, loud = (
        trained(
            env_kwargs={"drop_at": 2, "late_reward": reward},
            standardize_advantages=standardize,
            inactive_rewards="ignore",
        )
        for reward in (0.0, 1e6)
    )
    assert torch.equal(quiet[0], loud[0])
    apart = {"seconds": 0, "agents/train/episode_return": 0}
    assert quiet[1] | apart == loud[1] | apart


def first_rows(**settings):
    pipeline = build(frames_per_batch=40, minibatch_size=40, epochs=1, **settings)
    nn.init.zeros_(pipeline.learner.critic.head.weight)
    nn.init.constant_(pipeline.learner.critic.head.bias, 5.0)
    stepper, seen = pipeline.learner.stepper, []
    stepper.after_update.append(lambda: seen.extend(stepper.window))
    (row,) = take(pipeline, 1)
    return seen[0], row, pipeline


@pytest.mark.parametrize(("ends", "target"), [(None, 5.5), ([10] * 4, 1.0)])
def test_a_time_limit_bootstraps_and_a_real_end_does_not(ends, target):
    kwargs = {"constant_reward": 1.0, "ends": ends}
    rows, _, _ = first_rows(env_kwargs=kwargs, gamma=0.9, normalize_rewards=False)
    last = rows["next", "done"]
    assert rows["value_target"][last].tolist() == pytest.approx([target] * 12)


def test_a_return_that_ignores_inactive_rewards_ends_at_its_last_active_step():
    kwargs = {"constant_reward": 1.0, "drop_at": 2, "late_reward": 7.0}
    rows, row, pipeline = first_rows(
        env_kwargs=kwargs,
        gamma=0.9,
        normalize_rewards=False,
        normalize_observations=True,
        inactive_rewards="ignore",
    )
    assert rows["value_target"][rows["observation"][:, 2, 2] == 1, 2].tolist() == [[1.0]] * 4
    assert row["agents/train/return"] == pytest.approx((10 + 10 + 2) / 3)
    assert pipeline.learner.actor.encoder.preprocessor.normalizer.moments.count == 4 * 22
    valid = rows["advantage"][rows["collector", "mask"]]
    assert (valid.mean().item(), valid.std(correction=0).item()) == pytest.approx((0, 1), abs=1e-5)


def test_advantages_can_be_standardised_per_agent():
    rows, _, _ = first_rows(standardize_advantages="agent")
    assert rows["advantage"].mean(0).abs().max() < 1e-5
    assert first_rows()[0]["advantage"].mean(0).abs().max() > 1e-2


@pytest.mark.parametrize(("recipe", "sees_others"), [(mappo, True), (ippo, False)])
def test_only_the_centralised_critic_sees_other_groups(recipe, sees_others):
    critic = build(recipe, env="simple_speaker_listener").learners["speaker"].critic
    assert critic.encoder.preprocessor.space.shape == ((3 + 11,) if sees_others else (3,))


def test_evaluation_does_not_disturb_training():
    settings = {"env": "navigation", "iterations": 3}
    assert torch.equal(
        trained(**settings)[0], trained(**settings, eval_episodes=3, eval_every=1)[0]
    )


def test_groups_have_their_own_settings_and_metrics():
    groups = {
        "agent": {
            "lr": {"kind": "linear", "start": 0.5, "end": 0},
            "epochs": 1,
            "hidden_sizes": [4],
        }
    }
    pipeline = build(env="simple_tag", groups=groups, total_frames=128)
    row = list(pipeline)[-1]
    assert (row["agent/lr"], row["adversary/lr"]) == (0.25, 1e-3)
    assert (row["agent/updates"], row["adversary/updates"]) == (4, 8)
    assert pipeline.learners["agent"].actor.encoder.out_features == 4
    assert pipeline.config.to_data()["groups"]["agent"]["lr"]["duration"] == 128


def test_scenario_info_is_logged():
    assert 0 < trained()[1]["agents/info/distance"] < 2


def test_a_frozen_group_plays_another_run_s_policy(tmp_path):
    first = build(env="simple_tag", total_frames=64, run_dir=tmp_path / "first")
    first.run()
    second = build(
        env="simple_tag", seed=1, groups={"agent": {"frozen": True, "init_from": "first"}}
    )
    (row,) = take(second, 1)
    for name, same in (("agent", True), ("adversary", False)):
        states = (
            pipeline.learners[name].actor.state_dict().values() for pipeline in (first, second)
        )
        assert all(map(torch.equal, *states)) == same
    assert "agent/train/return" in row
    assert "agent/lr" not in row


def test_a_group_s_actor_and_critic_can_be_swapped():
    def actor(spaces):
        network = nn.Sequential(nn.Linear(spaces.observation.shape[0], 4), NormalParamExtractor())
        gaussian = ProbabilisticActor(
            TensorDictModule(network, ["observation"], ["loc", "scale"]),
            ["loc", "scale"],
            out_keys=["draw"],
            distribution_class=IndependentNormal,
            return_log_prob=True,
        )

        class Bounded(type(gaussian)):
            def forward(self, tensordict):
                return super().forward(tensordict).set("action", tensordict["draw"].tanh())

        gaussian.__class__, gaussian.out_keys = Bounded, [*gaussian.out_keys, "action"]
        return gaussian

    critic = nn.LazyLinear(1)
    pipeline = build(
        env="simple_tag", parts={"actor": {"agent": actor}, "critic": {"adversary": critic}}
    )
    watched = [critic.weight, next(pipeline.learners["agent"].actor.parameters())]
    before = [parameter.clone() for parameter in watched]
    take(pipeline, 1)
    assert not any(map(torch.equal, before, watched))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"groups": {"agent": {"lr": 1}}}, "no group 'agent', only \\['agents'\\]"),
        ({"groups": {"agents": {"num_envs": 1}}}, "'num_envs' cannot be set for a group"),
        ({"groups": {"agents": {"gamma": 2}}}, "groups.agents.gamma"),
        ({"parts": {"critic": {"prey": None}}}, "critic: there is no group 'prey'"),
        ({"frozen": True}, "nothing would learn"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(SetupError, match=message):
        build(**settings)
