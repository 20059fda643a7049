import copy
import inspect
import io
import logging
import os
import random
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
import vmas
from torchrl.envs.utils import check_env_specs

from truestep.components import EnvError, SetupError, VmasWorlds

import hazards
import scenarios

NOT_COMPILING = {"discovery", "football", "road_traffic"}


def leaves(tree):
    if isinstance(tree, dict):
        return [leaf for value in tree.values() for leaf in leaves(value)]
    return [tree]


def play(worlds, steps, before_step=lambda worlds, step: None):
    """Everything that the worlds return. The actions depend only on the step's number."""
    seen = []
    for step in steps:
        torch.manual_seed(step)
        before_step(worlds, step)
        result = worlds.advance(worlds.full_action_spec.rand())
        seen += leaves(result)
        if result["done"].any():
            seen += leaves(worlds.restart(result["done"][:, 0]))
    return seen


def compiled_like_plain(scenario, steps=14, worlds=3, before_step=lambda *_: None, **options):
    """Checks that both give the same, and returns the compiled step."""
    runs = []
    for compile in (False, True):
        envs = VmasWorlds(scenario, worlds, compile=compile, **options)
        envs.restart()
        runs.append((play(envs, range(steps), before_step), envs.pop_info()))
    torch.testing.assert_close(runs[1], runs[0], rtol=1e-5, atol=1e-4, equal_nan=True)
    return envs.compiled_step


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.levelno == logging.WARNING]


def marked_line(scenario):
    lines, first = inspect.getsourcelines(scenario)
    return first + next(number for number, line in enumerate(lines) if "# here" in line)


@pytest.mark.parametrize(
    ("scenario", "reason"),
    [
        (hazards.Counter, "changes 'count'"),
        (hazards.GlobalCounter, "changes 'steps_taken'"),
        (hazards.ClosureCounter, "changes 'count'"),
        (hazards.ArrayCounter, "changes 'counts'"),
        (hazards.IteratorCounter, "uses the iterator 'ticks'"),
        (hazards.TensorInSet, "uses 'counts', whose content (set) cannot be watched"),
        (hazards.GrowingList, "changes 'history'"),
        (hazards.PythonRandom, "draws Python's random numbers"),
        (hazards.NumpyRandom, "draws NumPy's random numbers"),
        (hazards.OwnGenerator, "draws from the generator 'generator'"),
        (hazards.Clock, "calls time"),
        (hazards.ChangingNumber, "reads a number from a tensor"),
        (hazards.ThroughNumpy, "into Python data with numpy"),
        (hazards.VaryingShape, "applies sum to x[mask]"),
        (hazards.UnknownOperator, "calls aten.lgamma"),
        (hazards.SharedMemory, "shares memory"),
        (hazards.NewMemory, "other memory"),
    ],
)
@pytest.mark.slow
def test_what_cannot_be_compiled_gives_the_plain_results_and_one_line(scenario, reason, caplog):
    step = compiled_like_plain(scenario, steps=14 if scenario is hazards.ChangingNumber else 12)
    assert reason in step.given_up
    (line,) = warnings_in(caplog)
    assert reason in line
    assert f"hazards.py, line {marked_line(scenario)})" in line


def test_state_that_cannot_be_copied_is_left_to_the_plain_step():
    assert "cannot be copied" in compiled_like_plain(hazards.Sparse, steps=3).given_up


@pytest.mark.parametrize("scenario", [hazards.Flag, hazards.RareRandom])
def test_one_odd_step_falls_back_alone(scenario, caplog):
    step = compiled_like_plain(scenario)
    assert step.compiled_steps == 12  # All but that one, and the first.
    (line,) = warnings_in(caplog)
    assert f"hazards.py, line {marked_line(scenario)})" in line


@pytest.mark.parametrize(
    ("scenario", "paths"),
    [
        (hazards.Branch, 2),
        (hazards.TorchRandom, 1),
        (hazards.TwoNames, 1),
        (hazards.Network, 1),
        (hazards.TensorInList, 1),
        (hazards.NearnessPenalty, 1),
        (hazards.NearnessInPython, 2),
        (hazards.BeyondTheEnd, 1),
    ],
)
def test_what_a_naive_trace_gets_wrong_is_compiled_rightly(scenario, paths, caplog):
    step = compiled_like_plain(scenario, steps=11, worlds=2, max_episode_steps=5)
    assert (step.compiled_steps, len(step.state_dict()["paths"])) == (10, paths)
    assert not warnings_in(caplog)


def test_the_callers_random_numbers_are_left_alone():
    envs = VmasWorlds(hazards.TorchRandom, 2, compile=True)
    envs.restart()
    actions = envs.full_action_spec.rand()
    before = torch.get_rng_state(), random.getstate()
    for _ in range(3):
        envs.advance(actions)
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


