"""The last good state survives, and no checkpoint is written that cannot be loaded."""

import errno
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from truestep.components import EnvError, SetupError, TruestepError
from truestep.pipelines import evaluate, resume
from truestep.pipelines.experiments.tune.report import Trial, summarize
from truestep.pipelines.runs.checkpoints import Checkpoints, find_checkpoint
from truestep.pipelines.runs.run_folder import RunFolder
from truestep.recipes import a2c, ppo, sac
from truestep.recipes.command import main

import toys
from helpers import (
    CHECKPOINTED,
    ENVIRONMENT,
    SMALL_OFF_POLICY,
    SMALL_ON_POLICY,
    SMALL_PPO,
    TRUESTEP,
    assert_same_run,
    flags,
    read_rows,
    run_process,
    start,
    take,
    torchrun,
)


@pytest.mark.parametrize(
    "state",
    [
        {np.int64(1): 1, (np.float32(2), "a"): None, b"key": 2},
        [b"", b"\x00\xff", np.str_(""), np.zeros((0, 3)), np.array("text")],
        {frozenset([np.int8(3)]), np.uint16(4)},
        {"__numpy__": 1, "shape": 2**200},
        torch.arange(24.0).view(2, 3, 4).permute(2, 0, 1)[1:].bfloat16(),
    ],
    ids=["keys", "empty", "sets", "tags", "strided"],
)
def test_whatever_can_be_saved_comes_back(state, no_export):
    loaded = []

    class Keeps(toys.Counter):
        def state_dict(self):
            return {"count": self.count, "odd": state}

        def load_state_dict(self, saved):
            self.count = saved["count"]
            loaded.append(saved["odd"])

    def build(config):
        return ppo.build(config, env=Keeps)

    build(ppo.Config(**SMALL_PPO, total_frames=64, run_dir="run")).run()
    resume("run", build=build).close()
    assert loaded[0] == state if isinstance(state, set) else repr(loaded[0]) == repr(state)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_stored_buffer_needs_no_memory_of_its_own(no_export):
    sac.build(sac.Config(**SMALL_OFF_POLICY, total_frames=20, run_dir="run")).run()
    actions = find_checkpoint(Path("run"))["shared"]["buffer"]["rows"]["action"]
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, *_ = line.split()
        low, high = (int(end, 16) for end in span.split("-"))
        if low <= actions.data_ptr() < high:
            break
    # The system counts a writable mapping against its memory, and refuses one that is larger.
    assert line.endswith(".pt") and "w" not in permissions


def test_a_checkpoint_that_this_machine_cannot_read_is_not_called_damaged(monkeypatch, no_export):
    start().run()
    load = torch.load

    def out_of_memory(path, **options):
        if "06" in Path(path).name:
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        return load(path, **options)

    monkeypatch.setattr(torch, "load", out_of_memory)
    with pytest.raises(TruestepError, match=os.strerror(errno.ENOMEM)):
        resume("run")
    assert len(read_rows("run")) == 6


@pytest.mark.parametrize("reward", [1e39, 3e38])
def test_a_reward_that_overflows_leaves_the_checkpoints_good(reward, no_export):
    class Overflows(toys.Faulty):
        def step(self, action):
            observation, paid, *rest = super().step(action)
            return observation, reward if self.total > 40 else paid, *rest

    settings = SMALL_ON_POLICY | {"total_frames": 640, "checkpoint_every": 64}
    with pytest.raises(EnvError):
        a2c.build(a2c.Config(**settings, run_dir="run"), env=lambda: Overflows(None)).run()
    assert find_checkpoint(Path("run"))["progress"]["iterations"] == 2


def test_ruined_weights_do_not_push_out_the_good_checkpoints(no_export):
    pipeline = start(checkpoint_every=64, keep_checkpoints=2)
    take(pipeline, 2)
    pipeline.learner.critic.head.bias.data.fill_(torch.inf)
    pipeline.learner.stages[0].standardize = "none"
    with pytest.raises(TruestepError, match="NaN or infinite"):
        pipeline.run()
    assert [file.stem[-1] for file in Checkpoints(Path("run")).numbered()] == ["2", "1"]


def test_a_run_whose_evaluation_cannot_have_an_env_fails_before_it_trains():
    made = []

    def licensed():
        assert len(made) < 4, "only four licences"
        made.append(toys.Counter())
        return made[-1]

    settings = SMALL_PPO | CHECKPOINTED | {"eval_episodes": 1}
    with pytest.raises(SetupError, match=r"(?s)only four licences.*eval_episodes=0"):
        ppo.build(ppo.Config(**settings, run_dir="run"), env=licensed).run()
    assert not any(env.actions for env in made)
    assert not Path("run").exists()


