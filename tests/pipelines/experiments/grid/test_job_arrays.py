"""A grid under a scheduler, and on several GPUs."""

import subprocess
from pathlib import Path

import pytest

from truestep.pipelines import context
from truestep.pipelines.experiments.grid.jobs import Job
from truestep.pipelines.experiments.grid.processes import Processes
from truestep.pipelines.experiments.grid.work import Outcome
from truestep.recipes.command import main

from helpers import ENVIRONMENT, TRUESTEP, read_rows

GRID = """
recipe: ppo
total_frames: 640
frames_per_batch: 64
epochs: 1
eval_episodes: 0
grid: {seed: [0, 1, 2]}
"""


def start(number):
    command = [TRUESTEP, "grid", "study.yaml", "--only", str(number)]
    return subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL)


@pytest.mark.slow
def test_jobs_that_start_together_each_train_their_run_and_a_requeued_one_resumes():
    Path("study.yaml").write_text(GRID)
    jobs, log = [start(number) for number in (0, 2)], Path("runs/study/seed-2/metrics.jsonl")
    while jobs[1].poll() is None and not log.exists():
        pass
    jobs[1].kill()
    assert [job.wait() for job in jobs] == [0, -9]
    assert start(2).wait() == 0
    assert sorted(path.name for path in Path("runs/study").glob("seed-*")) == ["seed-0", "seed-2"]
    assert [row["iteration"] for row in read_rows(log.parent)] == list(range(1, 11))


def test_runs_are_numbered_from_0(capsys):
    Path("study.yaml").write_text(GRID)
    main(["grid", "study.yaml", "--only", "1", "--dry-run"])
    assert "start   seed-1\n1 run in" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(["grid", "study.yaml", "--only", "3"])
    assert "from 0 to 2, but got 3" in capsys.readouterr().err


def test_each_run_gets_the_gpu_with_the_fewest_runs(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    workers, given = Processes(3), {}

    def start_job(name):
        job = Job(name, Path(name), "new", None, {}, {})
        workers.start(lambda job: Outcome("finished", str(context.assigned_gpu.get())), job)

    for names in ("abc", "d"):
        for name in names:
            start_job(name)
        while not given.keys() >= {*names}:
            given |= {job.name: outcome.error for job, outcome in workers.ended(1)}
    assert given == {"a": "0", "b": "1", "c": "0", "d": "0"}