def test_what_is_set_from_outside_counts_at_once(monkeypatch):
    def set_things(envs, step):
        monkeypatch.setitem(hazards.SETTINGS, "scale", 2.0 if step >= 5 else 1.0)
        monkeypatch.setattr(hazards.Curriculum, "mode", "far" if step == 7 else "near")
        if step == 3:
            envs.scenario.bonus = 1.0
        if step == 9:
            envs.scenario.world.agents[0].mass = 5.0
        if step == 11:
            envs.scenario.time += 3
            envs.scenario.world.agents[1].set_pos(torch.zeros(2), batch_index=0)
        envs.scenario.never_read = step

    step = compiled_like_plain(hazards.Curriculum, before_step=set_things)
    assert (step.compiled_steps, len(step.state_dict()["paths"])) == (13, 5)


def raise_level(envs, step):
    if step == 3:
        envs.scenario.raise_level()


@pytest.mark.parametrize(
    "scenario", [hazards.AsDict, hazards.AsTuple, hazards.DictOrder, hazards.SetOfAgents]
)
def test_a_change_to_what_is_read_indirectly_counts_at_once(scenario):
    assert compiled_like_plain(scenario, steps=5, before_step=raise_level).compiled_steps == 4


@pytest.mark.parametrize(
    "scenario",
    [
        hazards.SharedValue,
        hazards.ArrayArray,
        hazards.WeakRef,
        hazards.CachedLevel,
        hazards.SetOfObjects,
        hazards.ArrayOfObjects,
    ],
)
def test_what_cannot_be_watched_is_named_and_left_to_the_plain_step(scenario, caplog):
    assert compiled_like_plain(scenario, steps=5, before_step=raise_level).compiled_steps == 0
    (line,) = warnings_in(caplog)
    assert re.search("uses 'level'.*cannot be watched.*hazards.py, line", line)


def test_a_step_that_sets_a_variable_attribute_is_plain(caplog):
    def set_rate(envs, step):
        envs.scenario.rate = 1.0 if step < 3 else 0.5

    names = ["bonus", "rate"]
    compiled_like_plain(hazards.Decay, steps=5, before_step=set_rate, variable_attributes=names)
    (line,) = warnings_in(caplog)
    assert "sets the variable attribute 'bonus'" in line
    assert f"hazards.py, line {marked_line(hazards.Decay)})" in line


def test_a_module_of_settings_is_watched(monkeypatch):
    settings = ModuleType("settings_of_a_scenario")
    monkeypatch.setitem(sys.modules, settings.__name__, settings)

    class Importing(hazards.Pair):
        def extra(self, agent):
            from settings_of_a_scenario import bonus

            return bonus

    def set_bonus(envs, step):
        settings.bonus = float(step > 3)

    assert compiled_like_plain(Importing, steps=6, before_step=set_bonus).compiled_steps == 5


def curriculum(envs, step):
    envs.scenario.bonus = step / 7
    envs.scenario.limit = 0.1 * step  # At step 3 this is above 0.3, but not as a float32.
    envs.scenario.world.agents[0].mass = 1.0 + step


def test_variable_attributes_are_inputs_of_the_program():
    names = ["bonus", "limit", "world.agents.0.mass"]
    step = compiled_like_plain(
        hazards.Curriculum, before_step=curriculum, variable_attributes=names
    )
    assert (step.compiled_steps, len(step.state_dict()["paths"])) == (13, 2)


@pytest.mark.slow
def test_an_attribute_that_keeps_changing_is_named(caplog):
    def set_bonus(envs, step):
        envs.scenario.bonus = step / 7

    compiled_like_plain(hazards.Curriculum, steps=16, before_step=set_bonus)
    (line,) = warnings_in(caplog)
    assert re.search("reads 'bonus'.*hazards.py, line.*VmasWorlds.*variable_attributes", line)


@pytest.mark.parametrize(("name", "message"), [("bonu", "no 'bonu'"), ("mode", "not a number")])
def test_a_wrong_variable_attribute_is_named(name, message):
    with pytest.raises(SetupError, match=message):
        VmasWorlds(hazards.Curriculum, 2, compile=True, variable_attributes=[name])


@pytest.mark.parametrize(
    ("scenario", "options"),
    [
        ("navigation", {"scenario_kwargs": {"n_agents": 2}}),
        ("balance", {"continuous_actions": False, "spare_starts": True}),
        ("simple_reference", {"continuous_actions": False, "multidiscrete_actions": True}),
        (scenarios.Gather, {"scenario_kwargs": {"drop_at": 3, "late_reward": torch.nan}}),
    ],
)
def test_ordinary_scenarios_give_the_plain_results(scenario, options):
    step = compiled_like_plain(scenario, steps=8, worlds=4, max_episode_steps=5, **options)
    assert step.compiled_steps == 7


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({*vmas.scenarios, *vmas.mpe_scenarios} - NOT_COMPILING))
def test_each_bundled_scenario_steps_like_the_plain_one(name):
    # Whole runs are compared, in which a last bit grows. torch is matched best with 16 worlds.
    step = compiled_like_plain(name, steps=10, worlds=16, max_episode_steps=6)
    assert step.compiled_steps >= 8