def test_an_evaluation_that_fails_leaves_a_checkpoint():
    faults = iter([None] * 5 + ["raise"])
    settings = SMALL_PPO | {"eval_episodes": 1, "eval_every": 192}
    with pytest.raises(EnvError, match="burnt out"):
        config = ppo.Config(**settings, run_dir="run")
        ppo.build(config, env=lambda: toys.Faulty(next(faults))).run()
    assert find_checkpoint(Path("run"))["progress"]["iterations"] == len(read_rows("run")) == 3


def test_users_text_stays_text_in_every_plot_and_table(capsys, caplog):
    class Priced(toys.Counter):
        def step(self, action):
            return *super().step(action)[:4], {"loss_in_$_per_$": 1}

    config = ppo.Config(**SMALL_PPO, total_frames=64, env_kwargs={"x": "$_$\n"}, run_dir="runs/a")
    ppo.build(config, env=lambda x: Priced()).run()
    ppo.build(config.replace(env_kwargs={"x": 1}, run_dir="runs/b"), env=lambda x: Priced()).run()
    assert Path("runs/a/curves.png").exists() and Path("runs/a/policy.pt2").exists()
    capsys.readouterr()
    main(["compare", "runs", "--metric=info/loss_in_$_per_$"])
    assert len(capsys.readouterr().out.splitlines()) == 4

    Path("runs/a").rename("run")
    summarize([Trial(Path(), {"a_$_b_$": "$_$"}, 1.0, 64, True, None)], Path(), "$_$", False)
    assert Path("sweep.png").exists()
    assert "goes on without it" not in caplog.text


SHORT = [*flags(SMALL_PPO | CHECKPOINTED), "--run-dir=runs"]


def signal_in_iteration(number, monkeypatch):
    log, sent, command = RunFolder.log, Path("sent"), os.getpid()

    def log_and_signal(self, row, durable):
        log(self, row, durable)
        if row["iteration"] == number and not sent.exists():
            sent.touch()
            for process in {command, os.getpid()}:  # With --seeds, a run has a process of its own.
                os.kill(process, signal.SIGTERM)

    monkeypatch.setattr(RunFolder, "log", log_and_signal)


@pytest.mark.parametrize("iteration", [2, 6])
@pytest.mark.slow
def test_a_signal_stops_all_seeds_and_the_same_command_goes_on(iteration, monkeypatch, no_export):
    start("whole", seed=0).run()
    signal_in_iteration(iteration, monkeypatch)
    with pytest.raises(SystemExit, match="143"):
        main(["ppo", *SHORT, "--seeds", "0", "1"])
    assert not Path("runs/seed-1").exists()
    main(["ppo", *SHORT, "--seeds", "0", "1"])
    assert_same_run("whole", "runs/seed-0")
    assert len(read_rows("runs/seed-1")) == 6


def test_only_the_same_recipe_and_settings_go_on_even_in_a_restart(monkeypatch, no_export):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    Path("mine.py").write_text(
        "import toys\nfrom truestep.recipes.ppo import Config, build as ppo\n"
        "def build(config): return ppo(config, env=toys.SavedDrift)\n"
    )
    signal_in_iteration(2, monkeypatch)
    for argv, code in (
        (["mine.py", *SHORT], "143"),
        (["mine.py", *SHORT, "--lr=0.5"], "2"),
        (["ppo", *SHORT], "2"),
    ):
        with pytest.raises(SystemExit, match=code):
            main(argv)
    for _ in range(2):
        main(["mine.py", *SHORT])
    assert len(read_rows("runs")) == 6


