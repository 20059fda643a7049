"""What is evaluated, reported, resumed and shared is what was trained, and is safe to open."""

import io
import json
import pickle
import random
import shutil
import subprocess
import zipfile
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
import torchrl_envs
from torch.optim.lr_scheduler import ReduceLROnPlateau

from truestep.components import SetupError, Stepper
from truestep.pipelines import compare_runs, evaluate, load_policy, load_run, resume
from truestep.recipes import ippo, mappo, parts, ppo
from truestep.recipes.command import main

import traps
from helpers import (
    SMALL_PPO,
    SMALL_VMAS,
    TRUESTEP,
    MeanProduct,
    quick_only,
    rows,
    start,
    take,
)

ONE_BATCH = SMALL_PPO | {"total_frames": 64}


def team(run_dir="run", recipe=mappo, **settings):
    return recipe.build(recipe.Config(**SMALL_VMAS | ONE_BATCH | settings, run_dir=run_dir))


@pytest.mark.parametrize(
    "env",
    [
        lambda: gymnasium.wrappers.NormalizeObservation(traps.Steps()),
        lambda num_envs: gymnasium.wrappers.vector.NormalizeObservation(
            gymnasium.make_vec("CartPole-v1", num_envs)
        ),
    ],
)
def test_statistics_that_the_policy_would_lack_are_refused(env):
    with pytest.raises(SetupError, match=r"NormalizeObservation.*normalize_observations"):
        ppo.build(ppo.Config(**SMALL_PPO), env=env)


def test_init_from_takes_over_a_transform_s_statistics(no_export):
    first = start(env=torchrl_envs.path("running"), total_frames=64)
    first.run()
    second = start("second", env=torchrl_envs.path("running"), init_from="run", seed=1)
    states = [one.state_dict()["ranks"][0]["transforms"] for one in (first, second)]
    torch.testing.assert_close(*states)


def test_a_vector_env_is_evaluated_to_its_own_limit():
    def env(num_envs):
        return gymnasium.make_vec("MountainCar-v0", num_envs, max_episode_steps=300)

    assert ppo.build(ppo.Config(**SMALL_PPO), env=env).evaluate(1)[""] == [-300]


def test_an_episode_that_was_given_up_has_no_return(no_export):
    config = ppo.Config(**ONE_BATCH | {"eval_episodes": 1}, env_kwargs={"length": 120})
    for most_steps, expected in ((100, None), (200, 120)):
        pipeline = ppo.build(config.replace(eval_max_steps=most_steps), env=traps.Steps)
        assert pipeline.run()["eval/return"] == expected


def test_an_evaluation_inherits_nothing_from_the_one_before():
    config = ppo.Config(**SMALL_PPO | {"eval_episodes": 2}, env_kwargs={"remembers": True})
    pipeline = ppo.build(config, env=traps.Steps)
    assert len({tuple(pipeline.evaluate()[""]) for _ in range(3)}) == 1


def test_a_loaded_policy_does_not_hear_inactive_agents():
    team(actor_network="attention").run()
    policy, seen = load_policy("run")["agents"], torch.randn(4, 18)
    changed = torch.cat([seen[:3], torch.randn(1, 18)])
    flags = [True, True, True, False]
    assert torch.equal(policy(seen, active=flags)[:3], policy(changed, active=flags)[:3])
    assert not torch.equal(policy(seen)[:3], policy(changed)[:3])


def test_runs_of_an_edited_scenario_are_not_seeds_of_one_task(no_export):
    source = Path(traps.__file__).read_text()
    for seed, text in enumerate([source, f"# A remark.\n{source}", source.replace("0.2)", "0.3)")]):
        Path("mine.py").write_text(text)
        team(f"runs/{seed}", env="mine.py:DropOut", seed=seed).run()
    tasks = compare_runs(["runs"], "train/return").tasks.values()
    assert sorted(len(series) for task in tasks for series in task.series.values()) == [1, 2]