def test_errors_are_those_of_the_plain_step():
    envs = VmasWorlds(hazards.Curriculum, 2, compile=True, variable_attributes=["bonus"])
    envs.restart()
    play(envs, range(3))
    with pytest.raises(EnvError, match=r"step 4: .*out of its range"):
        envs.advance({"agents": {"action": torch.full((2, 2, 2), 2.0)}})
    envs.scenario.bonus = torch.nan
    with pytest.raises(EnvError, match="step 5: the reward of group 'agents' contains NaN"):
        play(envs, range(1))


def test_a_step_leaves_earlier_tensors_as_they_were():
    envs = VmasWorlds(hazards.Pair, 2, compile=True)
    envs.restart()
    earlier = [*play(envs, range(3)), envs.scenario.world.agents[0].state.pos]
    copies = copy.deepcopy(earlier)
    play(envs, range(3, 6))
    torch.testing.assert_close(earlier, copies, rtol=0, atol=0)


def test_it_is_a_torchrl_env_that_says_what_it_compiles(caplog):
    caplog.set_level(logging.INFO, "truestep")
    envs = VmasWorlds(hazards.Pair, 2, compile=True)
    check_env_specs(envs)
    with torch.inference_mode():
        envs.rollout(4)
    assert envs.compiled_step.compiled_steps >= 5
    assert caplog.messages.count("Compiling the step of Pair for 2 worlds.") == 1


def end_a_world(envs, step):
    if step % 2:
        envs.restart(torch.arange(3) == step % 3)


@pytest.mark.parametrize(
    ("scenario", "saved_at"),
    [
        pytest.param("balance", 5, marks=pytest.mark.slow),
        (hazards.Pair, 4),
        (hazards.Branch, 0),
        (hazards.Branch, 6),
        pytest.param(hazards.ChangingNumber, 9, marks=pytest.mark.slow),
    ],
)
def test_a_restored_run_goes_on_bit_for_bit_by_the_same_path(scenario, saved_at):
    unbroken, restored = (
        VmasWorlds(scenario, 3, seed=seed, compile=True, spare_starts=True) for seed in (0, 1)
    )
    unbroken.restart()
    play(unbroken, range(saved_at), end_a_world)
    file = io.BytesIO()
    torch.save(unbroken.save_simulators(), file)
    if saved_at == 0:  # Going back in worlds that have programs already.
        restored.restart()
        play(restored, range(6), end_a_world)
    unbroken.compiled_step.compiled_steps = restored.compiled_step.compiled_steps = 0
    restored.restore_simulators(torch.load(io.BytesIO(file.getvalue()), weights_only=False))

    runs = [play(envs, range(saved_at, 16), end_a_world) for envs in (unbroken, restored)]
    torch.testing.assert_close(runs[1], runs[0], rtol=0, atol=0)
    first, second = unbroken.compiled_step, restored.compiled_step
    assert second.compiled_steps == first.compiled_steps > 0
    assert second.state_dict() == first.state_dict()


@pytest.mark.slow
def test_another_process_knows_the_saved_paths_and_spare_starts(tmp_path):
    program = """
import torch
from truestep.components import VmasWorlds
from test_step import end_a_world, play
envs = VmasWorlds("balance", 3, compile=True, spare_starts=True)
envs.restore_simulators(torch.load("state.pt", weights_only=False))
torch.save((play(envs, range(4, 9), end_a_world), envs.compiled_step.state_dict()), "result.pt")
"""
    envs = VmasWorlds("balance", 3, compile=True, spare_starts=True)
    envs.restart()
    play(envs, range(4), end_a_world)
    torch.save(envs.save_simulators(), tmp_path / "state.pt")
    folders = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": folders}, check=True
    )
    results, state = torch.load(tmp_path / "result.pt")
    torch.testing.assert_close(results, play(envs, range(4, 9), end_a_world), rtol=0, atol=0)
    assert state == envs.compiled_step.state_dict()


def test_after_a_seed_used_worlds_take_the_path_of_new_ones():
    envs, counts = VmasWorlds(hazards.Pair, 3, compile=True), []
    for _ in range(2):
        envs.set_seed(5)
        envs.restart()
        play(envs, range(3))
        counts.append(envs.compiled_step.compiled_steps)
    assert counts == [2, 4]


def test_a_copy_steps_its_own_worlds():
    envs = VmasWorlds(hazards.TorchRandom, 3, compile=True, spare_starts=True)
    envs.restart()
    play(envs, range(3), end_a_world)
    runs = [play(one, range(3, 6), end_a_world) for one in (copy.deepcopy(envs), envs)]
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_without_a_compiler_the_steps_are_eager(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "cannot be compiled" in compiled_like_plain(hazards.Pair, steps=3).given_up
