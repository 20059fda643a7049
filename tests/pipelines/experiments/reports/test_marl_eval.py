"""Reading and writing marl-eval's JSON."""

import json
from pathlib import Path

import pytest

from truestep.components import SetupError
from truestep.pipelines import compare_runs
from truestep.recipes.command import main

from stored_logs import stored


def steps(*returns):
    own = {
        f"step_{n}": {"step_count": 100 * n, "return": episodes, "win_rate": [0.5]}
        for n, episodes in enumerate(returns, 1)
    }
    return {"absolute_metrics": {"return": [99]}} | own


def saved(runs, name="theirs.json", algorithm="mappo"):
    Path(name).write_text(json.dumps({"vmas": {"navigation": {algorithm: runs}}}))
    return name


def test_their_runs_stand_beside_ours_on_the_same_task():
    stored("mappo", [1, 5], keys=["agents/eval/return"])
    files = [saved({f"seed_{n}": steps([0, 2], [n, n + 4])}, f"{n}.json") for n in (0, 1)]
    scores = compare_runs(["runs", *files]).scores
    assert {method: own["navigation"].tolist() for method, own in scores.items()} == {
        "mappo": [5],
        "mappo (JSON)": [2, 3],
    }
    assert compare_runs(files, "eval/final_info/win_rate").scores["mappo"]["navigation"][0] == 0.5


def test_what_is_written_has_equally_many_steps_and_reads_back():
    for seed in (0, 1):
        stored("mappo", [1, 9, 3, 4 + seed], keys=["agents/eval/return"], seed=seed, label="a,b")
        stored("ippo", [2, 6 + seed], every=200, keys=["agents/eval/return"], seed=seed)
    main(["compare", "runs", "--table", "ours.json"])
    methods = json.loads(Path("ours.json").read_text())["vmas"]["navigation"]
    assert methods["a;b"]["run_1"] == {
        "step_1": {"step_count": 200, "return": [9]},
        "step_2": {"step_count": 400, "return": [5]},
        "absolute_metrics": {"return": [9]},
    }
    assert compare_runs("ours.json").scores["ippo"]["navigation"].tolist() == [6, 7]


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ({"seed_0": {"step_1": {"return": [1]}}}, "mappo > seed_0 > step_1 has no 'step_count'"),
        ({"seed_0": steps([1], ["x"])}, "seed_0 > step_2 > return must be a finite number"),
        ({"seed_0": steps([float("nan")])}, "step_1 > return must be a finite number"),
        ({"seed_0": steps()}, "seed_0 has no steps"),
        ([1], "vmas > navigation > mappo must be a mapping with an entry for each run"),
    ],
)
def test_a_malformed_entry_is_named(runs, message):
    with pytest.raises(SetupError, match=message):
        compare_runs(saved(runs))


def test_one_run_in_two_files_is_not_two_seeds():
    with pytest.raises(SetupError, match="same task, algorithm and run"):
        compare_runs([saved({"seed_0": steps([1])}, name) for name in ("a.json", "b.json")])