def test_a_counter_on_an_environment_s_class_is_resumed(no_export, monkeypatch):
    monkeypatch.setattr(traps.Steps, "all_steps", 0)
    build = partial(ppo.build, env=traps.Steps)
    build(ppo.Config(**ONE_BATCH, run_dir="run")).run()
    traps.Steps.all_steps = 0  # As in a new process.
    resume("run", build=build, total_frames=128).run()
    assert traps.Steps.all_steps == 128


def test_a_run_is_opened_without_joining_the_other_ranks(no_export, monkeypatch):
    start(total_frames=64).run()
    monkeypatch.setenv("WORLD_SIZE", "2")
    with load_run("run") as run:
        assert run.pipeline.ranks.size == 1


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("touched").absolute(),)


def with_member(file, ending, change):
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, change(content) if name.endswith(ending) else content)


def saved(thing):
    torch.save(thing, file := io.BytesIO(), pickle_module=pickle)
    return file.getvalue()


def test_an_exported_policy_names_no_folder_and_is_loaded_as_data_alone():
    pipeline = ppo.build(
        ppo.Config(**ONE_BATCH, env="Pendulum-v1", run_dir="run"),
        encoder=lambda _: torch.nn.Linear(3, 5),
    )
    pipeline.run()
    with zipfile.ZipFile("run/policy.pt2") as archive:
        assert not any(b'.py\\", line' in archive.read(name) for name in archive.namelist())
    seen = torch.randn(7, 3)
    assert torch.equal(load_policy("run")(seen), torch.export.load("run/policy.pt2").module()(seen))
    for copy, ending, change in [
        ("pickled", "sample_inputs/model.pt", lambda _: saved(Touches())),
        ("calling", "model.json", lambda text: text.replace(b"ops.aten.linear.default", b"load")),
    ]:
        shutil.copytree("run", copy)
        with_member(f"{copy}/policy.pt2", ending, change)
        with pytest.raises(SetupError, match="holds more than tensors"):
            load_policy(copy)
    assert not Path("touched").exists()


def test_load_policy_imports_nothing_that_the_folder_names(no_export):
    Path("mine.py").write_text(Path(traps.__file__).read_text())
    start(env="mine.py:Steps", total_frames=64, eval_episodes=1).run()
    Path("mine.py").write_text("open('touched', 'w')")
    assert load_policy("run", best=True)(np.zeros(1)) in (0, 1)
    record = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps(record | {"recipe": str(Path("mine.py").resolve())}))
    with pytest.raises(SetupError, match="would run the code that it names"):
        load_policy("run", best=True)
    assert not Path("touched").exists()


@pytest.mark.parametrize("env", ["os:mkdir", "pathlib:os", "torch:save", "traps:partial"])
def test_a_function_of_a_general_library_is_not_called_as_an_env(env, monkeypatch):
    monkeypatch.setattr(traps, "partial", partial, raising=False)
    with pytest.raises(SetupError, match="has no environments"):
        team(env=env, env_kwargs={"path": "touched"})
    assert not Path("touched").exists()


def test_no_generator_is_patched_while_an_env_is_made_yet_its_own_is_seeded():
    usual = random.Random.seed, np.random.bit_generator.randbits

    class Unseeded(traps.Steps):
        def __init__(self):
            super().__init__()
            assert (random.Random.seed, np.random.bit_generator.randbits) == usual
            self.generators = np.random.default_rng(), random.Random()

        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, sum(one.random() for one in self.generators), *rest

    returns = [take(ppo.build(ppo.Config(**SMALL_PPO), env=Unseeded), 1)[0] for _ in range(2)]
    assert returns[0]["train/return"] == returns[1]["train/return"]


