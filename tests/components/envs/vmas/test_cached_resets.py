import signal
import time

import pytest
import torch

from truestep.components import VmasWorlds
from truestep.components.envs.vmas.scenario import BATCHED_RESET_SCENARIOS
from truestep.components.envs.vmas.state import state_roots, world_tensors

import hazards


def only(world, worlds=4):
    return torch.arange(worlds) == world


def step(envs):
    return envs.advance(envs.full_action_spec.zero())


def count_resets(envs, monkeypatch):
    calls, reset = [], envs._simulator.reset
    monkeypatch.setattr(envs._simulator, "reset", lambda **kw: calls.append(1) or reset(**kw))
    return calls


def test_one_reset_gives_every_world_a_start_of_its_own(monkeypatch):
    envs = VmasWorlds(hazards.Pair, 4, spare_starts=True)
    envs.restart()
    resets, starts = count_resets(envs, monkeypatch), []
    for world in [0, 1, 2, 3, 3, 2, 1, 0]:
        step(envs)
        starts.append(tuple(envs.restart(only(world))["agents"]["observation"][world, 0].tolist()))
        assert envs.scenario.time[world] == 0
    assert len(resets) == 2
    assert len(set(starts)) == 8


@pytest.mark.parametrize(
    "name",
    [
        name if name == "balance" else pytest.param(name, marks=pytest.mark.slow)
        for name in sorted(BATCHED_RESET_SCENARIOS)
    ],
)
def test_a_spare_start_is_what_a_reset_with_the_same_draws_would_give(name):
    spared, plain = (VmasWorlds(name, 4, spare_starts=spare) for spare in (True, False))
    spared.restart()
    step(spared)
    stream_of_first_reset = list(spared._random)
    spared.restart(only(0))
    spared.advance(spared.full_action_spec.rand())
    plain.restore_simulators(spared.save_simulators())
    stream = spared._random[0]
    observations = spared.restart(only(2))
    if torch.equal(spared._random[0], stream):
        plain._random[:] = stream_of_first_reset
    torch.testing.assert_close(observations, plain.restart(only(2)), rtol=0, atol=0)
    states = [
        {place.path: place.value for place in world_tensors(state_roots(envs.scenario), 4)}
        for envs in (spared, plain)
    ]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_changed_attribute_counts_at_the_next_start():
    envs = VmasWorlds(hazards.Pair, 4, spare_starts=True)
    envs.restart()
    step(envs)
    envs.restart(only(0))
    envs.scenario.spread = 0.0
    assert not envs.restart(only(1))["agents"]["observation"][1].any()


def levels_after_a_raise(scenario):
    envs = VmasWorlds(scenario, 4, spare_starts=True)
    envs.restart()
    envs.restart(only(0))
    envs.scenario.raise_level()
    envs.restart(only(1))
    return envs.scenario.episode_level


@pytest.mark.parametrize(
    "scenario", [hazards.LevelByAssignment, hazards.LevelByTo, hazards.LastLength]
)
def test_a_tensor_that_the_reset_only_assigns_counts_as_read(scenario):
    assert levels_after_a_raise(scenario)[1] == 5


@pytest.mark.parametrize(
    ("scenario", "cause"),
    [(hazards.LevelInFile, "calls "), (hazards.LevelInSharedValue, "uses 'shared'")],
)
def test_a_reset_that_cannot_be_watched_runs_every_time(
    scenario, cause, caplog, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    assert levels_after_a_raise(scenario)[1] == 5
    (line,) = caplog.messages
    assert cause in line


def test_a_start_that_depends_on_the_past_is_never_made_ahead():
    envs = VmasWorlds(hazards.EpisodeCounter, 4, spare_starts=True)
    envs.restart()
    for world in range(4):
        step(envs)
        assert envs.restart(only(world))["agents"]["observation"][world, 0, 0] == world + 1


def test_a_reset_that_changes_python_state_runs_every_time():
    class Counting(hazards.Pair):
        episodes = 0

        def reset_world_at(self, env_index=None):
            self.episodes += 1
            super().reset_world_at(env_index)

    envs = VmasWorlds(Counting, 4, spare_starts=True)
    envs.restart()
    before = envs.scenario.episodes
    for world in range(4):
        envs.restart(only(world))
    assert envs.scenario.episodes == before + 4


def test_a_seed_decides_all_later_starts():
    used, fresh = (VmasWorlds(hazards.Pair, 4, spare_starts=True) for _ in range(2))
    used.restart()
    used.restart(only(0))
    starts = []
    for envs in (used, fresh):
        envs.set_seed(3)
        envs.restart()
        starts.append(envs.restart(only(1)))
    torch.testing.assert_close(*starts, rtol=0, atol=0)


def test_a_signal_that_arrives_during_a_reset_changes_nothing(caplog):
    def starts():
        envs = VmasWorlds("navigation", 4, spare_starts=True)
        envs.set_seed(0)
        envs.restart()
        return [envs.restart(only(world % 4))["agents"]["observation"] for world in range(12)]

    expected, handled = starts(), []
    usual = signal.signal(signal.SIGALRM, lambda *_: handled.append(time.time()))
    signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
    try:
        found = starts()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual)
    assert handled
    assert all(map(torch.equal, found, expected))
    assert not caplog.messages
