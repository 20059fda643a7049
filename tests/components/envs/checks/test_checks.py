"""`truestep check` names each mistake, and its quick parts leave a run as it was."""

import re
from contextlib import closing

import numpy as np
import pytest
import torch

from truestep.components.compile.check import check_env
from truestep.components.errors import SetupError
from truestep.pipelines.cli.commands import check
from truestep.recipes import mappo

import mistakes
import pettingzoo_envs
from helpers import quick_only, weights

MISTAKES = {
    "FalsyIndex": "problem Resetting world 0 changes scenario.goal, scenario.time .*`if not env_",
    "FalsyIndexWithJoint": "problem Resetting world 0 changes scenario.goal, .*`if not env_",
    "CountsStepsAndKeepsTime": "problem After a reset of world 0, .* keeps scenario.time",
    "ReadsItsRing": r"problem .* observation\(\) changes scenario.ring.rows",
    "IgnoresIndex": "problem Resetting world 1 changes scenario.goal, scenario.time in the other",
    "ReplacesAllRows": "problem Resetting world 1 changes scenario.distance in the other worlds",
    "SharedClock": "problem Resetting world 1 changes scenario.clock, which all worlds share",
    "KeepsTime": "problem After a reset of all worlds, .* keeps scenario.time",
    "KeepsTimeInOneWorld": "problem After a reset of world 0, .* keeps scenario.time",
    "ResetReadsWorld0": "problem After a reset of world 3, .* keeps scenario.time",
    "MeanOverWorlds": r"problem .* on the other worlds \(agents/reward at step 1\)",
    "ReadsWorld0": r"problem The results of world 3 depend .*agents/reward .* pos\[0\]",
    "ReadsTheGoalOfWorld0": "problem The results of world 3 depend .*agents/observation",
    "CountsInObservation": r"problem .* observation\(\) changes scenario.time\.",
    "CountsInBatches": r"note .* observation\(\) changes scenario.time\. With batched_reset",
    "EditsInObservation": r"problem .* observation\(\) changes agent_0.state.pos\.",
    "CountsInInfo": r"problem .* all, and info\(\) changes scenario.time\.",
    "GrowsAHistory": r"problem .* observation\(\) or info\(\) changes what later steps give",
    "OneStartForAll": "problem Starts are random, but all copies get the same one",
    "OneGoalForAll": "note A reset of all worlds gives .* same random values in scenario.goal",
    "NormWithoutDim": r"problem .* reward\(agent_0\) must be a tensor of shape \(7,\)",
    "JoinsAlongWorlds": "problem .* join its parts with dim=-1",
    "DividesByZero": "problem .* observation of group 'agents' contains NaN",
    "Squeezes": "problem It fails with a single world",
    "UnseededGenerator": "problem The same seed .* do not give the same episodes",
    "HidesState": r"problem A resumed run would differ .* scenario.winds \(count\)",
    "ShortStateDict": "problem A resumed run would differ",
    "UnsafeBatches": "problem batched_reset is set, but is not safe: .* scenario.scale",
    "SeedsEachReset": "note Every episode began with the same observations",
    "IgnoresArguments": "note A misspelt entry of env_kwargs",
    "LeavesTorch": "note The scenario LeavesTorch .*mistakes.py, line .* without compilation",
    "WalksOut": r"problem .* outside its space: element \[1\] was .* bounds are -1 and 1",
    "DrawsGlobally": "problem .* draws from the global generator",
    "ReadsTheClock": "problem The same seed .* do not give the same episodes",
    "KeepsItsClock": r"problem After a reset with a seed, .* \(done at step 1\)",
    "OneSeedForAll": "problem Starts are random, but all copies get the same one",
    "KeepsItsPrize": r"problem After a reset with a seed, .* \(walker/reward at step",
}


def report(env, steps=4, **options):
    return (f"{found.verdict} {found.text}" for found in check_env(env, steps=steps, **options))


