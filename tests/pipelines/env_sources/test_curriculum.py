"""Attributes of an environment that follow schedules."""

from contextlib import closing

import gymnasium
import numpy as np
import pytest
import torch

from truestep.components import SetupError
from truestep.recipes import mappo, ppo, sac

import pettingzoo_envs
import scenarios
from helpers import take, weights

# 1, 0, -1 and -2 in four iterations, and -3 at the end.
FALLING = {"kind": "linear", "start": 1, "end": -3}


def build(recipe, env, curriculum, **settings):
    usual = {"num_envs": 2, "frames_per_batch": 14, "total_frames": 56, "eval_episodes": 0}
    settings = usual | {"hidden_sizes": [8], "preset": False, "epochs": 1} | settings
    if recipe is sac:
        settings["frames_per_iteration"] = settings.pop("frames_per_batch")
        del settings["epochs"]
    return recipe.build(recipe.Config(env=env, curriculum=curriculum, **settings))


class Paid(gymnasium.Env):
    """Pays its wage three times, and shows the wage with which the episode began."""

    observation_space, action_space = (gymnasium.spaces.Box(-9, 9, (1,)) for _ in range(2))
    wage = 7

    def reset(self, seed=None, options=None):
        self.time, self.first = 0, np.array([self.wage], np.float32)
        return self.first, {}

    def step(self, action):
        self.time += 1
        return self.first, self.wage, self.time == 3, False, {"first": float(self.first[0])}


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        (ppo, {}),
        (sac, {}),
        pytest.param(ppo, {"env_workers": True}, marks=pytest.mark.slow),
    ],
)
def test_gymnasium_gets_each_value_as_logged_and_evaluation_the_last(recipe, settings):
    env, settings = f"{__file__}:Paid", settings | {"frames_per_batch": 6, "total_frames": 24}
    with closing(build(recipe, env, {"wage": FALLING}, **settings)) as pipeline:
        rows = take(pipeline, 3)
        assert [row["curriculum/wage"] for row in rows] == [1, 0, -1]
        assert [row["train/return"] for row in rows] == [3, 0, -3]
        assert rows[0]["info/first"] == 1
        assert pipeline.evaluate(2)[""].tolist() == [-9, -9]


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_scenario_gets_each_value_and_is_traced_once(compile, without_inductor):
    settings = {"env_kwargs": {"constant_reward": 9.0}, "max_episode_steps": 7, "compile": compile}
    curriculum = {"constant_reward": FALLING, "world.agents.0.mass": 2.5}
    with closing(build(mappo, scenarios.path("Gather"), curriculum, **settings)) as pipeline:
        assert [row["agents/train/return"] for row in take(pipeline, 3)] == [7, 0, -7]
        assert pipeline.evaluate(1)["agents"].tolist() == [-21]
        worlds = pipeline.collector.env
        assert worlds.scenario.world.agents[0].mass == 2.5
        if compile:
            assert worlds.compiled_step.compiled_steps == 20
            assert len(worlds.compiled_step.state_dict()["paths"]) == 1


def test_pettingzoo_gets_each_value():
    curriculum = {"prize": {"kind": "piecewise", "points": [[0, 0], [14, -1]]}}
    with closing(build(mappo, pettingzoo_envs.path("Doors"), curriculum)) as pipeline:
        first, second = (row["walker/train/return"] for row in take(pipeline, 2))
        assert first == 0 > second


@pytest.mark.parametrize(
    ("recipe", "env", "name"),
    [
        (ppo, "Pendulum-v1", "g"),
        (mappo, "balance", "fall_reward"),
        (mappo, "mpe2.simple_spread_v4:parallel_env", "world.damping"),
        (mappo, pettingzoo_envs.path("SavedDoors"), "prize"),
    ],
)
def test_an_episode_that_spans_several_values_resumes_exactly(recipe, env, name, caplog):
    curriculum = {name: {"kind": "linear", "start": 0.9, "end": 0.1}}
    whole, second = (build(recipe, env, curriculum) for _ in range(2))
    with closing(whole), closing(second):
        take(whole, 2)
        second.load_state_dict(whole.state_dict())
        assert next(second) | {"seconds": 0} == next(whole) | {"seconds": 0}
        assert torch.equal(weights(second), weights(whole))
    assert "not restored" not in caplog.text


def test_a_schedule_without_an_end_stops_where_the_run_does():
    decay = {"kind": "exponential", "start": 1, "rate": 0.1, "clock": "iterations"}
    with closing(build(ppo, f"{__file__}:Paid", {"wage": decay})) as pipeline:
        assert pipeline.evaluate(1)[""] == pytest.approx(3 * np.exp(-0.4))


@pytest.mark.parametrize(
    ("recipe", "env", "name", "message"),
    [
        (ppo, "CartPole-v1", "gravty", "CartPoleEnv has no 'gravty' to set; .* 'gravity'"),
        (ppo, "CartPole-v1", "kinematics_integrator", "is a str, which is not a number"),
        (mappo, "balance", "world.agents.7.mass", "list has no '7'"),
        (mappo, pettingzoo_envs.path("Doors"), "price", "Doors has no 'price' to set; .* 'prize'"),
    ],
)
def test_an_attribute_that_does_not_exist_is_an_error(recipe, env, name, message):
    with pytest.raises(SetupError, match=f"curriculum: .*{message}"):
        build(recipe, env, {name: 1.0})
