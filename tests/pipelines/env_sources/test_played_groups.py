"""Choosing the agents that a function plays, checking what it does, and scoring it alone."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from vmas import make_env
from vmas.scenarios.balance import HeuristicPolicy

from truestep.components import SetupError, Spaces
from truestep.components.envs.agent_groups import group_agents
from truestep.components.policies.fixed import FixedPolicy
from truestep.pipelines import evaluate, load_policy, resume
from truestep.pipelines.runs.origin import load_recipe

import pettingzoo_envs
import scenarios
from helpers import quick_only, take, weights

BALANCE = "vmas.scenarios.balance:HeuristicPolicy"
GATHER = scenarios.path("Gather")


def build(name="mappo", parts=None, **settings):
    recipe = load_recipe(name)
    usual = {"num_envs": 2, "total_frames": 100, "eval_episodes": 0, "max_episode_steps": 5}
    usual |= {"hidden_sizes": [8], "minibatch_size": 10, "preset": False}
    if name == "mappo":
        usual |= {"frames_per_batch": 10, "epochs": 1}
    else:
        usual |= {"frames_per_iteration": 10, "warmup_frames": 4, "buffer_size": 100}
    return recipe.build(recipe.Config(**usual | settings), **parts or {})


def stands(observation):
    return torch.zeros(len(observation), 2)


def opens_the_right_door(observation):
    return observation[:, :4].argmax(-1)


def drifts_off(observation):
    return observation[:, 2:].expand(-1, 2) / 7


def helper(function="stands", member="agent_0"):
    return {"helper": {"members": [member], "played_by": f"{__file__}:{function}"}}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mappo", "maddpg", "masac", "qmix"])
def test_a_heuristic_plays_one_agent_of_its_scenario_and_the_others_learn(name):
    groups = {"helper": {"members": ["agent_1"], "played_by": BALANCE}}
    with closing(build(name, env="balance", groups=groups)) as pipeline:
        assert take(pipeline, 2)[-1]["agents/updates"] > 0
        assert {n: own.agents for n, own in pipeline.spaces.items()} == {"agents": 2, "helper": 1}
        last = pipeline.collector.rollout()[:, 0]["helper"]
        expected = HeuristicPolicy(name != "qmix").compute_action(last["observation"][:, 0], 1.0)
        assert torch.equal(last["action"][:, 0], expected)
        envs = pipeline.collector.env
        seen = envs.restart()["helper"]["observation"][:, 0, :2]
        assert torch.equal(seen, envs.scenario.world.agents[1].state.pos)


@pytest.mark.slow
@pytest.mark.parametrize("env", ["transport", "wheel", "discovery", "flocking"])
def test_the_other_bundled_heuristics_play(env):
    first = make_env(env, 1).agents[0].name
    groups = {"helper": {"members": [first], "played_by": f"vmas.scenarios.{env}:HeuristicPolicy"}}
    with closing(build(env=env, groups=groups)) as pipeline:
        assert pipeline.collector.rollout()["helper", "action"].any()


def test_members_and_a_player_in_pettingzoo():
    groups = helper("opens_the_right_door", "walker_2")
    with closing(build(env=pettingzoo_envs.path("Doors"), groups=groups)) as pipeline:
        batch = pipeline.collector.rollout()
    assert batch["helper", "active"][0, :2].flatten().tolist() == [False, True]  # It joins late.
    assert torch.equal(batch["next", "helper", "reward"].bool(), batch["helper", "active"])


@pytest.mark.slow
def test_a_run_with_members_resumes_and_cannot_change_them():
    settings = {"env": GATHER, "groups": helper(), "total_frames": 20}
    whole = build(**settings)
    whole.run()
    build(**settings | {"total_frames": 10}, run_dir="run").run()
    with pytest.raises(SetupError, match=r"groups\.helper\.members cannot change"):
        resume("run", groups={"helper": {"members": ["agent_1"]}})
    resumed = resume("run", total_frames=20)
    resumed.run()
    assert torch.equal(weights(resumed), weights(whole))


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"x": ["a_9"]}, "there is no agent 'a_9'"),
        ({"x": ["a_0", "b"]}, "a_0 and b differ in spaces"),
        ({"x": ["a_0"], "y": ["a_0"]}, "a_0 is in both x and y"),
        ({"a": ["a_0"]}, "leaves out a_1"),
        ({"next": ["a_0"]}, "cannot be the name"),
        ({"x/y": ["a_0"]}, "cannot be the name"),
    ],
)
def test_members_that_make_no_group_are_refused(chosen, message):
    with pytest.raises(SetupError, match=message):
        group_agents(["a_0", "a_1", "b"], [1, 1, 2], chosen)


@pytest.mark.slow
def test_a_run_that_a_function_plays_alone_scores_it(capsys):
    player = f"{__file__}:opens_the_right_door"
    settings = {"env": pettingzoo_envs.path("Doors"), "played_by": player, "eval_episodes": 2}
    settings |= {"curriculum": {"prize": 3}, "total_frames": 20}
    row = build(**settings, run_dir="run").run()
    assert (row["walker/eval/return"], row["walker/train/return"], row["updates"]) == (6, 6, 0)
    assert "No policy" not in capsys.readouterr().out
    assert Path("run/curves.png").exists()
    assert evaluate("run", 3, best=True)["walker"].tolist() == [6, 6, 6]
    assert resume("run", total_frames=30).run()["frames"] == 30
    with pytest.raises(SetupError, match="functions play every group"):
        load_policy("run")
    with pytest.raises(SetupError, match="Score played_by with mappo"):
        build("qmix", **settings)


@pytest.mark.parametrize(("rule", "expected"), [("ignore", 2), ("count", 2 + 3 * 10)])
def test_a_player_s_return_follows_inactive_rewards(rule, expected):
    kwargs = {"drop_at": 2, "late_reward": 10.0, "constant_reward": 1.0}
    groups = helper(member="agent_2")
    pipeline = build(env=GATHER, env_kwargs=kwargs, groups=groups, inactive_rewards=rule)
    with closing(pipeline):
        assert next(pipeline)["helper/train/return"] == expected


def act(space, action, active=True, mask=None):
    agent = Spaces(spaces.Box(0, 1, (1,)), space, masked=mask is not None, agents=1)
    inputs = {"observation": torch.zeros(1, 1, 1), "active": torch.full((1, 1, 1), active)}
    if mask is not None:
        inputs["action_mask"] = torch.tensor([[mask]]).bool()
    return FixedPolicy(lambda _: np.array([action]), agent).act(inputs)["action"][0, 0].numpy()


@pytest.mark.parametrize(
    ("space", "action"),
    [
        (spaces.Discrete(4), 4),
        (spaces.Discrete(4, start=1), 0),
        (spaces.Discrete(4), 1.9),
        (spaces.Discrete(4), np.nan),
        (spaces.MultiDiscrete([2, 5]), [4, 1]),
        (spaces.MultiBinary(2), [256, 1]),
        (spaces.Box(0, 9, (1,), np.int32), [0.5]),
        (spaces.Box(-2, 2, (2,)), [0, 2.01]),
        (spaces.Box(-2, 2, (2,)), [np.nan, 0]),
        (spaces.Box(-np.inf, np.inf, (1,)), [np.inf]),
    ],
)
def test_an_action_outside_its_space_is_refused_unless_the_agent_is_inactive(space, action):
    with pytest.raises(
        SetupError, match=r"played_by: <lambda> gave the action .* not in the space"
    ):
        act(space, action)
    instead = act(space, action, active=False)
    assert space.contains(instead)
    assert np.isfinite(instead).all()


@pytest.mark.parametrize(
    ("space", "action", "sent"),
    [
        (spaces.Discrete(4, start=1), 4.0, 4),
        (spaces.MultiBinary(2), [True, False], [1, 0]),
        (spaces.Box(-1, 1, (2,)), [1 + 1e-6, -0.5], [1, -0.5]),
    ],
)
def test_an_action_that_differs_only_in_type_or_by_rounding_is_taken(space, action, sent):
    assert act(space, action).tolist() == sent


def test_an_action_must_keep_to_the_mask():
    space, mask = spaces.MultiDiscrete([2, 3], start=[1, 0]), [0, 1, 1, 0, 1]
    assert act(space, [2, 2], mask=mask).tolist() == [2, 2]
    for action in ([1, 2], [2, 1]):
        act(space, action, active=False, mask=mask)
        with pytest.raises(SetupError, match=r"the mask \[0, 1, 1, 0, 1\] forbids"):
            act(space, action, mask=mask)


@pytest.mark.slow
def test_compiled_acting_is_checked_too(without_inductor, caplog):
    settings = {"env": GATHER, "groups": helper("drifts_off"), "max_episode_steps": 20}
    pipeline = build(**settings, compile=True)
    next(pipeline)
    assert "without compilation" not in caplog.text
    with pytest.raises(SetupError, match=r"drifts_off gave the action \[1\.14"):
        next(pipeline)


@pytest.mark.parametrize("setting", [{"lr": 1.0}, {"frozen": False}, {"init_from": "run"}])
def test_a_played_group_takes_no_other_settings(setting):
    config_class, message = load_recipe("qmix").Config, f"blue.{min(setting)} can have no effect"
    with pytest.raises(SetupError, match=message):
        config_class(groups={"blue": {"played_by": BALANCE} | setting})
    with pytest.raises(SetupError, match=message):
        config_class(played_by=BALANCE, groups={"blue": setting})


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("mappo", "memory"),
        ("mappo", "actor"),
        ("maddpg", "encoder"),
        ("masac", "critic"),
        ("qmix", "actor"),
    ],
)
def test_a_played_group_takes_no_parts(name, part):
    message = f"{part}: a function plays the group"
    with pytest.raises(SetupError, match=message):
        build(name, {part: {"helper": nn.Identity}}, env=GATHER, groups=helper())
    with pytest.raises(SetupError, match=message):
        build(name, {part: nn.Identity}, env=GATHER, played_by=BALANCE)


@pytest.mark.parametrize("name", quick_only(["mappo", "maddpg", "masac", "qmix"], "mappo"))
def test_a_setting_that_its_own_group_does_not_use_is_reported(name, caplog):
    own = {"hidden_sizes": [4], "lr": 0.5, "gamma": 0.5, "minibatch_size": 5}
    groups = {"still": own | {"members": ["agent_0"], "frozen": True}, "agents": own}
    build(name, env=GATHER, groups=groups).close()
    unused = "gamma or lr or minibatch_size" if name == "mappo" else "lr or minibatch_size"
    assert [message for message in caplog.messages if "No part" in message] == [
        f"No part of the group 'still' uses {unused}, so setting it has no effect."
    ]


@pytest.mark.slow
def test_init_from_beside_a_played_group():
    first = build(env=GATHER, groups=helper(), total_frames=10, run_dir="run")
    first.run()
    learns = {"members": ["agent_0"]}
    with pytest.raises(SetupError, match=r"'helper': a function played .*init_from: null"):
        build(env=GATHER, groups={"helper": learns}, init_from="run")
    afresh = build(env=GATHER, groups={"helper": learns | {"init_from": None}}, init_from="run")
    with closing(afresh):
        own, trained = (one.learners["agents"].actor for one in (afresh, first))
        torch.testing.assert_close(own.state_dict(), trained.state_dict())
        afresh.finish()
    # A group that is played now takes nothing from a run in which it learnt.
    build(env=GATHER, groups=helper(), init_from=afresh.run_dir).close()