def test_an_optimizer_that_a_recipe_makes_keeps_its_rate(monkeypatch, no_export):
    monkeypatch.setattr(parts, "make_optimizer", lambda _, own, make: torch.optim.SGD(own, lr=0.05))
    assert start(total_frames=64).run()["lr"] == 0.05
    assert resume("run", total_frames=128).run()["lr"] == 0.05
    with pytest.raises(SetupError, match=r"lr is set, but .* the rate 0\.05"):
        start("other", lr=0.01)


def test_a_recipe_s_defaults_may_be_mappings():
    ramp = {"kind": "linear", "start": 1, "end": 2}
    given = {"env_kwargs": {"n_agents": 2}, "groups": {"agents": {"lr": 0.5}}}

    class Config(mappo.Config, defaults=given | {"curriculum": {"pos_shaping_factor": ramp}}):
        pass

    with mappo.build(Config(**SMALL_VMAS)) as pipeline:
        row = next(pipeline)
        assert pipeline.spaces["agents"].agents == 2
        assert (row["agents/lr"], row["curriculum/pos_shaping_factor"]) == (0.5, 1)
    assert Config().env_kwargs is not Config().env_kwargs


@pytest.mark.parametrize(("recipe", "is_stored"), [(mappo, True), (ippo, False)])
def test_a_state_is_stored_only_if_something_reads_it(recipe, is_stored):
    pipeline = team(recipe=recipe, env=traps.path("LargeState"))
    next(pipeline)
    assert ("state" in next(iter(pipeline.collector))) == is_stored


def the_manual_s_scenario():
    main(["copy", "scenario", "meet.py"])
    return "meet.py:Meet"


@pytest.mark.parametrize("env", quick_only(["meet", "navigation", "balance", "sampling"], "meet"))
def test_check_finds_no_problem_in_a_sound_scenario(env, capsys):
    main(["check", the_manual_s_scenario() if env == "meet" else env, "--no-compile"])
    assert "No problem was found" in capsys.readouterr().out


def test_envs_as_their_libraries_teach_them_train():
    assert take(ppo.build(ppo.Config(**SMALL_PPO), env=traps.Native), 1)[0]["train/return"] == 1
    assert take(team(env=traps.path("StateAsAttribute")), 1)[0]["updates"] == 4


def test_values_of_a_centralised_critic(no_export):
    team().run()
    with load_run("run") as run:
        episode = run.collect(1)[0]
        state = episode["agents", "observation"].flatten(1)
        expected = run.critic()(episode.empty().set("state", state))["state_value"][..., 0]
        torch.testing.assert_close(run.values(episode, "agents"), expected)


def test_reduce_on_plateau_follows_the_loss():
    loss = MeanProduct()
    optimizer = torch.optim.SGD([loss.w], 1.0)
    stepper = Stepper({"main": loss}, optimizer)
    stepper.add_hook("plateau", ReduceLROnPlateau(optimizer, factor=0.5, patience=0))
    assert [stepper.step(rows(0))["lr"] for _ in range(4)] == [1, 1, 0.5, 0.25]


@pytest.mark.parametrize(
    "words",
    [
        ["ppo", "--num-envs=1e8"],
        ["ppo", "--num-envs=500000"],
        ["ppo", "--eval-episodes=1e10"],
        ["mappo", "--env-kwargs={n_agents: 1e6}"],
    ],
)
def test_input_past_a_limit_is_refused_at_once(words, capsys):
    with pytest.raises(SystemExit):
        main(words)
    assert "at most" in capsys.readouterr().err


def test_so_many_episodes_are_refused_for_a_saved_run_too():
    with pytest.raises(SetupError, match="at most"):
        evaluate("run", 10**10)


def test_a_reader_that_leaves_early_costs_no_output_file(no_export):
    start("runs/one", total_frames=64).run()
    command = f"{TRUESTEP} compare runs --metric train/return --plot plot.png | true"
    assert subprocess.run(command, shell=True, capture_output=True, text=True).stderr == ""
    assert Path("plot.png").exists()