@pytest.mark.slow
def test_a_job_that_torchrun_restarts_goes_on():
    Path("dies.py").write_text(
        "import os, toys\n"
        "def make():\n"
        "    first = os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'\n"
        "    return toys.Faulty('die' if first else None, at=50)\n"
    )
    command = [TRUESTEP, "ppo", *SHORT, "--env=dies.py:make"]
    result = run_process(*torchrun(1, "--max-restarts=1", "--no-python", *command))
    assert result.returncode == 0, result.stderr
    assert "at 128 frames" in result.stderr
    assert [row["iteration"] for row in read_rows("runs")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_an_interruption_of_a_sweep_s_last_trial_is_one(loopback_only):
    Path("space.yaml").write_text("gamma: {choice: [0.9]}")
    settings = flags(SMALL_PPO | {"total_frames": 64 * 10**4, "checkpoint_every": 64})
    command = [*loopback_only, TRUESTEP, "tune", "ppo", "--space=space.yaml", "--searcher=grid"]
    command += [*settings, "--parallel=1", "--metric=grad_norm", "--sweep-dir=sweep"]
    sweep = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT)
    while sweep.poll() is None and not list(Path("sweep").glob("trials/*/run/checkpoints/*.pt")):
        time.sleep(0.2)
    sweep.send_signal(signal.SIGINT)
    assert "Repeat the command" in sweep.communicate(timeout=120)[0]
    assert sweep.returncode == 130


def test_what_a_kill_leaves_on_disk_is_removed(tmp_path, no_export):
    settings = SMALL_OFF_POLICY | {
        "buffer_dir": "buffers",
        "buffer_size": 99,
        "checkpoint_every": 20,
    }
    child = os.fork()
    if child == 0:
        pipeline = sac.build(sac.Config(**settings, total_frames=40, run_dir="run"))
        next(pipeline)
        os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    (abandoned,) = Path("buffers").iterdir()
    Path("run/checkpoints/.iteration-00000007.pt.partial").touch()
    other = sac.build(sac.Config(**settings))
    take(other, 1)
    with closing(resume("run")) as resumed:
        take(resumed, 1)
        assert not abandoned.exists()
        assert len(list(Path("buffers").iterdir())) == 2
    assert not list(Path("run").rglob("*.partial"))


@pytest.mark.skipif(not hasattr(os, "posix_fallocate"), reason="the system cannot reserve room")
def test_a_buffer_on_disk_takes_its_room_at_once(monkeypatch):
    config = sac.Config(**SMALL_OFF_POLICY, buffer_dir="buffers", buffer_size=200_000)
    pipeline = sac.build(config)
    take(pipeline, 1)
    sizes = [file.stat() for file in Path("buffers").rglob("*.memmap")]
    assert sizes and all(size.st_blocks * 512 >= size.st_size for size in sizes)

    def disk_is_full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", disk_is_full)
    with pytest.raises(SetupError, match=f"buffer_dir: .*{os.strerror(errno.ENOSPC)}"):
        take(sac.build(config), 1)


def test_an_env_that_exits_fails_the_command(capsys):
    Path("quits.py").write_text(
        "import sys, toys\nclass Quits(toys.Counter):\n    def step(self, action): sys.exit()\n"
    )
    with pytest.raises(SystemExit, match="1"):
        main(["ppo", *SHORT, "--env=quits.py:Quits"])
    assert "exit" in capsys.readouterr().err


def test_evaluating_needs_no_buffer_and_the_best_checkpoint_has_none(no_export):
    settings = SMALL_OFF_POLICY | {"eval_episodes": 1, "max_episode_steps": 5, "total_frames": 20}
    row = sac.build(sac.Config(**settings, buffer_dir="buffers", run_dir="run")).run()
    assert "buffer" not in find_checkpoint(Path("run/checkpoints/best.pt"))["shared"]
    file = Path("run/config.yaml")
    text = file.read_text().replace("buffer_size: 1000000", "buffer_size: 1000000000000")
    file.write_text(text.replace("/buffers", "/run/config.yaml/buffers"))
    assert evaluate("run", 1, best=True)[""][0] == row["eval/return"]


def test_the_program_gets_its_threads_back(no_export):
    torch.set_num_threads(2)
    try:
        pipeline, during = start(total_frames=64), []
        pipeline.learner.stepper.after_update.append(lambda: during.append(torch.get_num_threads()))
        assert torch.get_num_threads() == 2
        pipeline.run()
        assert (set(during), torch.get_num_threads()) == ({1}, 2)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("ending", ["", '{"iteration": 5, "fra', "\0\0\0\n"])
def test_a_log_is_cut_back_in_place(ending, no_export):
    with closing(start()) as pipeline:
        take(pipeline, 3)
    log = Path("run/metrics.jsonl")
    log.write_text(log.read_text() + ending)
    inode = log.stat().st_ino
    resume("run").run()
    assert [row["iteration"] for row in read_rows("run")] == [1, 2, 3, 4, 5, 6]
    assert log.stat().st_ino == inode