@pytest.mark.parametrize("name", quick_only(MISTAKES, "FalsyIndex", "NormWithoutDim", "WalksOut"))
def test_a_mistake_is_named_and_nothing_else_comes_first(name):
    for line in report(getattr(mistakes, name)):
        if re.match(MISTAKES[name], line):
            return
        assert not line.startswith("problem")
    pytest.fail("it was not found")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "notes"),
    [
        (mistakes.Sound, ["set batched_reset = True"]),
        (mistakes.Walk, ["--replay-episodes, which is exact"]),
        (pettingzoo_envs.SavedDoors, []),
        ("mpe2.simple_spread_v4:parallel_env", []),
        ("Pendulum-v1", []),
        ("simple_adversary", ["cannot be reset together, because .*goal"]),
    ],
)
def test_a_sound_environment_passes(env, notes):
    lines = [line for line in report(env, steps=8) if not line.startswith("ok")]
    assert len(lines) == len(notes), lines
    assert all(re.match(f"note .*{text}", line) for text, line in zip(notes, lines, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("CountsInObservation", "ok Resetting one world leaves"),
        ("OneStartForAll", "set batched_reset"),
        ("OneGoalForAll", "set batched_reset"),
        ("KeepsARing", "problem|keeps scenario.began"),
        ("NoisySensor", "problem|observation"),
        ("UnseededGenerator", "problem (?!The same seed)"),
    ],
)
def test_nothing_is_said_that_would_mislead(name, wrong):
    lines = report(getattr(mistakes, name), compile=False)
    assert not [line for line in lines if re.search(wrong, line)]


@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [
        ("balanc", {}, "did you mean 'balance'"),
        ("Cartpole-v1", {}, "did you mean 'CartPole-v1'"),
        ("cartpole", {}, "not a Gymnasium environment.*CartPole"),
        ("Pendulum-v1", {"gravty": 1}, "do not fit"),
        (f"{mistakes.__file__}:Sound", {"n_agent": 1}, "does not use the env_kwargs"),
        (f"{mistakes.__file__}:Walk", {"length": 1}, "do not fit"),
    ],
)
def test_a_misspelt_name_is_no_problem_of_the_environment(env, kwargs, message):
    with pytest.raises(SetupError, match=message):
        next(check_env(env, kwargs))


def test_checking_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    list(check_env(mistakes.Walk, steps=2))
    assert torch.equal(torch.get_rng_state(), before)


def test_the_command_fails_only_for_a_problem(capsys):
    check([f"{mistakes.__file__}:Walk", "--steps", "4"])
    assert "No problem was found" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="1"):
        check([f"{mistakes.__file__}:WalksOut", "--steps", "4"])
    assert "has 1 problem." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        (mistakes.FalsyIndex, "`if not env_index`"),
        pytest.param(mistakes.CountsInObservation, "changes", marks=pytest.mark.slow),
    ],
)
def test_training_refuses_a_reset_that_disturbs_other_worlds(scenario, message):
    config = mappo.Config(num_envs=2, frames_per_batch=8, eval_episodes=0)
    with pytest.raises(SetupError, match=f"{message}.*check_scenario: false"):
        mappo.build(config, env=scenario)
    mappo.build(config.replace(check_scenario=False), env=scenario).close()


def test_training_warns_and_is_the_same_as_without_the_check(monkeypatch, caplog):
    scenario, warning = mistakes.UsesGlobals, "The same seed"

    def train():
        monkeypatch.setattr(mistakes, "GENERATOR", np.random.default_rng(0))
        monkeypatch.setattr(mistakes, "STARTS", 0)
        sizes = {"num_envs": 2, "frames_per_batch": 8, "hidden_sizes": [4], "epochs": 1}
        with closing(mappo.build(mappo.Config(**sizes, eval_episodes=0), env=scenario)) as run:
            next(run)
            return weights(run)

    checked = train()
    assert warning in caplog.text
    caplog.clear()
    monkeypatch.setattr(
        "truestep.components.envs.checks.before_training.refuse_faulty_scenario", lambda *_: None
    )
    assert torch.equal(train(), checked)
    assert warning not in caplog.text
