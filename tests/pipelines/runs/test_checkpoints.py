import errno
import os
import shutil
from contextlib import closing
from pathlib import Path

import pytest
import torch

from truestep.components import CheckpointError, EnvError, SetupError
from truestep.pipelines import evaluate, resume
from truestep.pipelines.groups import prefixed
from truestep.pipelines.runs.checkpoints import Checkpoints, find_checkpoint, read_checkpoint
from truestep.pipelines.runs.formats import FORMAT
from truestep.recipes import sac

import toys
from helpers import (
    SMALL_OFF_POLICY,
    TESTS,
    assert_same,
    assert_same_run,
    read_rows,
    start,
    take,
)

pytestmark = pytest.mark.usefixtures("no_export")


def test_the_last_few_and_the_best_are_kept():
    settings = {
        "checkpoint_every": 64,
        "eval_every": 64,
        "eval_episodes": 3,
        "lr": 0.03,
        "keep_checkpoints": 2,
    }
    scores = [row["eval/return"] for row in start(**settings)]
    assert sorted(file.name for file in Path("run/checkpoints").iterdir()) == [
        "best.pt",
        "iteration-00000005.pt",
        "iteration-00000006.pt",
    ]
    assert evaluate("run", 3, best=True)[""].mean() == max(scores)
    assert evaluate("run", 3)[""].mean() == scores[-1]


@pytest.mark.parametrize("damage", ["truncate", "flip a bit", "empty"])
def test_a_damaged_checkpoint_is_passed_over(damage, caplog):
    start("whole").run()
    shutil.copytree("whole", "run")
    newest = Checkpoints(Path("run")).numbered()[0]
    content = bytearray(newest.read_bytes())
    content[
        content.index(
            find_checkpoint(newest)["learners"][""]["actor"]["head.linear.weight"].numpy().tobytes()
        )
    ] ^= 1
    newest.write_bytes({"truncate": content[:999], "flip a bit": content, "empty": b""}[damage])
    with Path("run/metrics.jsonl").open("a") as log:
        log.write('{"iteration": 7, "fra')
    resume("run").run()
    assert "iteration-00000006.pt is damaged" in caplog.text
    assert "Resuming from" in caplog.text
    assert_same_run("whole", "run")


def test_if_every_checkpoint_is_damaged_the_log_is_left_alone():
    start(checkpoint_every=0).run()
    Checkpoints(Path("run")).numbered()[0].write_bytes(b"")
    with pytest.raises(CheckpointError, match="every checkpoint"):
        resume("run")
    assert len(read_rows("run")) == 6


def test_a_run_without_a_checkpoint_starts_again():
    start("whole").run()
    with closing(start()) as pipeline:
        take(pipeline, 1)
    resume("run").run()
    assert_same_run("whole", "run")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's /dev/full")
def test_a_full_disk_leaves_the_last_checkpoint_good():
    start("whole").run()
    pipeline = start()
    take(pipeline, 3)
    Path("run/checkpoints/.iteration-00000004.pt.partial").symlink_to("/dev/full")
    with pytest.raises(CheckpointError, match=os.strerror(errno.ENOSPC)):
        pipeline.run()
    resume("run").run()
    assert_same_run("whole", "run")


def test_a_faulty_env_leaves_the_last_checkpoint_good():
    with pytest.raises(EnvError):
        start(env=toys.path("Faulty"), env_kwargs={"fault": "nan", "at": 40}).run()
    assert resume("run", env_kwargs={"fault": None}).run()["frames"] == 384


def test_two_writers_cannot_share_a_folder():
    with closing(start()) as first:
        take(first, 2)
        with pytest.raises(SetupError, match="another process is writing"):
            resume("run")
        with pytest.raises(SetupError, match="already holds a run"):
            start().run()
        assert take(first, 1)[0]["iteration"] == len(read_rows("run"))


def test_loading_a_checkpoint_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"format": 1, "state": Payload()}, "bad.pt")
    with pytest.raises(CheckpointError, match="more than tensors and data"):
        read_checkpoint(Path("bad.pt"))
    assert not (tmp_path / "ran").exists()


def test_a_later_format_is_refused():
    torch.save({"format": FORMAT + 1, "state": {}}, "later.pt")
    with pytest.raises(SetupError, match="Upgrade Truestep"):
        read_checkpoint(Path("later.pt"))


def test_a_buffer_is_saved_from_its_own_memory_and_only_as_far_as_it_is_filled():
    pipeline = sac.build(sac.Config(**SMALL_OFF_POLICY, total_frames=20, run_dir="run"))
    pipeline.run()
    saved = pipeline.state_dict()["shared"]["buffer"]["rows"]["observation"]
    assert saved.data_ptr() == pipeline.learner.buffer.storage._storage["observation"].data_ptr()
    assert Checkpoints(Path("run")).numbered()[0].stat().st_size < 200_000


@pytest.mark.parametrize("recipe", ["ppo_inverse_dynamics", "sac", "mappo"])
def test_runs_stored_in_format_1_open_whole(recipe, caplog):
    shutil.copytree(TESTS / "formats" / "1" / recipe, "run")
    before, saved = read_rows("run"), find_checkpoint(Path("run"))
    ((group, returns),) = evaluate("run", 2).items()
    if recipe != "sac":  # With one environment, its second episode began elsewhere.
        assert returns.mean() == pytest.approx(before[-1][prefixed(group, "eval/return")], rel=1e-3)
    pipeline = resume("run", total_frames=before[-1]["frames"] + 1)
    learners = pipeline.state_dict()["learners"]
    for learner in learners.values():  # Format 1 listed the hooks' states without their names.
        learner["stepper"]["hooks"] = list(learner["stepper"]["hooks"].values())
        del learner["stepper"]["overruled"]
    if recipe == "sac":  # Its "critic" was the untrained original of those in the loss.
        del learners[""]["critic"], saved["learners"][""]["critic"]
    assert_same(saved["learners"], learners)
    pipeline.run()
    assert read_rows("run")[:-1] == before
    assert "not restored" not in caplog.text
