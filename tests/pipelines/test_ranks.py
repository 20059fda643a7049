"""Real processes on loopback."""

import subprocess
import sys
import time

import psutil
import pytest

from truestep.pipelines import resume

import toys
from helpers import (
    ENVIRONMENT,
    ROOT,
    SMALL_OFF_POLICY,
    SMALL_PPO,
    TESTS,
    TRUESTEP,
    flags,
    free_port,
    read_rows,
    run_process,
    torchrun,
)
from on_ranks import CHECKS


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_checks_pass_on_every_rank(ranks):
    result = run_process(*torchrun(ranks, TESTS / "on_ranks.py"), timeout=400)
    assert result.returncode == 0, result.stderr
    assert all(result.stdout.count(f"passed {check.__name__}\n") == ranks for check in CHECKS)


def test_two_nodes_train_and_one_process_resumes(caplog, no_export):
    job = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    script = [
        ROOT / "recipes" / "sac.py",
        *flags(SMALL_OFF_POLICY),
        "--total-frames=60",
        "--run-dir=run",
    ]
    nodes = [
        subprocess.Popen(
            [sys.executable, "-m", "torch.distributed.run", *job, f"--node-rank={node}", *script],
            stdout=subprocess.PIPE,
            text=True,
            env=ENVIRONMENT,
        )
        for node in range(2)
    ]
    first, second = (node.communicate(timeout=200)[0] for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0]
    assert "on 2 ranks" in first
    assert second == ""

    resume("run", total_frames=100).run()
    assert "the number of ranks has changed" in caplog.text
    assert [row["updates"] for row in read_rows("run")] == [0, 20, 40, 60, 80]


@pytest.mark.parametrize(
    ("where", "fault", "cause"),
    [
        ("rank", "raise", "the motor burnt out"),
        ("rank", "die", "SIGKILL"),
        ("worker", "raise", "the motor burnt out"),
        ("worker", "die", "a worker process died (copy 0, exit code -9"),
    ],
)
def test_a_failure_ends_the_whole_job(where, fault, cause, tmp_path):
    kwargs = {"fault": fault, "at": 40, "rank": 1 if where == "rank" else None}
    settings = SMALL_PPO | {"env": toys.path("Faulty"), "env_kwargs": kwargs, "num_envs": 2}
    command = [TRUESTEP, "ppo", *flags(settings), "--run-dir=run"]
    command = (
        torchrun(2, "--no-python", *command) if where == "rank" else [*command, "--env-workers"]
    )
    result = run_process(*command)
    assert time.time() - (tmp_path / "run" / "metrics.jsonl").stat().st_mtime < 60
    assert result.returncode != 0
    assert cause in result.stderr

    here = [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(tmp_path)]
    assert not psutil.wait_procs([p for p in here if p != psutil.Process()], timeout=10)[1]
