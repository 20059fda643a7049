"""Opponents from stored runs, self-play, and ratings."""

import shutil

import numpy as np
import pytest
import torch
from team_games import SMALL_TEAMS

from truestep.components import SetupError
from truestep.pipelines import Pairings, compare_runs, crossplay, evaluate, load_policy, resume
from truestep.recipes import maddpg, mappo
from truestep.recipes.command import main as truestep

import scenarios
from helpers import SMALL_VMAS, assert_same_run, take

RACE = {"env": scenarios.path("Race"), "total_frames": 192}


def race(**settings):
    return mappo.build(mappo.Config(**SMALL_VMAS | RACE | settings))


def against(played_by, **settings):
    return race(groups={"red": {"played_by": played_by}}, **settings)


def test_a_run_of_another_recipe_plays_a_group_and_its_weights_stay_with_the_run():
    maddpg.build(maddpg.Config(**SMALL_TEAMS | RACE | {"total_frames": 24}, run_dir="old")).run()
    pipeline = against("old", run_dir="whole")
    batch = next(iter(against("old").collector))["red"]
    expected = load_policy("old")({"red": batch["observation"].flatten(0, 1)})["red"]
    torch.testing.assert_close(batch["action"].flatten(0, 1), expected)
    pipeline.run()
    with against("old", run_dir="broken") as broken:
        take(broken, 1)
    shutil.rmtree("old/checkpoints")
    resume("broken").run()
    assert_same_run("whole", "broken")
    assert evaluate("whole", 2).keys() == {"blue", "red"}
    with pytest.raises(SetupError, match="cannot change on resume"):
        resume("whole", groups={"red": {"played_by": "broken"}})


def test_one_of_a_list_is_drawn_for_each_episode():
    players = [scenarios.path(name) for name in ("weak", "fair", "strong")]
    batch = next(iter(against(players, num_envs=30, frames_per_batch=600).collector))
    forces = batch["red", "action"][..., 0, 0].reshape(120, 5)
    assert (forces == forces[:, :1]).all()
    counts = forces[:, 0].unique(return_counts=True)[1]
    assert len(counts) == 3
    assert counts.min() > 25


@pytest.mark.slow
def test_a_run_of_a_copied_recipe_plays_by_its_exported_policy():
    truestep(["copy", "mappo", "mine.py"])
    truestep(
        [
            "mine.py",
            "--env",
            RACE["env"],
            "--total-frames",
            "1",
            "--frames-per-batch",
            "60",
            "--memory",
            "gru",
            "--run-dir",
            "old",
        ]
    )
    assert against(["old", scenarios.path("weak")]).run()["updates"] > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"frame_stack": 2}, "old cannot play the group 'red': it has .* is needed"),
        ({"env": scenarios.path("Gather")}, r"has only the groups \['agents'\]"),
        ({"groups": {"red": {"played_by": scenarios.path("weak")}}}, "no policy of its own"),
    ],
)
def test_an_opponent_that_does_not_fit_is_named(settings, message, no_export):
    race(run_dir="old", total_frames=64, **settings).run()
    with pytest.raises(SetupError, match=message):
        against("old")


def test_the_pool_holds_the_latest_copies(no_export):
    pipeline = race(self_play={"blue": "red"}, pool_size=2, pool_every=128, total_frames=640)
    actor, pool = (learner.actor for learner in pipeline.learners.values())
    copies = [actor.head.log_std.clone()]
    assert (
        next(iter(race(self_play={"blue": "red"}).collector))["next", "red", "opponent"] == 0
    ).all()
    for _ in range(2):
        take(pipeline, 2)
        copies.append(actor.head.log_std.clone())
    take(pipeline, 1)
    assert [one.head.log_std.tolist() for one in pool.members] == [
        copies[n].tolist() for n in (2, 1)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_last_policy_of_self_play_beats_its_earlier_ones(seed, tmp_path, no_export):
    sizes = {"num_envs": 50, "frames_per_batch": 1000, "minibatch_size": 250, "total_frames": 9000}
    race(
        self_play={"blue": "red"}, checkpoint_every=3000, run_dir="run", seed=seed, lr=3e-3, **sizes
    ).run()
    checkpoints = sorted(tmp_path.glob("run/checkpoints/iteration-*.pt"))
    first, second, last = (x.value for x in crossplay(checkpoints, 200).ratings().values())
    assert first < second < last


def test_ratings_recover_the_order_of_scripted_players(capsys, no_export):
    names = ["fair", "strong", "weak"]
    for name in names:
        race(played_by=scenarios.path(name), run_dir=name, label=name, total_frames=64).run()
    truestep(["crossplay", *names, "--ratings", "--episodes", "20", "--table", "ratings.csv"])
    with open("ratings.csv") as table:  # noqa: PTH123
        assert [line.split(",")[0] for line in table][1:] == ["strong", "fair", "weak"]


def test_a_rating_is_the_log_odds_on_the_elo_scale_whichever_side_is_favoured():
    # With the added draw, the first wins 9.5 of 11 games.
    margins = np.zeros((2, 2, 10))
    margins[0, 1] = [1] * 9 + [-1]
    returns = {"cat": margins + 100, "mouse": -margins}
    first, second = Pairings(["a", "b"], "cat", returns).ratings().values()
    assert first.value == pytest.approx(-second.value)
    assert first.value - second.value == pytest.approx(400 * np.log10(9.5 / 1.5))
    assert first.low < first.value < first.high


def test_a_player_s_file_does_not_make_another_task(no_export):
    race(run_dir="runs/learnt", total_frames=64).run()
    race(run_dir="runs/fixed", total_frames=64, played_by=scenarios.path("weak")).run()
    assert list(compare_runs("runs", "blue/train/return").tasks) == ["Race"]
