"""Compiling is the default, so it must never change what a run does."""

import shutil
from pathlib import Path

import awkward
import pytest
import torch

from truestep.components import CompiledStepper, VmasWorlds
from truestep.pipelines import resume
from truestep.recipes import dqn, mappo, ppo, ppo_inverse_dynamics, sac

from hazards import Pair
from helpers import SMALL_VMAS, quick_only, read_rows, take, weights

pytestmark = pytest.mark.usefixtures("no_export")
SEEDS = quick_only(list(range(len(awkward.TERMS) + 6)), 12, 21, 28, 32, 34, 41)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("play", [awkward.play_scenario, awkward.play_loss])
def test_awkward_code_gives_the_eager_results_and_leaves_the_same_state(play, seed, tmp_path):
    was_compiled = awkward.compare(play, seed, tmp_path)
    assert was_compiled or seed not in (0, 2, 3, 23, 32)


def is_compiled(recipe, **settings):
    with recipe.build(recipe.Config(**settings, eval_episodes=0)) as pipeline:
        return all(isinstance(x.stepper, CompiledStepper) for x in pipeline.learners.values())


@pytest.mark.parametrize("recipe", quick_only([ppo, sac, dqn, mappo], ppo))
def test_a_default_run_is_compiled_and_a_short_one_is_not(recipe):
    assert is_compiled(recipe)
    assert not is_compiled(recipe, compile=False)
    assert not is_compiled(recipe, total_frames=2000)
    assert is_compiled(recipe, total_frames=2000, compile=True)


def break_compiler(monkeypatch, tmp_path):
    (tmp_path / "c++").write_text("#!/bin/sh\necho 'out of order' >&2\nexit 1\n")
    (tmp_path / "c++").chmod(0o755)
    monkeypatch.setenv("CXX", str(tmp_path / "c++"))


def block_cache(monkeypatch, tmp_path):
    (tmp_path / "cache").write_text("This is a file.")
    monkeypatch.setenv("TRUESTEP_CACHE", str(tmp_path / "cache"))


def forbid_loading(monkeypatch, tmp_path):
    def refuse(path):
        raise OSError("failed to map segment from shared object")  # As on a noexec mount.

    monkeypatch.setenv("TRUESTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("ctypes.CDLL", refuse)


OBSTACLES = {
    "no C++ compiler": lambda monkeypatch, _: monkeypatch.setenv("CXX", "no-such-compiler"),
    "out of order": break_compiler,
    "TRUESTEP_CACHE": block_cache,
    "failed to map": forbid_loading,
}


@pytest.mark.parametrize("compile", quick_only(["auto", True], "auto"))
@pytest.mark.parametrize("cause", quick_only(list(OBSTACLES), "out of order"))
def test_a_machine_that_cannot_compile_trains_eagerly_and_says_so_once(
    cause, compile, monkeypatch, tmp_path, caplog
):
    eager = mappo.build(mappo.Config(**SMALL_VMAS))
    take(eager, 1)
    OBSTACLES[cause](monkeypatch, tmp_path)
    pipeline = mappo.build(mappo.Config(**SMALL_VMAS | {"compile": compile}))
    take(pipeline, 1)
    assert torch.equal(weights(pipeline), weights(eager))
    (line,) = [x for x in caplog.messages if "compil" in x]
    assert cause in line


@pytest.mark.slow
def test_a_cache_that_is_deleted_or_damaged_changes_nothing(monkeypatch, tmp_path):
    def run(cache, between=lambda: None):
        monkeypatch.setenv("TRUESTEP_CACHE", str(tmp_path / cache))
        pipeline = mappo.build(mappo.Config(**SMALL_VMAS | {"compile": "auto"}))
        for _ in range(2):
            between()
            take(pipeline, 1)
        return weights(pipeline)

    expected = run("first")
    shutil.copytree("first", "damaged")
    for library in Path("damaged").glob("*/*.so"):
        library.write_text("")
    assert torch.equal(run("damaged"), expected)
    assert torch.equal(run("new", lambda: shutil.rmtree("new", ignore_errors=True)), expected)


COUNTING = """
import torch

calls = 0

def play(observation):
    global calls
    calls += 1
    return torch.full((len(observation), 2), 0.5 if calls > 20 else 0.0)
"""


def test_a_player_s_counter_goes_on(caplog):
    batches = []
    for compile in (False, True):
        Path(f"counting_{compile}.py").write_text(COUNTING)
        groups = {"agent": {"played_by": f"counting_{compile}.py:play"}}
        own = {"env": "simple_tag", "frames_per_batch": 128, "compile": compile, "groups": groups}
        pipeline = mappo.build(mappo.Config(**SMALL_VMAS | own))
        batches.append(next(iter(pipeline.collector))["agent", "action"])
    assert batches[0].unique().tolist() == [0, 0.5]
    assert torch.equal(*batches)
    assert "it changes 'calls'" in caplog.text


def test_a_step_that_goes_wrong_unseen_is_found_and_taken_eagerly(monkeypatch, caplog):
    class Hidden(Pair):
        def extra(self, agent):
            return torch.bonus

    monkeypatch.setattr(torch, "bonus", 0.0, raising=False)
    worlds = VmasWorlds(Hidden, 2, compile=True)
    worlds.restart()
    for step in range(1, 65):
        torch.bonus = 100.0 * (step == 64)
        reward = worlds.advance(worlds.full_action_spec.zero())["agents"]["reward"]
    assert reward.min() > 90
    assert "gives other results" in worlds.compiled_step.given_up


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [ppo_inverse_dynamics, sac, mappo])
def test_a_default_run_resumes_bit_for_bit(recipe):
    settings = {"eval_episodes": 0} | ({"warmup_frames": 100} if recipe is sac else {})
    found = {}
    for name, iterations in (("whole", 5), ("broken", 3)):
        with recipe.build(recipe.Config(**settings, run_dir=name)) as pipeline:
            take(pipeline, iterations)
            assert all(x.stepper.graphs for x in pipeline.learners.values())
            found[name] = weights(pipeline)
    with resume("broken") as resumed:
        take(resumed, 2)
        assert torch.equal(weights(resumed), found["whole"])
    assert read_rows("broken") == read_rows("whole")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [ppo_inverse_dynamics, mappo])
def test_a_default_run_splits_exactly(recipe):
    found = []
    for split in (
        {"minibatch_size": 256},
        {"minibatch_size": 64, "accumulate": 4},
        {"minibatch_size": 256, "micro_batch_size": 51},
        {"minibatch_size": 256, "compile": False},
    ):
        settings = {"eval_episodes": 0, "epochs": 2, "num_envs": 8, "frames_per_batch": 1024}
        with recipe.build(
            recipe.Config(**settings | split, total_frames=10**6, lr=1e-3)
        ) as pipeline:
            take(pipeline, 1)
            found.append(weights(pipeline))
    for other in found[1:]:
        torch.testing.assert_close(other, found[0], rtol=0, atol=1e-5)
