"""Environments and settings that a multi-agent recipe could quietly get wrong."""

from contextlib import closing

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

from truestep.components.envs.pettingzoo.envs import PettingZooEnvs
from truestep.pipelines.runs.origin import load_recipe

import pettingzoo_envs
import scenarios
from helpers import quick_only, take, weights

IMAGE = spaces.Box(0, 255, (8, 8, 3), np.uint8)
GREY = np.full(IMAGE.shape, 51, np.uint8)


class Named(scenarios.Gather):
    def make_world(self, batch_dim, device, name):
        world = super().make_world(batch_dim, device)
        for index, agent in enumerate(world.agents[:2]):
            agent._name = f"{name}_{index}"
        return world


class Pictures(ParallelEnv):
    def __init__(self, state=None, state_space=None):
        self.possible_agents, self._state, self.state_space = ["a_0", "a_1"], state, state_space

    def observation_space(self, agent):
        return spaces.Dict(count=spaces.Box(0, 255, (1,), np.uint8), view=IMAGE)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def state(self):
        return super().state() if self._state is None else self._state

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {a: {"count": np.array([7], np.uint8), "view": GREY} for a in self.agents}, {}

    def step(self, actions):
        return self.reset()[0], dict.fromkeys(self.agents, 0.0), {}, {}, {}


def build(name, parts=None, **settings):
    recipe = load_recipe(name)
    usual = {"num_envs": 2, "eval_episodes": 0, "hidden_sizes": [8], "minibatch_size": 5}
    if name == "mappo":
        usual |= {"frames_per_batch": 10, "epochs": 1}
    else:
        usual |= {"frames_per_iteration": 10, "warmup_frames": 4, "buffer_size": 50}
    return recipe.build(recipe.Config(**usual | settings), **parts or {})


@pytest.mark.parametrize(
    ("state", "space", "expected"),
    [
        (GREY, None, [0.2]),
        (GREY, IMAGE, [0.2]),
        (GREY.astype(np.float32), spaces.Box(0, 102, IMAGE.shape), [0.5]),
        ({"a": 1, "b": GREY}, spaces.Dict(a=spaces.Discrete(2), b=IMAGE), [0, 0.2, 1]),
        (np.array([3, 200], np.uint8), None, [3, 200]),
    ],
)
def test_the_pixels_of_a_state_are_scaled_and_its_other_numbers_are_not(state, space, expected):
    with closing(PettingZooEnvs(lambda: Pictures(state, space))) as envs:
        step = envs.rollout(1)
    for key in ("state", ("next", "state")):
        assert step[key].dtype == torch.float32
        assert step[key].unique().tolist() == pytest.approx(expected)


def test_mappo_s_joined_state_has_pixels_scaled():
    parts = {"env": Pictures, "encoder": lambda space: Flat()}
    with closing(build("mappo", parts)) as pipeline:
        view = pipeline.learner.stages[0](pipeline.collector.rollout())
    for key in ("state", ("next", "state")):
        assert view[key].unique().tolist() == pytest.approx([0.2, 7])
    assert view["observation", "view"].max() == 51


class Flat(torch.nn.Module):
    def forward(self, parts):
        return parts["vector"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "groups"),
    [
        ("mappo", ["action", "state"]),
        ("maddpg", ["index", "other_groups", "td_error"]),
        ("masac", ["action", "state", "priority_weight"]),
        ("qmix", ["active", "reward"]),
    ],
)
def test_a_group_may_be_named_like_an_entry_of_a_minibatch(name, groups):
    settings = {"env": f"{__file__}:Named"}
    if name != "mappo":
        settings |= {"prioritized_replay": True, "n_step": 2, "updates_per_frame": 0.25}
    for group in groups:
        with closing(build(name, env_kwargs={"name": group}, **settings)) as pipeline:
            before = weights(pipeline)
            assert take(pipeline, 1)[0][f"{group}/updates"] > 0
            assert not torch.equal(weights(pipeline), before)


@pytest.mark.parametrize("name", quick_only(["masac", "mappo"], "masac"))
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (pettingzoo_envs.path("Doors"), {"continuous_actions": True}),
        (
            pettingzoo_envs.path("Doors"),
            {"continuous_actions": False, "multidiscrete_actions": True},
        ),
        (scenarios.path("Gather"), {"action_masks": False}),
        (scenarios.path("Gather"), {"env_workers": True, "replay_episodes": True}),
    ],
    ids=["continuous", "multidiscrete", "masks", "workers and replays"],
)
def test_settings_for_the_other_kind_of_environment_are_reported(name, env, settings, caplog):
    build(name, env=env, **settings).close()
    (message,) = caplog.messages
    assert message.startswith(f"No part of this run uses {' or '.join(settings)},")
    assert ("env_kwargs" in message) == ("Doors" in env)


def test_a_run_s_own_settings_are_not_reported_when_they_are_given_again(caplog):
    with closing(build("mappo", env=pettingzoo_envs.path("Doors"))) as pipeline:
        build("mappo", **pipeline.config.to_data()).close()
    assert not caplog.messages
