"""Groups that a fixed function plays, stacks of frames, and what else a team's source gives."""

from contextlib import closing

import pytest
import torch
from torchrl.envs import RewardScaling, VmasEnv
from vmas.scenarios.balance import HeuristicPolicy

from truestep.components import SetupError, VmasWorlds
from truestep.components.policies.fixed import FixedPolicy
from truestep.pipelines.runs.origin import load_recipe
from truestep.recipes import mappo

import pettingzoo_envs
import scenarios
from helpers import quick_only, take, weights


def build(recipe=mappo, **settings):
    batch = "frames_per_batch" if recipe is mappo else "frames_per_iteration"
    usual = {"num_envs": 2, batch: 10, "total_frames": 100, "eval_episodes": 0}
    usual |= {"hidden_sizes": [8], "minibatch_size": 10, "preset": False}
    return recipe.build(recipe.Config(**usual | settings))


class NotAPlayer:
    pass


def flee(observation):
    return -observation[:, 2:4].sign()


def push_right(observation):
    return torch.full((len(observation),), 2)


def too_wide(observation):
    return observation


def played(name):
    return {"env": "simple_tag", "groups": {"agent": {"played_by": f"{__file__}:{name}"}}}


@pytest.mark.parametrize("frames", [1, 2])
def test_a_function_plays_its_group_from_the_newest_frame(frames):
    with closing(build(**played("flee"), frame_stack=frames)) as pipeline:
        own = next(iter(pipeline.collector))["agent"]
        newest = own["observation"] if frames == 1 else own["observation"][..., -1, :]
        assert torch.equal(own["action"], -newest[..., 2:4].sign())


@pytest.mark.parametrize("name", quick_only(["mappo", "maddpg", "masac", "qmix"], "mappo"))
def test_every_kind_of_recipe_learns_against_it(name):
    settings = played("push_right" if name == "qmix" else "flee")
    settings |= {} if name == "mappo" else {"warmup_frames": 10}
    with closing(build(load_recipe(name), **settings, max_episode_steps=5)) as pipeline:
        row = take(pipeline, 3)[-1]
        assert row["adversary/updates"] > 0
        assert "agent/updates" not in row
        assert row["agent/train/return"] is not None
        assert pipeline.evaluate(1).keys() == {"adversary", "agent"}


def test_a_vmas_heuristic_acts_as_it_does_in_vmas():
    worlds = VmasWorlds("balance", 3)
    seen = worlds.restart()["agents"]
    action = FixedPolicy(HeuristicPolicy, worlds.groups["agents"]).act(seen)["action"]
    for index, agent in enumerate(worlds.scenario.world.agents):
        expected = HeuristicPolicy(True).compute_action(
            seen["observation"][:, index], agent.u_range
        )
        assert torch.equal(action[:, index], expected)
    assert action.any()


def test_a_player_that_asks_for_the_mask_gets_it():
    with closing(build(env=pettingzoo_envs.path("Doors"))) as pipeline:
        envs = pipeline.collector.env
        seen = envs.restart()["walker"]
        player = FixedPolicy(
            lambda _, action_mask: action_mask.int().argmax(-1), envs.groups["walker"]
        )
        assert torch.equal(player.act(seen)["action"], seen["action_mask"].int().argmax(-1))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("fle", "played_by: .* did you mean 'flee'"),
        ("NotAPlayer", "neither a function nor"),
        ("too_wide", r"too_wide gave an action of shape \(2, 14\), .* need \(2, 2\)"),
    ],
)
def test_a_wrong_player_is_named(name, message):
    with pytest.raises(SetupError, match=message):
        next(build(**played(name)))


def test_stacks_follow_each_world_s_own_episode():
    settings = {"env": scenarios.path("Gather"), "env_kwargs": {"ends": [2, 9]}, "frame_stack": 3}
    with closing(build(**settings)) as pipeline:
        batch = next(iter(pipeline.collector))
    times = batch["agents", "observation"][:, :4, 0, :, -1].int().tolist()
    assert times[0] == [[0, 0, 0], [0, 0, 1], [0, 0, 0], [0, 0, 1]]
    assert times[1] == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]]
    assert batch["next", "agents", "observation"][0, 1, 0, :, -1].tolist() == [0, 1, 2]


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_stacks_and_players_resume_exactly(compile, without_inductor, caplog):
    whole, second = (build(**played("flee"), frame_stack=3, compile=compile) for _ in range(2))
    with closing(whole), closing(second):
        next(whole)
        second.load_state_dict(whole.state_dict())
        next(second), next(whole)
        assert torch.equal(weights(second), weights(whole))
    assert "without compilation" not in caplog.text


def test_a_torchrl_environment_with_groups_is_trained_and_evaluated_with_its_transforms():
    def make(num_envs):
        env = VmasEnv(scenarios.Gather(), num_envs=num_envs, constant_reward=1.0)
        return env.append_transform(RewardScaling(0, 0.5, in_keys=[env.reward_key]))

    sizes = {"num_envs": 2, "frames_per_batch": 8, "max_episode_steps": 4, "eval_episodes": 0}
    with closing(mappo.build(mappo.Config(**sizes, epochs=1), env=make)) as pipeline:
        assert next(pipeline)["agents/train/return"] == 2
        assert pipeline.evaluate(2)["agents"].tolist() == [2, 2]
    with pytest.raises(SetupError, match="CatFrames"):
        mappo.build(mappo.Config(**sizes, frame_stack=2), env=make)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_scenario_s_vector_and_nested_info_is_logged_and_the_rest_is_named(compile):
    class Talkative(scenarios.Gather):
        def info(self, agent):
            pair = torch.stack([self.time, -self.time], -1)
            return {
                "pair": pair,
                "deep": {"one": 1},
                "text": "a",
                "map": self.time[:, None].repeat(1, 17),
            }

    worlds = VmasWorlds(Talkative, 2, compile=compile)
    worlds.rollout(3)
    info = {key.removeprefix("agents/info/"): sums for key, sums in worlds.pop_info().items()}
    logged = {"pair/0": (36, 18), "pair/1": (-36, 18), "deep/one": (18, 18)}
    assert info == logged | {"text": (0, 0), "map": (0, 0)}
    assert not compile or worlds.compiled_step.compiled_steps == 2
