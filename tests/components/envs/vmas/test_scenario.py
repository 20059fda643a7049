"""Scenarios with mistakes in them, and with awkward names."""

import sys

import numpy as np
import pytest
import torch

from truestep.components import (
    Actor,
    Encoder,
    EnvError,
    GroupPolicy,
    LeanCollector,
    Preprocessor,
    SetupError,
    VmasWorlds,
)
from truestep.components.networks.encoder import default_network

from odd_envs import play
from scenarios import Gather


def changed(method, result, from_step=0):
    """Gather, but from that step on `method` returns `result(what it would have returned)`."""

    def replacement(self, *args, **kwargs):
        usual = getattr(Gather, method)(self, *args, **kwargs)
        return result(usual) if self.time[0] >= from_step else usual

    replacement.__code__ = replacement.__code__.replace(co_name=method)
    return type("Odd", (Gather,), {method: replacement})


def fail(_):
    raise ValueError("two\nlines")


MISTAKES = [
    ("reward", lambda _: 1.0, r"reward\(agent_0\) must be a tensor of shape \(4,\).*type float"),
    ("reward", lambda _: None, r"reward\(agent_0\) must be .* but is None"),
    ("reward", lambda x: x.sum(), r"reward\(agent_0\) must be .* shape \(\)"),
    ("reward", lambda x: x.expand(2, 4).T, r"reward\(agent_0\) must be .* shape \(4, 2\)"),
    ("reward", lambda x: x.double() * 0 + 1e39, r"the reward .* too large for the float32"),
    ("done", lambda _: False, r"done\(\) must be .* type bool"),
    ("done", lambda x: x.any(), r"done\(\) must be .* shape \(\)"),
    ("info", lambda _: None, r"info\(agent_0\) must return a dict"),
    ("info", lambda _: {"active": torch.ones(3)}, r"info\(agent_0\)\['active'\] must be"),
    ("observation", lambda x: torch.cat([x, x]), r"observation\(agent_0\) .*\(8, 3\).*dim=-1"),
    ("observation", lambda x: x[:, :1], r"observation\(agent_0\) has the shape \(4, 1\)"),
    ("observation", lambda x: x.double() + 1e39, r"the observation .* too large for the float32"),
    ("reward", fail, r"reward raised ValueError: two lines \(.*test_scenario.py, line \d+\)$"),
    ("post_step", fail, "post_step raised ValueError"),
    ("process_action", fail, "process_action raised ValueError"),
    ("done", lambda _: sys.exit(0), r"done called sys.exit\(0\)"),
]


@pytest.mark.parametrize(("method", "result", "message"), MISTAKES)
def test_a_mistake_in_a_step_names_the_method(method, result, message):
    envs = VmasWorlds(changed(method, result, from_step=2), 4)
    envs.restart()
    with pytest.raises(EnvError, match=f"^Odd, step [23]: {message}"):
        play(envs, 3)


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("make_world", fail, "make_world raised ValueError: two lines"),
        ("reset_world_at", lambda _: sys.exit(), "reset_world_at called sys.exit"),
        ("observation", lambda x: torch.cat([x, x]), r"observation\(agent_0\) .*dim=-1"),
        ("observation", lambda _: None, r"observation\(agent_0\) .* but is None"),
        ("info", fail, "info raised ValueError"),
        ("make_world", lambda _: None, "make_world must return a World, but gave None"),
    ],
)
def test_a_mistake_at_the_start_names_the_method(method, result, message):
    with pytest.raises(SetupError, match=f"^the scenario Odd: {message}"):
        VmasWorlds(changed(method, result), 4)


def test_info_may_hold_plain_values():
    info = {"rate": 0.5, "rows": np.arange(4), "name": "text", "nothing": None, "active": True}
    envs = VmasWorlds(changed("info", lambda _: info), 4)
    envs.restart()
    play(envs, 1)
    logged = {"agents/info/rate": (6, 12), "agents/info/rows": (18, 12)}
    left_out = {"agents/info/name": (0, 0), "agents/info/nothing": (0, 0)}
    assert envs.pop_info() == logged | left_out


@pytest.mark.parametrize(
    ("names", "groups"),
    [
        (["collector_0", "next_0", "done_0"], ["collector_", "next_", "done_"]),
        (["truncated_0", "shape_0", "self_0"], ["truncated_", "shape_", "self_"]),
        (["next_0", "next__0", "reward_0"], ["next__", "next_", "reward"]),
        (["a-b_0", "a b_0", "a+b_0"], ["a_b", "a_b_"]),  # The second sees more than the others.
    ],
)
def test_agents_may_have_any_names(names, groups):
    class Named(Gather):
        def make_world(self, *args, **kwargs):
            world = super().make_world(*args, **kwargs)
            for agent, name in zip(world.agents, names, strict=True):
                agent._name = name
            return world

        def observation(self, agent):
            return {"shape": super().observation(agent)[:, : 3 if agent.name == names[1] else 2]}

    envs = VmasWorlds(Named, 2, max_episode_steps=2)
    assert list(envs.groups) == groups
    actors = {
        name: Actor(Encoder(Preprocessor(s.observation), default_network([4]), agents=s.agents), s)
        for name, s in envs.groups.items()
    }
    batch = LeanCollector(envs, GroupPolicy(actors), 6).rollout()
    assert batch["next", "done"][0, :, 0].tolist() == [False, True, False]
    assert sum(batch["next", group, "reward"].shape[2] for group in groups) == 3
    assert envs.rollout(3, break_when_any_done=False).shape == (2, 3)
