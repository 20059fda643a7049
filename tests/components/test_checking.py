"""`truestep check` names each mistake, and its quick parts leave a run as it was."""

import re
from contextlib import closing

import numpy as np
import pytest
import torch

from truestep.components.checking.suites import check_env
from truestep.recipes import mappo
from truestep.recipes.commands import check

import mistakes
import zoo_envs
from helpers import quick_only, weights

MISTAKES = {
    "FalsyIndex": "problem Resetting world 0 changes scenario.goal, scenario.time .*`if not env_",
    "IgnoresIndex": "problem Resetting world 1 changes scenario.goal, scenario.time in the other",
    "SharedClock": "problem Resetting world 1 changes scenario.clock, which all worlds share",
    "KeepsTime": "problem After a reset of all worlds, .* keeps scenario.time",
    "KeepsTimeInOneWorld": "problem After a reset of world 0, .* keeps scenario.time",
    "MeanOverWorlds": r"problem .* actions in others \(agents/reward at step 1\)",
    "NormWithoutDim": r"problem .* reward\(agent_0\) must be a tensor of shape \(7,\)",
    "JoinsAlongWorlds": "problem .* join its parts with dim=-1",
    "DividesByZero": "problem .* observation of group 'agents' contains NaN",
    "Squeezes": "problem It fails with a single world",
    "UnseededGenerator": "problem The same seed .* do not give the same episodes",
    "HidesState": r"problem A resumed run would go on differently .* scenario.winds \(count\)",
    "ShortStateDict": "problem A resumed run would go on differently",
    "UnsafeBatches": "problem batched_reset is set, but is not safe: .* scenario.scale",
    "SeedsEachReset": "note Every episode began with the same observations",
    "IgnoresArguments": "note A misspelt entry of env_kwargs",
    "LeavesTorch": "note The scenario LeavesTorch .*mistakes.py, line .* without compilation",
    "WalksOut": r"problem .* outside its space: element \[1\] was .* bounds are -1 and 1",
    "DrawsGlobally": "problem .* draws from the global generator",
    "ReadsTheClock": "problem The same seed .* do not give the same episodes",
}


def report(env, steps=4):
    return (f"{found.verdict} {found.text}" for found in check_env(env, steps=steps))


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
        (zoo_envs.SavedDoors, []),
        ("mpe2.simple_spread_v4:parallel_env", []),
        ("Pendulum-v1", []),
        ("simple_adversary", ["cannot be reset together, because .*goal"]),
    ],
)
def test_a_sound_environment_passes(env, notes):
    lines = [line for line in report(env, steps=8) if not line.startswith("ok")]
    assert len(lines) == len(notes), lines
    assert all(re.match(f"note .*{text}", line) for text, line in zip(notes, lines, strict=True))


def test_the_command_fails_only_for_a_problem(capsys):
    check.main([f"{mistakes.__file__}:Walk", "--steps", "4"])
    assert "No problem was found" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="1"):
        check.main([f"{mistakes.__file__}:WalksOut", "--steps", "4"])
    assert "has 1 problem." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("scenario", "warning"),
    [(mistakes.FalsyIndex, "`if not env_index`"), (mistakes.UsesGlobals, "The same seed")],
)
def test_training_warns_and_is_the_same_as_without_the_check(
    scenario, warning, monkeypatch, caplog
):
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
        "truestep.components.checking.before_training.warn_about_scenario", lambda *_: None
    )
    assert torch.equal(train(), checked)
    assert warning not in caplog.text
