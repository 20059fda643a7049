"""What each release stored still opens. Nothing under formats/ may be regenerated."""

import shutil
from pathlib import Path

import pytest
import torch

from truestep.pipelines import evaluate, export, load_policy, load_run, resume
from truestep.recipes import ppo
from truestep.recipes.command import main

from helpers import TESTS, TRUESTEP, quick_only, read_rows, run_process, weights

# Each resumed.pt has what its release gave: the returns, and the weights after these frames.
FRAMES = {1: 160, 2: 128}
RELEASED = {n: torch.load(TESTS / "formats" / str(n) / "resumed.pt") for n in FRAMES}
RUNS = [f"{number}/{name}" for number in FRAMES for name in RELEASED[number]]
# These go on with arithmetic that has been corrected since: of rewards, or of new priorities.
CORRECTED = {
    "1/groups",
    "1/mappo",
    "1/ppo_inverse_dynamics",
    "2/priorities",
    "2/qmix",
}


def stored(run):
    number, name = run.split("/")
    shutil.copytree(TESTS / "formats" / number, "runs")
    return Path("runs", name)


def build_for(run):
    if run in ("1/exported", "2/encoder"):
        return lambda config: ppo.build(config, encoder=lambda space: torch.nn.Linear(3, 4))
    return None


@pytest.mark.parametrize("run", RUNS)
def test_a_run_evaluates_and_resumes_as_in_its_release(run, caplog, no_export):
    folder, number = stored(run), int(run[0])
    expected = RELEASED[number][folder.name]
    for group, returns in evaluate(folder, 2).items():
        # In format 1, where an environment's second episode began depended on its first.
        count = 1 if run == "1/sac" else 2
        assert returns[:count] == pytest.approx(expected["returns"][group][:count], 1e-4, 1e-6)
    before = read_rows(folder)[:2]
    pipeline = resume(folder, build=build_for(run), total_frames=FRAMES[number])
    at_the_start = weights(pipeline)
    pipeline.run()
    if run == "1/exported":  # Its release went on at the rate 0, and learnt nothing more.
        assert not torch.equal(weights(pipeline), at_the_start)
    elif run in CORRECTED:
        moved = (expected["weights"] - at_the_start).norm()
        assert (weights(pipeline) - expected["weights"]).norm() < moved
    else:  # Another processor may round differently from the one that made the file.
        torch.testing.assert_close(weights(pipeline), expected["weights"], rtol=0, atol=1e-5)
    assert read_rows(folder)[:2] == before
    assert "not restored" not in caplog.text
    assert "starts fresh" not in caplog.text


@pytest.mark.parametrize("run", quick_only(RUNS, "1/sac", "2/attention"))
def test_a_run_exports_the_policy_that_it_trained(run):
    folder = stored(run)
    export(folder, build=build_for(run))
    loaded = load_policy(folder)
    with load_run(folder, build=build_for(run)) as opened:
        first_step = opened.collect(1)[0][0]
        for group, policy in loaded.items() if isinstance(loaded, dict) else [("", loaded)]:
            seen = first_step[group] if group else first_step
            if run == "2/transforms":  # Its policy takes the observation before the transforms.
                assert policy(torch.zeros(4)) in (0, 1)
            else:
                torch.testing.assert_close(policy(seen["observation"]), seen["action"])


@pytest.mark.slow
def test_a_half_finished_grid_resumes():
    folder = stored("2/grid")
    finished, begun = read_rows(folder / "seed-0"), read_rows(folder / "seed-1")[:4]
    main(["grid", "runs/study.yaml", f"--run-dir={folder}", "--parallel=2"])
    assert read_rows(folder / "seed-0") == finished
    assert read_rows(folder / "seed-1")[:4] == begun
    assert [read_rows(folder / f"seed-{n}")[-1]["frames"] for n in (1, 2)] == [320, 320]


@pytest.mark.slow
@pytest.mark.parametrize("number", FRAMES)
def test_a_half_finished_sweep_resumes(number, loopback_only):
    folder = stored(f"{number}/sweep")
    (finished,) = (file.parent for file in folder.glob("trials/*/run/policy.pt2"))
    before = read_rows(finished)
    options = ["--space=runs/space.yaml", "--trials=3", "--parallel=2", "--no-asha"]
    command = [TRUESTEP, "tune", "ppo", *options, f"--sweep-dir={folder}"]
    result = run_process(*loopback_only, *command, timeout=400)
    assert result.returncode == 0, result.stderr
    table = [line.split() for line in (folder / "trials.txt").read_text().splitlines()[1:]]
    assert [trial[1:3] for trial in table] == [["finished", "640"]] * 3
    assert read_rows(finished) == before
    assert (folder / "best.yaml").exists()
