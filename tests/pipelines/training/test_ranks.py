"""Real processes on loopback."""

import contextlib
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
    SUPPORT,
    TRUESTEP,
    flags,
    free_port,
    read_rows,
    run_process,
    torchrun,
)
from on_ranks import CHECKS


@pytest.fixture(scope="module", params=[2, pytest.param(3, marks=pytest.mark.slow)])
def failures(request, tmp_path_factory):
    """By check, the job's errors or None. One job runs them all, and after a failure another."""
    found, waiting = {}, [check.__name__ for check in CHECKS]
    while waiting:
        with contextlib.chdir(tmp_path_factory.mktemp("ranks")):
            job = run_process(
                *torchrun(request.param, SUPPORT / "on_ranks.py", *waiting), timeout=400
            )
        while waiting and job.stdout.count(f"passed {waiting[0]}\n") == request.param:
            found[waiting.pop(0)] = None
        if waiting:
            found[waiting.pop(0)] = job.stderr
        else:
            assert job.returncode == 0, job.stderr
    return found


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("check", [check.__name__ for check in CHECKS])
def test_on_every_rank(check, failures):
    assert failures[check] is None, failures[check]


@pytest.mark.slow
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


@pytest.mark.slow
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
