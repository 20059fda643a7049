"""What was released keeps working: its names, its recipes, its manual and its stored runs."""

import importlib
import json
import shutil
from pathlib import Path

import pytest
import torch

from truestep.pipelines import evaluate, resume
from truestep.recipes import ppo
from truestep.recipes.command import main

import interface
from helpers import (
    SMALL_OFF_POLICY,
    SMALL_ON_POLICY,
    SMALL_PPO,
    SMALL_VMAS,
    TESTS,
    TRUESTEP,
    flags,
    read_rows,
    run_examples,
    run_process,
    weights,
)

RELEASE = TESTS / "released" / "0cec72c"
INTERFACE = json.loads((RELEASE / "interface.json").read_text())
FORMAT_1 = TESTS / "formats" / "1"


def assert_still_callable(released, present, name):
    """Every call that fitted the released parameters fits the present ones, and means the same."""
    positional = [word for word in released if ":POSITIONAL" in word]
    assert present[: len(positional)] == positional, name
    assert set(released) <= set(present), name
    for added in set(present) - set(released):
        assert "=" in added or ":VAR_" in added, f"{name} requires {added}"


def assert_still_offers(released, present, name):
    if "parameters" in released:
        assert_still_callable(released["parameters"], present["parameters"], name)
    assert set(released.get("settings", ())) <= set(present.get("settings", ())), name
    for member, description in released.get("members", {}).items():
        assert member in present["members"], f"{name}.{member} is gone"
        assert_still_offers(description, present["members"][member], f"{name}.{member}")


def test_every_released_name_signature_and_setting_is_still_there():
    things = {}
    for key in INTERFACE["names"]:
        module, name = key.split(":")
        things[key] = getattr(importlib.import_module(f"truestep.{module}"), name)
    classes = {key.split(":")[1]: thing for key, thing in things.items() if isinstance(thing, type)}
    for key, released in INTERFACE["names"].items():
        assert_still_offers(released, interface.describe(things[key]), key)
        for base in set(released.get("bases", ())) & classes.keys():
            assert issubclass(things[key], classes[base]), f"{key} is no longer a {base}"


def test_every_released_flag_is_still_there():
    for command, released in INTERFACE["flags"].items():
        assert set(released) <= set(interface.flags(command)), command


def test_every_released_attribute_is_still_there():
    objects = interface.attributes()
    for kind, names in INTERFACE["attributes"].items():
        assert [name for name in names if not hasattr(objects[kind][0], name)] == [], kind


@pytest.mark.parametrize(
    ("recipe", "small"),
    [
        ("ppo", SMALL_PPO | {"target_kl": 1e-4}),
        ("ppo_inverse_dynamics", SMALL_PPO),
        ("a2c", SMALL_ON_POLICY),
        ("mappo", SMALL_VMAS | {"env": "simple_tag"}),
        ("ippo", SMALL_VMAS),
        ("sac", SMALL_OFF_POLICY | {"n_step": 2, "updates_per_frame": 0.1}),
        ("td3", SMALL_OFF_POLICY | {"inverse_dynamics_weight": 1, "updates_per_frame": 0.1}),
        ("ddpg", SMALL_OFF_POLICY | {"updates_per_frame": 0.1}),
    ],
)
@pytest.mark.slow
def test_a_released_recipe_trains_and_resumes_like_today_s(recipe, small, no_export):
    main([recipe, *flags(small), "--total-frames=100", "--run-dir=today"])
    frozen = RELEASE / "recipes" / f"{recipe}.py"
    main([str(frozen), *flags(small), "--total-frames=40", "--run-dir=frozen"])
    resumed = resume("frozen", total_frames=100)
    resumed.run()
    assert read_rows("frozen") == read_rows("today")
    with resume("today") as today:
        assert torch.equal(weights(resumed), weights(today))


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(RELEASE.glob("manual/*.md")), ids=lambda page: page.stem)
def test_the_released_manual_s_examples_run(page, request):
    run_examples(page, request)


def stored(name):
    shutil.copytree(FORMAT_1, "runs")
    return Path("runs", name)


def with_its_encoder(config):
    return ppo.build(config, encoder=lambda space: torch.nn.Linear(3, 4))


# resumed.pt has what the release itself gave: the returns, and the weights at 160 frames.
RESUMED = torch.load(FORMAT_1 / "resumed.pt")


@pytest.mark.parametrize("name", RESUMED)
def test_a_stored_run_evaluates_and_resumes_as_it_did_in_its_release(name, caplog, no_export):
    run, expected = stored(name), RESUMED[name]
    for group, returns in evaluate(run, 2).items():
        assert returns.tolist() == pytest.approx(expected["returns"][group], rel=1e-4)
    before = read_rows(run)[:2]
    pipeline = resume(run, build=with_its_encoder if name == "exported" else None, total_frames=160)
    pipeline.run()
    # Another processor may round differently from the one that made the file.
    torch.testing.assert_close(weights(pipeline), expected["weights"], rtol=0, atol=1e-5)
    assert read_rows(run)[:2] == before
    assert [text for text in caplog.messages if not text.startswith("Resuming from")] == []


@pytest.mark.slow
def test_a_half_finished_sweep_goes_on(loopback_only):
    folder = stored("sweep")
    (finished,) = (file.parent for file in folder.glob("trials/*/run/curves.png"))
    before = read_rows(finished)
    options = ["--space=runs/space.yaml", "--trials=3", "--parallel=2", "--no-asha"]
    command = [TRUESTEP, "tune", "ppo", *options, f"--sweep-dir={folder}"]
    result = run_process(*loopback_only, *command, timeout=400)
    assert result.returncode == 0, result.stderr
    table = [line.split() for line in (folder / "trials.txt").read_text().splitlines()[1:]]
    assert [trial[1:3] for trial in table] == [["finished", "640"]] * 3
    assert read_rows(finished) == before
    assert (folder / "best.yaml").exists()
