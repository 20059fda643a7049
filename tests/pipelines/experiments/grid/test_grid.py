import os
import random
import sys
import time
from pathlib import Path

import psutil
import pytest

from truestep.pipelines.experiments.grid.plan import expand
from truestep.pipelines.runs.run_folder import RunFolder
from truestep.pipelines.settings.files import parse, to_yaml
from truestep.recipes import ppo
from truestep.recipes.catalog import settings_of
from truestep.recipes.command import main

from helpers import (
    SMALL_PPO,
    TRUESTEP,
    assert_same_run,
    flags,
    read_rows,
    run_process,
    torchrun,
)

SHORT = SMALL_PPO | {"hidden_sizes": [8], "total_frames": 128, "checkpoint_every": 64}

# It fails as `how` says, in its second iteration, for as long as there is a file called broken.
FRAGILE = """
import os, signal, toys

class Fragile(toys.SavedDrift):
    def __init__(self, how="never"):
        super().__init__()
        self.how, self.steps = how, 0

    def step(self, action):
        self.steps += 1
        if self.steps == 20 and os.path.exists("broken"):
            if self.how == "raises":
                raise ValueError("no good")
            if self.how == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.how == "interrupts":
                os.remove("broken")
                os.kill(os.getppid(), signal.SIGTERM)
                os.kill(os.getpid(), signal.SIGTERM)
                os.kill(os.getpid(), signal.SIGTERM)
        return super().step(action)
"""


def write_grid(axes, **shared):
    Path("fragile.py").write_text(FRAGILE)
    Path("grid.yaml").write_text(to_yaml({"recipe": "ppo"} | SHORT | shared | {"grid": axes}))


def grid(*argv):
    main(["grid", "grid.yaml", "--run-dir=runs", *argv])


def statuses(folder="runs"):
    runs = (file.parent for file in Path(folder).rglob("run.json"))
    return {run.relative_to(folder).as_posix(): RunFolder(run).status() for run in runs}


def planned(text):
    runs = expand(parse(text, "file"), settings_of, lambda recipe: {})
    return {run.name: settings_of(run.recipe)(**run.settings) for run in runs}


def test_every_combination_is_a_run_with_the_first_seeds_first():
    runs = planned("""
        env_kwargs: {shared_rew: true, n_agents: 2}
        grid:
          seed: [0, 1]
          recipe: [mappo, {recipe: ippo, epochs: 3, label: Ours}]
          task: [{env: navigation, env_kwargs: {n_agents: 3}}]
          lr: [{kind: linear, start: 0.1, end: 0}]
    """)
    assert list(runs) == [
        f"{method}/navigation,n_agents=3/lr=linear-0.1-0/seed-{seed}"
        for seed in (0, 1)
        for method in ("mappo", "ippo,epochs=3")
    ]
    last = list(runs.values())[-1]
    assert (last.seed, last.epochs, last.label, last.lr.start) == (1, 3, "Ours", 0.1)
    assert last.env_kwargs == {"shared_rew": True, "n_agents": 3}


