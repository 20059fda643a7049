"""The presets, and the results that the package ships for them."""

import numpy as np
import pytest

from truestep.pipelines import compare_runs
from truestep.pipelines.experiments.reports.reference import read_references
from truestep.pipelines.settings.files import read_settings
from truestep.recipes import mappo
from truestep.recipes.catalog import RECIPES, REFERENCE, settings_of

from stored_logs import stored

TEAM_RECIPES = [name for name in RECIPES if "teams" in settings_of(name).model_fields]
OF_THE_TASK = {
    "env",
    "env_kwargs",
    "max_episode_steps",
    "curriculum",
    "played_by",
    "inactive_rewards",
    "continuous_actions",
    "groups",
    "teams",
}
GRID = read_settings(REFERENCE / "grid.yaml")


def entries():
    """Each entry of the grid as its method's name and its settings."""
    for entry in GRID["grid"]["run"]:
        given = {name: x for name, x in (GRID | entry).items() if name not in ("grid", "recipe")}
        config = settings_of(entry["recipe"])(**given)
        yield entry.get("label", entry["recipe"]), config.resolved().to_data()


@pytest.mark.parametrize("recipe", TEAM_RECIPES)
def test_no_preset_changes_the_task(recipe):
    presets = read_settings(settings_of(recipe).presets_file)
    assert len(presets) >= 3
    assert not {name for preset in presets.values() for name in preset} & OF_THE_TASK


def test_the_shipped_results_are_those_of_the_grid_with_today_s_presets():
    references = read_references()
    assert len(references) == len(GRID["grid"]["run"])
    for method, settings in entries():
        (own,) = (
            own
            for own in references
            if own.method == method
            and all(own.settings[name] == settings[name] for name in ("env", "env_kwargs"))
        )
        # Only those that it has, so that a new setting does not outdate the results.
        assert own.settings == {name: settings[name] for name in own.settings}, "run the grid again"
        assert own.seeds == GRID["grid"]["seed"]
        assert own.frames[-1] >= settings["total_frames"]


@pytest.mark.parametrize("recipe", ["mappo", "ippo", "maddpg", "masac", "qmix"])
def test_every_preset_for_vmas_has_results(recipe):
    scenarios = filter(str.isidentifier, read_settings(settings_of(recipe).presets_file))
    with_results = {own.settings["env"] for own in read_references() if own.method == recipe}
    assert with_results == set(scenarios)


def test_every_preset_ends_above_the_fixed_player_and_near_its_best():
    references = read_references()
    for own in (own for own in references if not own.is_fixed):
        (fixed,) = (
            other
            for other in references
            if other.is_fixed
            and all(own.settings[name] == other.settings[name] for name in ("env", "env_kwargs"))
        )
        curve, name = np.mean(own.returns, 0), f"{own.method} on {own.settings['env']}"
        assert curve[-1] > np.mean(fixed.returns), name
        assert curve[-1] >= curve.max() - abs(curve.max()) / 10, name


def test_a_run_at_the_defaults_finds_the_shipped_results():
    stored("mappo", [1, 2], every=150_000, keys=["agents/eval/return"])
    assert compare_runs("runs", reference=True).methods == ["mappo", "mappo (reference)", "random"]


def test_a_preset_s_schedule_counts_episodes_in_a_run_that_does():
    rate = mappo.Config(env="balance", total_episodes=500).resolved().lr
    assert (rate.clock, rate(0), rate(250), rate(500)) == ("episodes", 2e-3, 1e-3, 0)
    assert mappo.Config(env="balance", total_episodes=500, total_frames=None).resolved().lr == rate
