import collections
import json
import random
import shutil
import signal
import subprocess
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from torchrl.data import LazyTensorStorage, TensorDictPrioritizedReplayBuffer

from truestep.components import Exponential, SetupError
from truestep.pipelines import resume
from truestep.pipelines.runs.checkpoints import find_checkpoint
from truestep.pipelines.runs.run_folder import RunFolder
from truestep.recipes import a2c, mappo, ppo, ppo_inverse_dynamics, sac, td3

import scenarios
import toys
from helpers import (
    CHECKPOINTED,
    ENVIRONMENT,
    SMALL_OFF_POLICY,
    SMALL_ON_POLICY,
    SMALL_PPO,
    SMALL_VMAS,
    TRUESTEP,
    assert_same,
    assert_same_run,
    flags,
    read_rows,
    run_process,
    start,
    take,
    weights,
)

pytestmark = pytest.mark.usefixtures("no_export")

DECAY = {"lr": {"kind": "exponential", "start": 3e-3, "rate": 0.01, "clock": "iterations"}}
SAC = SMALL_OFF_POLICY | {"total_frames": 400, "checkpoint_every": 200, "updates_per_frame": 0.13}
RUNS = {
    "CartPole": (ppo_inverse_dynamics, SMALL_PPO | CHECKPOINTED | DECAY | {"eval_episodes": 2}),
    "MuJoCo": (ppo_inverse_dynamics, SMALL_PPO | CHECKPOINTED | {"env": "Hopper-v5"}),
    "Taxi": (a2c, SMALL_ON_POLICY | CHECKPOINTED | {"env": "Taxi-v4", "max_episode_steps": 9}),
    "state_dict": (
        ppo,
        SMALL_PPO
        | CHECKPOINTED
        | {"env": toys.path("SavedDrift"), "max_episode_steps": 9, "frame_stack": 2},
    ),
    "opt-in replay": (
        ppo,
        SMALL_PPO | CHECKPOINTED | {"env": toys.path("Drift"), "replay_episodes": True},
    ),
    "workers": (ppo, SMALL_PPO | CHECKPOINTED | {"num_envs": 1, "env_workers": True}),
    "mappo": (mappo, SMALL_VMAS | CHECKPOINTED | {"env": "balance"}),
    "sac": (sac, SAC | {"n_step": 3, "buffer_size": 150, "normalize_observations": True}),
    "td3": (td3, SAC | {"num_envs": 2, "max_episode_steps": 33}),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_equals_the_unbroken_one(name, caplog):
    recipe, settings = RUNS[name]
    rows = list(recipe.build(recipe.Config(**settings, run_dir="whole")))
    with closing(recipe.build(recipe.Config(**settings, run_dir="broken"))) as broken:
        take(broken, len(rows) - 1)
    resume("broken").run()
    assert "not restored" not in caplog.text
    assert_same_run("whole", "broken")


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        (sac, SAC),
        (
            mappo,
            SMALL_VMAS
            | {"env": scenarios.path("Gather"), "total_frames": 128, "checkpoint_every": 64},
        ),
    ],
)
@pytest.mark.slow
def test_resuming_in_a_new_process(recipe, settings):
    rows = list(recipe.build(recipe.Config(**settings, run_dir="whole")))
    with closing(recipe.build(recipe.Config(**settings, run_dir="broken"))) as broken:
        take(broken, len(rows) // 2)
    result = run_process(TRUESTEP, "resume", "broken")
    assert result.returncode == 0, result.stderr
    assert_same_run("whole", "broken")


@pytest.mark.slow
def test_signals_and_kills_lose_nothing(tmp_path):
    settings = RUNS["CartPole"][1] | {"total_frames": 64 * 150, "eval_every": 64 * 40}
    ppo_inverse_dynamics.build(ppo_inverse_dynamics.Config(**settings, run_dir="whole")).run()
    command = [TRUESTEP, "ppo-inverse-dynamics", *flags(settings), "--run-dir", "my run"]
    for number in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGTERM):
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT)
        for line in process.stdout:
            if "frames/s" in line:
                break
        time.sleep(random.Random(number).uniform(0, 0.05))
        process.send_signal(number)
        output = process.communicate(timeout=60)[0]
        if number != signal.SIGKILL:
            assert process.returncode == 128 + number
            assert "truestep resume " in output and output.endswith("my run'\n")
            assert find_checkpoint(Path("my run"))["progress"]["iterations"] == len(
                read_rows("my run")
            )
        command = [TRUESTEP, "resume", "my run"]
    resume("my run").run()
    assert_same_run("whole", "my run")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({}, "replay_episodes is off"),
        ({"replay_episodes": True, "env_kwargs": {"drift": 1}}, "another observation"),
    ],
)
def test_an_env_that_is_not_restored_says_so_once_and_starts_afresh(settings, reason, caplog):
    with closing(start(env=toys.path("Drift"), **settings)) as pipeline:
        take(pipeline, 3)
    rows = list(resume("run"))
    assert caplog.text.count("not restored") == caplog.text.count(reason) == 1
    assert rows[1]["train/length"] == 20
    assert [row["iteration"] for row in read_rows("run")] == [1, 2, 3, 4, 5, 6]


def test_new_settings_win():
    first = start(lr=1e-3, clip_epsilon=0.2, total_frames=128)
    first.run()
    second = resume("run", lr=0, clip_epsilon=0.1, total_frames=256)
    row = second.run()
    assert torch.equal(weights(first), weights(second))
    assert second.learner.stepper.terms["ppo"].loss.clip_epsilon == 0.1
    assert (row["frames"], row["lr"], row["clip_epsilon"]) == (256, 0, 0.1)
    with closing(resume("run")) as third:
        assert third.config.lr == 0


