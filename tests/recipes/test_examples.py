"""The examples that `truestep copy` writes, and the help."""

import json
import shlex
from pathlib import Path

import pytest

from truestep.pipelines.cli.flags import as_typed
from truestep.pipelines.cli.launch import parse_runs
from truestep.pipelines.settings.subjects import OWN, by_subject
from truestep.recipes.catalog import RECIPES
from truestep.recipes.command import main

from helpers import read_rows


def test_the_study_is_valid_with_the_scenario(capsys):
    main(["copy", "scenario", "meet.py"]), main(["copy", "study", "study.yaml"])
    main(["grid", "study.yaml", "--dry-run"])
    assert "12 to start" in capsys.readouterr().out


def test_the_loss_learns(no_export):
    main(["copy", "loss", "mine.py"])
    main(["mine.py", "--total-frames", "2048", "--eval-episodes", "0", "--run-dir", "run"])
    first, last = read_rows("run")
    assert last["reward/loss"] < first["reward/loss"]


@pytest.mark.slow
def test_the_notebook_runs():
    main(["copy", "notebook", "tour.ipynb"])
    variables = {}
    for cell in json.loads(Path("tour.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), variables)
    first, *_, last = (row["agents/train/return"] for row in variables["rows"])
    assert last > first


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_setting_has_a_subject_and_its_default_can_be_typed(recipe):
    settings = RECIPES[recipe]
    assert OWN not in by_subject(settings.model_fields)
    usual = settings(preset=False)
    flags = [word for name, value in usual for word in (f"--{name}", *shlex.split(as_typed(value)))]
    assert parse_runs(recipe, settings, flags) == [usual]


def test_help_begins_with_the_common_settings(capsys):
    with pytest.raises(SystemExit):
        main(["qmix", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert text.index("common: --env") < text.index("updates: --minibatch-size")
    assert "[64 64]" in text
    assert "['{kind: linear," in text
