import pytest
import torch

from truestep.components import SetupError, VmasWorlds
from truestep.components.envs.vmas.scenario import BATCHED_RESET_SCENARIOS

import scenarios
from helpers import quick_only


def random_actions(envs):
    return envs.full_action_spec.rand()


def observations(envs, step):
    return torch.cat(
        [
            torch.cat(
                [step[g]["observation"], step[g].get("reward", step[g]["observation"])], -1
            ).flatten(1)
            for g in envs.groups
        ],
        1,
    )


@pytest.mark.parametrize(
    "scenario",
    [*quick_only(sorted(BATCHED_RESET_SCENARIOS), "balance", "navigation"), scenarios.Gather],
)
def test_unfinished_worlds_go_on_exactly_as_they_would_have(scenario):
    reset, untouched = (VmasWorlds(scenario, 4, seed=1) for _ in range(2))
    assert reset.batched_reset == isinstance(scenario, str)
    finished = torch.tensor([False, False, True, False])
    reset.restart()
    untouched.restart()
    for step in range(8):
        if step == 4:
            reset.restart(finished)
            # A reset draws numbers, and some scenarios draw observation noise from the same stream.
            reset._random[:] = untouched._random
        actions = random_actions(reset)
        first, second = (observations(envs, envs.advance(actions)) for envs in (reset, untouched))
        assert torch.equal(first[~finished], second[~finished])
    assert not torch.equal(first[finished], second[finished])


def test_a_scenario_can_opt_in_to_batched_resets():
    class Opted(scenarios.Gather):
        batched_reset = True

        def reset_world_at(self, env_index=None):
            assert env_index is None
            super().reset_world_at()

    envs = VmasWorlds(Opted, 2)
    envs.restart()
    envs.advance(random_actions(envs))
    envs.restart(torch.tensor([False, True]))
    assert envs.scenario.time.tolist() == [1, 0]


def test_the_time_limit_truncates():
    envs = VmasWorlds(scenarios.Gather, 2, max_episode_steps=2, scenario_kwargs={"ends": [1, 9]})
    envs.restart()
    first = envs.advance(random_actions(envs))
    envs.restart(first["done"][:, 0])
    second = envs.advance(random_actions(envs))
    assert second["terminated"][:, 0].tolist() == [True, False]
    assert second["truncated"][:, 0].tolist() == [False, True]


@pytest.mark.parametrize(
    ("scenario", "kwargs", "sizes"),
    [
        ("balance", {"n_agents": 4}, {"agents": 4}),
        ("simple_tag", {}, {"adversary": 3, "agent": 1}),
        ("simple_speaker_listener", {}, {"speaker": 1, "listener": 1}),
        (scenarios.Gather, {"unlike": True}, {"agent_0": 2, "agent_1": 1}),
    ],
)
def test_groups(scenario, kwargs, sizes):
    envs = VmasWorlds(scenario, 2, scenario_kwargs=kwargs)
    assert {name: spaces.agents for name, spaces in envs.groups.items()} == sizes


def test_each_agent_gets_its_own_action_when_groups_interleave():
    envs = VmasWorlds(scenarios.Gather, 1, scenario_kwargs={"unlike": True})
    envs.restart()
    pushes = {
        "agent_0": torch.tensor([[[0.1, 0], [0.3, 0]]]),
        "agent_1": torch.tensor([[[0.2, 0]]]),
    }
    envs.advance({group: {"action": action} for group, action in pushes.items()})
    forces = [agent.action.u[0, 0].item() for agent in envs.scenario.world.agents]
    assert forces == pytest.approx([0.1, 0.2, 0.3])


@pytest.mark.parametrize(
    ("scenario", "kwargs", "message"),
    [
        ("navigaton", {}, "did you mean 'navigation'"),
        ("navigation", {"n_agent": 3}, "does not use the env_kwargs {'n_agent': 3}"),
        ("navigation", {"max_steps": 3}, "use max_episode_steps"),
        ("navigation", {"world_spawning_x": 0, "world_spawning_y": 0}, "finds no room"),
    ],
)
def test_mistakes_are_named(scenario, kwargs, message):
    with pytest.raises(SetupError, match=message):
        VmasWorlds(scenario, 2, scenario_kwargs=kwargs)