def test_an_exponential_rate_goes_on_through_three_resumes():
    start(lr=Exponential(3e-3, 0.01, clock="iterations"), total_frames=128).run()
    for iterations in (5, 8, 11):
        row = resume("run", total_frames=64 * iterations).run()
    assert row["lr"] == pytest.approx(2.7145e-3, abs=1e-7)


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_sizes": [9]},
        {"env": "Acrobot-v1"},
        {"optimizer": "sgd"},
        {"inverse_dynamics_weight": 1},
    ],
)
def test_what_cannot_change_is_refused_by_name(change):
    start(total_frames=64).run()
    before = Path("run/config.yaml").read_text()
    with pytest.raises(SetupError, match=next(iter(change))):
        resume("run", **change)
    assert Path("run/config.yaml").read_text() == before


def test_parts_given_in_python_are_never_replaced_by_others():
    def build(config):
        return ppo.build(config, encoder=lambda space: torch.nn.Linear(4, 3))

    build(ppo.Config(**SMALL_PPO, total_frames=64, run_dir="run")).run()
    with pytest.raises(SetupError, match=r"given its encoder in Python.*build=lambda"):
        resume("run")
    assert resume("run", build=build, total_frames=128).run()["iteration"] == 2
    with pytest.raises(SetupError, match="given its encoder in Python"):
        resume("run")


def test_init_from_takes_the_weights_and_not_the_clocks():
    first = start("first")
    first.run()
    second = start(init_from="first", seed=5, total_frames=64)
    assert_same(*(dict(p.learner.critic.state_dict()) for p in (first, second)))
    assert torch.equal(weights(first), weights(second))
    assert second.run()["updates"] == 4
    with pytest.raises(SetupError, match="init_from: the saved actor does not fit"):
        start("third", init_from="first", hidden_sizes=[3])
    shutil.rmtree("first")
    assert resume("run", total_frames=128).run()["iteration"] == 2


def test_env_kwargs_come_back_exactly():
    kwargs = {"pay": {0: 5}, "cap": float("inf"), "size": (2, [3])}
    config = ppo.Config(**SMALL_PPO, env_kwargs=kwargs, total_frames=64, run_dir="run")
    ppo.build(config, env=lambda **_: toys.Counter()).run()
    assert RunFolder("run").settings()["env_kwargs"] == kwargs


def test_changes_to_groups_are_merged_and_recorded():
    groups = {"agent": {"frozen": True}, "adversary": {"gamma": 0.5}}
    mappo.build(
        mappo.Config(**SMALL_VMAS, env="simple_tag", groups=groups, total_frames=64, run_dir="run")
    ).run()
    resume("run", lr=0.5).run()
    assert RunFolder("run").settings()["lr"] == 1e-3
    resume("run", groups={"adversary": {"lr": 0.25}}, total_frames=128).run()
    assert RunFolder("run").settings()["groups"] == groups | {
        "adversary": {"gamma": 0.5, "lr": 0.25}
    }
    (change,) = json.loads(Path("run/run.json").read_text())["changes"]
    assert change["frames"] == 64
    assert "total_frames: 64" in change["before"]


def test_a_finished_run_without_its_checkpoints_keeps_its_log():
    start().run()
    shutil.rmtree("run/checkpoints")
    with pytest.raises(SetupError, match="are gone"):
        resume("run")
    assert len(read_rows("run")) == 6


def test_a_moved_project_resumes():
    Path("old").mkdir()
    shutil.copy(toys.__file__, "old/envs.py")
    start("old/run", env="old/envs.py:SavedDrift", total_frames=64).run()
    Path("old").rename("new")
    assert resume("new/run", total_frames=128).run()["iteration"] == 2


def test_init_from_refuses_weights_that_would_mean_something_else():
    start("first", activation="relu", total_frames=64).run()
    with pytest.raises(SetupError, match="trained with activation: relu, not tanh"):
        start(init_from="first")


@pytest.mark.slow
def test_a_scenario_s_generators_and_queues_are_restored():
    class Remembers(scenarios.Gather):
        def make_world(self, *args, **kwargs):
            self.rng, self.history = np.random.default_rng(0), collections.deque(maxlen=3)
            self.role = signal.SIGINT  # An IntEnum.
            return super().make_world(*args, **kwargs)

        def reward(self, agent):
            self.history.append(self.rng.normal())
            return super().reward(agent) + self.history[0]

    def build(config):
        return mappo.build(config, env=Remembers)

    for name, iterations in (("whole", 6), ("broken", 3)):
        with closing(build(mappo.Config(**SMALL_VMAS | CHECKPOINTED, run_dir=name))) as pipeline:
            take(pipeline, iterations)
    resume("broken", build=build).run()
    assert_same_run("whole", "broken")


def test_a_prioritised_buffer_resumes_with_its_priorities():
    pytest.importorskip("torchrl._torchrl", exc_type=ImportError)

    def build(run_dir):
        storage = LazyTensorStorage(500)
        buffer = TensorDictPrioritizedReplayBuffer(alpha=0.6, beta=0.4, storage=storage)
        return sac.build(sac.Config(**SAC, run_dir=run_dir), buffer=buffer)

    whole = build("whole")
    rows = list(whole)
    with closing(build("broken")) as broken:
        take(broken, len(rows) - 1)
    resumed = build("resumed")
    resumed.load_state_dict(find_checkpoint(Path("broken")))
    assert resumed.progress.frames == 200
    resumed.run()
    assert_same(weights(resumed), weights(whole))


def test_a_folder_of_runs_names_the_runs_in_it():
    start("both/seed-0", total_frames=64).run()
    with pytest.raises(SetupError, match=r"runs in it: .*both/seed-0"):
        resume("both")
