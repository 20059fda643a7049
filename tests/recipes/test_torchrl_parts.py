"""The table of TorchRL's parts in docs/swapping.md, row by row."""

import inspect

import pytest
import torch
from swaps import PAGE, TABLE, swapped
from torchrl import collectors, data, objectives
from torchrl.data.replay_buffers import Sampler
from torchrl.objectives import value

from truestep.components import SetupError
from truestep.pipelines import evaluate, load_policy, load_run, resume

from helpers import SMALL_OFF_POLICY, SMALL_ON_POLICY, quick_only, read_rows, take, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*import \\*")
ON_POLICY = ("ppo", "a2c", "mappo", "ippo")


def build(part, **settings):
    row = TABLE[part]
    if "Prioritized" in part:
        try:
            data.PrioritizedSampler(8, 0.6, 0.4)
        except RuntimeError:
            pytest.skip("TorchRL's C++ extension does not load beside this torch")
    recipe = swapped(row.recipe, *row.lines)
    usual = SMALL_ON_POLICY | {"total_frames": 192}
    if row.recipe not in ON_POLICY:
        usual = SMALL_OFF_POLICY | {"num_envs": 4, "total_frames": 60, "updates_per_frame": 0.25}
    usual |= {"max_episode_steps": 7, "compile": False} | ({"env": row.env} if row.env else {})
    if "ppo" in row.recipe:
        usual["epochs"] = 2
    return recipe.build(recipe.Config(**usual | settings))


def having(*results):
    return [part for part, row in TABLE.items() if row.result.startswith(results)]


def test_the_table_has_every_part_of_the_installed_torchrl():
    kinds = {
        objectives: (objectives.LossModule,),
        value: (value.ValueEstimatorBase,),
        collectors: (collectors.BaseCollector,),
        data: (data.Storage, Sampler, data.Writer),
    }
    missing = [
        name
        for module, bases in kinds.items()
        for name, part in vars(module).items()
        if inspect.isclass(part) and issubclass(part, bases) and part not in bases
        if not (inspect.isabstract(part) or name.endswith("Estimate") or f"`{name}`" in PAGE)
    ]
    assert missing == []


@pytest.mark.parametrize("part", quick_only(having("Exact", "Unsplit"), "REDQLoss"))
def test_a_part_trains_evaluates_exports_and_resumes_exactly(part, caplog):
    whole = build(part, run_dir="whole")
    start = weights(whole)
    whole.run()
    assert not torch.equal(weights(whole), start)
    with build(part, run_dir="broken") as broken:
        take(broken, 2)
    resumed = resume("broken")
    resumed.run()
    assert torch.equal(weights(resumed), weights(whole))
    assert read_rows("broken") == read_rows("whole")
    assert "restored" not in caplog.text
    assert_evaluates_and_exports("whole")


def assert_evaluates_and_exports(folder):
    ((group, returns),) = evaluate(folder, 2).items()
    assert len(returns) == 2
    with load_run(folder) as opened:
        steps = opened.collect(1)[0]
    seen = steps[group] if group else steps
    torch.testing.assert_close(load_policy(folder)(seen["observation"]), seen["action"])


@pytest.mark.parametrize("part", quick_only(having("Exact"), "KLPENPPOLoss", "REDQLoss", "VTrace"))
def test_an_exact_part_splits_exactly(part, float64, no_export):
    if "Multi" in part and "Collector" in part:
        torch.set_default_dtype(torch.float32)  # As in its workers.
    whole, split = build(part), build(part, micro_batch_size=13)
    whole.run(), split.run()
    tolerance = 1e-9 if torch.get_default_dtype() == torch.float64 else 1e-4
    torch.testing.assert_close(weights(split), weights(whole), rtol=0, atol=tolerance)


@pytest.mark.parametrize("part", having("Unsplit"))
def test_an_unsplit_part_refuses_to_be_split(part):
    with pytest.raises(SetupError, match=f"{part} .* cannot be split"):
        build(part, accumulate=2)


@pytest.mark.parametrize("part", quick_only(having("Refused"), "SliceSampler", "QMixerLoss"))
def test_a_refused_part_is_named(part):
    with pytest.raises(SetupError, match=part.removeprefix("Storage")):
        build(part)


@pytest.mark.slow
@pytest.mark.parametrize("part", having("Trains"))
def test_a_part_that_cannot_repeat_still_trains(part):
    assert build(part, run_dir="run").run()["updates"] > 0
    assert_evaluates_and_exports("run")
