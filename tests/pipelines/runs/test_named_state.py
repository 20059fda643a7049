"""State is saved under names, and a stored run outlives changes to its recipe."""

import json
import shutil
from contextlib import closing
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
from ruamel.yaml import YAML

from truestep.components import RowNoise, SetupError, Stepper
from truestep.pipelines import resume
from truestep.pipelines.experiments.reports.compare import compare_runs
from truestep.pipelines.runs.run_folder import RunFolder
from truestep.recipes import a2c, ppo, sac
from truestep.recipes.catalog import settings_of

from helpers import SMALL_PPO, TESTS, MeanProduct, read_rows, rows, start, take, weights

pytestmark = pytest.mark.usefixtures("no_export")

FORMAT_1 = TESTS / "formats" / "1"


class Counts:
    def __init__(self):
        self.calls = 0

    def __call__(self):
        self.calls += 1

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Draws(RowNoise):
    """A hook whose state looks just like that of SAC's own noise."""

    def __call__(self):
        self._generator.random()


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("make_hook", [Counts, lambda: Draws(1, seed=7)])
@pytest.mark.slow
def test_a_hook_added_to_sac_starts_fresh_beside_a_stored_run(make_hook, before, caplog):
    def build(config):
        pipeline = sac.build(config)
        pipeline.learner.stepper.add_hook("mine", make_hook(), before=before)
        return pipeline

    shutil.copytree(FORMAT_1 / "sac", "run")
    pipeline = resume("run", build=build, total_frames=160)
    pipeline.run()
    expected = torch.load(FORMAT_1 / "resumed.pt")["sac"]["weights"]
    torch.testing.assert_close(weights(pipeline), expected, rtol=0, atol=1e-5)
    assert caplog.text.count("No state was saved for the hook 'mine', which starts fresh") == 1
    with pytest.raises(SetupError, match="the hook 'mine', but nothing here claims it"):
        resume("run")


def stepper_with(*names):
    loss = MeanProduct()
    stepper = Stepper({"main": loss}, torch.optim.SGD([loss.w], 0.1))
    for name in names:
        stepper.add_hook(name, Counts())
    return stepper


def test_hooks_get_their_own_state_whatever_their_order():
    first, second = stepper_with("a", "b"), stepper_with("b", "a")
    first.hooks["a"].calls = 5
    first.step(rows(1))
    second.load_state_dict(first.state_dict())
    assert {name: hook.calls for name, hook in second.hooks.items()} == {"b": 1, "a": 6}
    with pytest.raises(SetupError, match="named 'a' already"):
        second.add_hook("a", Counts())


def test_hooks_that_were_appended_are_named_after_their_class():
    stepper = stepper_with("counts")
    stepper.after_update += [
        Counts(),
        torch.optim.lr_scheduler.StepLR(stepper.optimizers[""], 1).step,
    ]
    assert list(stepper.state_dict()["hooks"]) == ["counts", "counts 2", "step_lr"]


def test_a_listed_state_that_fits_no_hook_is_an_error():
    state = stepper_with().state_dict() | {"hooks": [{"calls": 3}]}
    with pytest.raises(SetupError, match=r"unnamed, with \['calls'\]"):
        stepper_with().load_state_dict(state)


@pytest.mark.parametrize("per_rank", [False, True])
def test_a_part_of_the_user_s_is_checkpointed(per_rank):
    def build(config):
        pipeline = ppo.build(config)
        pipeline.counts = Counts()
        pipeline.add_state("counts", pipeline.counts, per_rank=per_rank)
        return pipeline

    first = build(ppo.Config(**SMALL_PPO, total_frames=64, run_dir="run"))
    first.counts.calls = np.int64(4)
    first.run()
    with closing(resume("run", build=build)) as second:
        assert second.counts.calls == 4
        with pytest.raises(SetupError, match="'advantages' already"):
            second.add_state("advantages", Counts())


def test_a_run_records_that_it_finished():
    with closing(start()) as pipeline:
        take(pipeline, 2)
    assert RunFolder("run").status() == "running"
    resume("run").run()
    assert RunFolder("run").status() == "finished"


@pytest.mark.parametrize(("name", "status"), [("exported", "finished"), ("a2c", "running")])
def test_format_1_told_that_by_its_plot(name, status):
    assert RunFolder(FORMAT_1 / name).status() == status


class Later(a2c.Config, defaults={"gae_lambda": 0.5}):
    """A later release: a new default, a new preset, and a new setting."""

    earlier_values: ClassVar = {"novelty": 0.0}

    novelty: float = 1.0

    @classmethod
    def _preset_for(cls, given):
        return {"novelty": 2.0, "gamma": 0.5} if given.get("preset", True) else {}


def test_a_stored_run_keeps_its_settings_and_still_counts_as_a_seed():
    shutil.copytree(FORMAT_1 / "a2c", "runs/old")
    shutil.copytree(FORMAT_1 / "a2c", "runs/resumed")
    stored = RunFolder("runs/old").settings()
    file = Path("runs/resumed/config.yaml")
    file.write_text(file.read_text().replace("seed: 0", "seed: 1"))
    pipeline = resume("runs/resumed", config_class=Later, build=a2c.build)
    assert (pipeline.config.novelty, pipeline.config.gae_lambda) == (0, 1)
    pipeline.run()
    assert json.loads(Path("runs/resumed/run.json").read_text())["changes"] == []

    for seed, novelty in ((2, 1.0), (3, 5.0)):
        settings = stored | {"seed": seed, "novelty": novelty}
        a2c.build(Later(**settings, run_dir=f"runs/new-{seed}")).run()
    table = [
        line.split()[:2]
        for line in str(compare_runs(["runs"], "train/return").task_table()).splitlines()[1:]
    ]
    assert table == [["novelty=1.0", "3"], ["novelty=5.0", "1"]]
    assert len(read_rows("runs/resumed")) == 5
    a2c.build(Later(**stored | {"novelty": 1.0}, run_dir="again")).run()
    assert (
        len(str(compare_runs(["runs/old", "again"], "train/return").task_table()).splitlines()) == 3
    )


@pytest.mark.parametrize("recipe", ["a2c", "mappo", "ppo-inverse-dynamics", "sac", "td3"])
def test_every_added_setting_says_what_earlier_runs_had(recipe):
    stored = YAML(typ="safe").load(FORMAT_1 / recipe.replace("-", "_") / "config.yaml")
    config_class = settings_of(recipe)
    added = config_class.model_fields.keys() - stored.keys() - {"run_dir"}
    assert added == config_class.earlier_values.keys()