@pytest.mark.parametrize(
    ("text", "argv", "message"),
    [
        ("recipe: ppo", [], "needs the key `grid`"),
        ("grid: {seed: [0]}", [], "names no recipe"),
        ("{recipe: [ppo, a2c], grid: {seed: [0]}}", [], "put them under `grid`"),
        ("grid: {recipe: [ppo, pop]}", [], "did you mean 'ppo'"),
        ("grid: {recipe: [ppo], seed: '0, 1'}", [], "grid.seed must be a list"),
        ("grid: {recipe: [ppo], seeds: [0]}", [], "did you mean 'seed'"),
        ("grid: {recipe: [ppo], task: [balance]}", [], "entries must be mappings"),
        ("grid: {recipe: [ppo], gamma: [0.5, 2]}", [], "ppo/gamma=2/seed-0: gamma: input should"),
        ("{epochs: 2, grid: {recipe: [ppo, sac]}}", [], "sac/seed-0: "),
        ("grid: {recipe: [ppo], lr: [1e-3, 0.001]}", [], "one run twice"),
        ("grid: {recipe: [ppo], a: [{lr: 1}], b: [{lr: 2}]}", [], "both a and b set lr"),
        ("grid: {recipe: [ppo], env: [CartPole-v1, CartPol-v1]}", [], "mean 'CartPole-v1'"),
        ("{run_dir: x, grid: {recipe: [ppo]}}", [], "--run-dir instead"),
        (f"grid: {{recipe: [ppo], seed: {[*range(101)]}, lr: {[1] * 100}}}", [], "at most 10,000"),
        ("grid: {recipe: [ppo], seed: [0]}", ["--seed=3"], "the grid varies seed"),
        ("grid: {recipe: [ppo]}", ["--paralel=2"], "did you mean '--parallel'"),
        ("grid: {recipe: [ppo]}", ["--parallel=0"], "at least 1"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_everything_is_checked_before_the_first_run(text, argv, message, capsys):
    Path("grid.yaml").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        grid(*argv)
    output = capsys.readouterr()
    assert message in output.err
    assert (output.out, output.err.count("\n"), [*Path().iterdir()]) == ("", 1, [Path("grid.yaml")])


def test_a_grid_s_runs_are_ordinary_and_it_can_grow(capsys, no_export):
    write_grid({"seed": [0, 1]}, gamma=0.9)
    grid("--parallel=2")
    list(ppo.build(ppo.Config(**SHORT, gamma=0.9, seed=1, run_dir="plain")))
    assert_same_run("plain", "runs/seed-1")
    before = Path("runs/seed-0/metrics.jsonl").read_text()

    write_grid({"seed": [0], "gamma": [0.5, 0.9]}, label="Ours", keep_checkpoints=5)
    capsys.readouterr()
    grid("--dry-run")
    assert capsys.readouterr().out.splitlines()[1:3] == [
        "start   gamma=0.5/seed-0",
        "skip    seed-0",
    ]
    assert (len(statuses()), RunFolder("runs/seed-0").settings()["label"]) == (2, None)
    grid()
    assert statuses() == dict.fromkeys(["seed-0", "seed-1", "gamma=0.5/seed-0"], "finished")
    assert Path("runs/seed-0/metrics.jsonl").read_text() == before
    assert RunFolder("runs/seed-0").settings()["label"] == "Ours"

    write_grid({"seed": [0]}, gamma=0.7)
    with pytest.raises(SystemExit, match="2"):
        grid()
    assert "holds a run whose gamma is 0.9, and not 0.7" in capsys.readouterr().err


def test_a_stored_run_does_not_stand_in_for_the_setting_that_is_compared(capsys, no_export):
    list(ppo.build(ppo.Config(**SHORT, run_dir="runs/seed-0")))
    for values, actions in (
        ([2, None], ["start", "skip"]),
        ([2, 3], ["start"] * 2),
        ([2], ["skip"]),
    ):
        write_grid({"threads": values})
        grid("--dry-run")
        lines = [line for line in capsys.readouterr().out.splitlines() if "seed-0" in line]
        assert [line.split()[0] for line in lines] == actions


def test_a_grid_that_was_extended_can_take_another_seed(capsys, no_export):
    lr = {"kind": "linear", "start": 0.1, "end": 0.01}
    write_grid({"seed": [0]}, lr=lr, total_frames=64)
    grid()
    main(["resume", "runs", "--total-frames=128"])
    write_grid({"seed": [0, 1]}, lr=lr)
    with pytest.raises(SystemExit, match="2"):
        grid("--dry-run")
    assert "lr schedule lasts 64 frames, and not 128" in capsys.readouterr().err
    write_grid({"seed": [0, 1]}, lr=lr | {"duration": 64})
    grid("--dry-run")
    assert "1 finished, 0 to resume, 1 to start" in capsys.readouterr().out


def test_an_axis_reaches_into_a_key_that_has_dots():
    runs = planned("""
        recipe: mappo
        curriculum: {package.mass: {kind: linear, start: 1, end: 2}}
        grid: {curriculum.package.mass.end: [3, 4]}
    """)
    assert [run.curriculum["package.mass"].end for run in runs.values()] == [3, 4]


def test_no_value_leads_outside_the_folder_or_into_another_run_s(capsys):
    write_grid({"label": ["../../x", "a b", "a/b", "A-B", "é" * 300]})
    grid("--dry-run")
    names = [line.split(maxsplit=1)[1] for line in capsys.readouterr().out.splitlines()[:-1]]
    assert len({name.lower() for name in names}) == 5
    assert all(name.count("/") == 1 and ".." not in name and len(name) < 70 for name in names)


@pytest.mark.slow
def test_a_failure_ends_no_other_run_and_is_tried_again(capsys, no_export):
    write_grid({"env_kwargs.how": ["raises", "dies", "never"]}, env="fragile.py:Fragile")
    Path("broken").touch()
    with pytest.raises(SystemExit, match="1"):
        grid()
    output = capsys.readouterr()
    assert "how=raises/seed-0 failed: " in output.out and "no good" in output.out
    assert "how=dies/seed-0 failed: its process was ended by SIGKILL" in output.out
    assert "2 of 3 runs did not finish" in output.err
    assert "Traceback" in Path("runs/how=raises/seed-0/output.log").read_text()
    assert statuses()["how=never/seed-0"] == "finished"

    Path("broken").unlink()
    grid()
    assert "1 finished, 2 to resume, 0 to start" in capsys.readouterr().out
    assert read_rows("runs/how=dies/seed-0") == read_rows("runs/how=never/seed-0")


@pytest.mark.slow
def test_a_signal_saves_and_resume_finishes_the_grid_from_anywhere(monkeypatch, no_export):
    shared = {"env": "fragile.py:Fragile", "total_frames": 64 * 3, "checkpoint_every": 0}
    write_grid({"env_kwargs.how": ["interrupts", "never"]}, **shared)
    Path("broken").touch()
    with pytest.raises(SystemExit, match="143"):
        grid()
    assert statuses() == {"how=interrupts/seed-0": "stopped"}

    monkeypatch.chdir("runs")
    main(["resume", "."])
    assert list(statuses(".").values()) == ["finished"] * 2
    assert read_rows("how=interrupts/seed-0") == read_rows("how=never/seed-0")
    with pytest.raises(SystemExit, match="2"):
        main(["resume", ".", "--seed=4"])
    main(["resume", ".", "--total-frames=256", "--parallel=2"])
    assert [len(read_rows(run)) for run in statuses(".")] == [4, 4]


def test_seeds_are_a_grid_whose_warnings_are_shown_once(capsys, no_export):
    command = ["ppo", *flags(SHORT), "--initial-std=0.3", "--seeds", "3", "4"]
    main([*command, "--dry-run"])
    assert not Path("runs").exists()
    capsys.readouterr()
    main([*command, "--parallel=2"])
    (folder,) = Path("runs").iterdir()
    assert statuses(folder) == {"seed-3": "finished", "seed-4": "finished"}
    assert capsys.readouterr().err.count("No part of this run uses initial_std") == 1
    main([*command, f"--run-dir={folder}"])
    assert "2 finished, 0 to resume, 0 to start" in capsys.readouterr().out


def test_a_sweep_is_not_resumed_as_a_folder_of_runs(capsys):
    Path("sweep/trial").mkdir(parents=True)
    Path("sweep/trial/run.json").touch()
    Path("sweep/sweep.yaml").touch()
    with pytest.raises(SystemExit, match="2"):
        main(["resume", "sweep"])
    assert "truestep tune" in capsys.readouterr().err


def grid_in_a_child():
    child = os.fork()
    if child == 0:
        try:
            grid("--parallel=2")
        finally:
            os._exit(0)
    return psutil.Process(child)


@pytest.mark.slow
def test_a_grid_that_is_killed_again_and_again_ends_like_an_unbroken_one(no_export):
    write_grid({"gamma": [0.5, 0.9], "seed": [0, 1]}, total_frames=64 * 10)
    main(["grid", "grid.yaml", "--run-dir=whole"])
    moments = random.Random(0)
    for rows in sorted(moments.sample(range(1, 30), 3)):
        command = grid_in_a_child()
        while sum(log.read_text().count("\n") for log in Path("runs").rglob("*.jsonl")) < rows:
            assert command.status() != psutil.STATUS_ZOMBIE
            time.sleep(0.005)
        workers = command.children()
        command.kill()
        command.wait()
        while any(w.is_running() and w.status() != psutil.STATUS_ZOMBIE for w in workers):
            time.sleep(0.01)
    assert statuses() != statuses("whole")
    grid("--parallel=2")
    assert statuses() == statuses("whole")
    for run in statuses():
        assert_same_run(f"whole/{run}", f"runs/{run}")


@pytest.mark.slow
def test_compiled_code_is_shared_between_runs(monkeypatch, tmp_path, no_export):
    monkeypatch.setenv("TRUESTEP_CACHE", str(tmp_path / "cache"))
    write_grid({"seed": [0, 1]}, recipe="mappo", compile=True, max_episode_steps=10)
    grid("--parallel=2")
    assert len(list(Path("cache").glob("*/*.so"))) == 2  # One for networks, and one for VMAS.


@pytest.mark.slow
def test_under_torchrun_the_runs_take_turns():
    write_grid({"seed": [0, 1]})
    result = run_process(*torchrun(2, "--no-python", TRUESTEP, "grid", "grid.yaml"))
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("on 2 ranks") == 2
    assert list(statuses("runs/grid").values()) == ["finished"] * 2


ON_A_CLUSTER = """
from ray.cluster_utils import Cluster
from truestep.recipes.command import main

cluster = Cluster(True, head_node_args={"num_cpus": 1, "include_dashboard": False})
try:
    main(["grid", "grid.yaml", "--run-dir=runs", "--address", cluster.address])
finally:
    cluster.shutdown()
"""


@pytest.mark.slow
def test_a_ray_cluster_gives_the_same_runs(loopback_only, no_export):
    write_grid({"env": ["CartPol-v1", "fragile.py:Fragile"]})
    result = run_process(*loopback_only, sys.executable, "-c", ON_A_CLUSTER, timeout=400)
    assert result.returncode == 1, result.stderr
    assert "CartPol-v1/seed-0 failed: " in result.stdout
    list(ppo.build(ppo.Config(**SHORT, env="fragile.py:Fragile", run_dir="plain")))
    assert_same_run("plain", "runs/Fragile/seed-0")
