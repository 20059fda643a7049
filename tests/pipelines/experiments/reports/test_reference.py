"""`compare --reference`, on results that are written by hand."""

import json
from pathlib import Path

import pytest

from truestep.components import SetupError
from truestep.pipelines import compare_runs
from truestep.recipes import catalog
from truestep.recipes.command import main

from stored_logs import stored

EVALUATED = ["agents/eval/return"]


def result(method, returns, frames=(100, 200), **settings):
    task = {"env": "balance", "env_kwargs": {}, "max_episode_steps": 100}
    return {
        "method": method,
        "frames": frames,
        "seeds": [0, 1],
        "returns": returns,
        "starts": [0, 0],
        "seconds": [1, 1],
        "settings": task | settings,
    }


@pytest.fixture
def made_up_results(tmp_path, monkeypatch):
    results = [
        result("mappo", [[10, 20], [30, 60]]),
        result("qmix", [[1, 2], [3, 4]]),
        result("heuristic", [[7], [9]], frames=[1], played_by="somewhere:Heuristic"),
        result("mappo", [[5, 6], [7, 8]], env="navigation", env_kwargs={"n_agents": 3}),
    ]
    (tmp_path / "results.jsonl").write_text("\n".join(map(json.dumps, results)))
    monkeypatch.setattr(catalog, "REFERENCE", tmp_path)


pytestmark = pytest.mark.usefixtures("made_up_results")


def scores(task="balance", **options):
    found = compare_runs("runs", reference=True, **options).scores
    return {method: own[task].tolist() for method, own in found.items() if task in own}


def test_a_run_meets_its_recipe_and_the_fixed_player_where_it_ends():
    stored("mappo", [1, 2, 3], every=50, keys=EVALUATED, env="balance")
    assert scores() == {"mappo": [3], "mappo (reference)": [15, 45], "heuristic": [7, 9]}


def test_a_longer_run_is_compared_where_the_reference_ends():
    stored("qmix", [1, 2, 3], keys=EVALUATED, env="balance")
    assert scores() == {"qmix": [2], "qmix (reference)": [2, 4], "heuristic": [7, 9]}


def test_a_recipe_without_results_meets_all_the_others():
    stored("happo", [1, 2], keys=EVALUATED, env="balance")
    assert list(scores()) == ["happo", "mappo (reference)", "qmix (reference)", "heuristic"]


def test_a_label_does_not_lose_its_runs_to_a_namesake():
    stored("mappo", [1, 2], keys=EVALUATED, env="balance", label="heuristic")
    assert (scores()["heuristic"], scores()["heuristic (shipped)"]) == ([2], [7, 9])


def test_each_task_gets_its_own_results_or_a_warning(caplog):
    stored("mappo", [1, 2], keys=EVALUATED, env="balance")
    stored("mappo", [1, 2], keys=EVALUATED, env="navigation", env_kwargs={"n_agents": 3})
    stored("mappo", [1, 2], keys=EVALUATED, env="dropout")
    assert scores()["mappo (reference)"] == [20, 60]
    assert scores("navigation") == {"mappo": [2], "mappo (reference)": [6, 8]}
    assert scores("dropout") == {"mappo": [2]}
    assert "There is no reference for dropout" in caplog.text


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"env": "dropout"}, {}, "no reference for dropout, only for the bundled balance, navi"),
        ({"env_kwargs": {"n_agents": 5}}, {}, "has env_kwargs={}, .* the run env_kwargs={'n_"),
        ({"max_episode_steps": 50}, {}, "steps=100, but the run .*steps=50"),
        ({}, {"metric": "train/return"}, "holds only eval/return"),
        ({}, {"against": "seconds"}, "compare it against frames"),
    ],
)
def test_what_cannot_be_compared_is_refused(settings, options, message):
    stored("mappo", [1, 2], keys=EVALUATED, **{"env": "balance"} | settings)
    with pytest.raises(SetupError, match=message):
        scores(**options)


def test_the_command_prints_and_draws_the_reference(capsys):
    stored("mappo", [1, 2], keys=EVALUATED, env="balance")
    main(["compare", "runs", "--reference", "--plot=beside.svg", "--table=beside.json"])
    assert "mappo (reference)" in capsys.readouterr().out
    assert "mappo (reference)" in Path("beside.svg").read_text()
    assert "mappo (reference)" in Path("beside.json").read_text()


def test_a_run_that_ends_before_the_reference_begins_is_told_so():
    stored("mappo", [1], every=50, keys=EVALUATED, env="balance")
    with pytest.raises(SetupError, match="first evaluated at 100 frames"):
        scores()


def test_a_run_without_evaluations_is_told_the_setting():
    stored("mappo", [1, 2], env="balance")
    with pytest.raises(SetupError, match="eval_episodes"):
        scores()
