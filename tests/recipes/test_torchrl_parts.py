"""The table of TorchRL's parts in docs/swapping.md, row by row."""

import inspect

import pytest
import torch
from swaps import PAGE, TABLE, swapped
from torch.distributions import Normal, kl_divergence
from torchrl import collectors, data, objectives
from torchrl.data.replay_buffers import Sampler
from torchrl.objectives import value

from truestep.components import SetupError
from truestep.pipelines import evaluate, load_policy, load_run, resume
from truestep.pipelines.stages import through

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
    policy = load_policy(folder)
    acted = policy({group: seen["observation"]})[group] if group else policy(seen["observation"])
    torch.testing.assert_close(acted, seen["action"])


@pytest.mark.parametrize("part", quick_only(having("Exact"), "KLPENPPOLoss", "REDQLoss", "VTrace"))
def test_an_exact_part_splits_exactly(part, float64, no_export):
    if part in ("MultiSyncCollector", "RNDLoss") or TABLE[part].recipe in ("mappo", "ippo"):
        torch.set_default_dtype(torch.float32)  # Workers, RND and VMAS compute in that.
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


def test_v_trace_equals_its_recursion_by_hand(float64):
    pipeline = build("VTrace", normalize_rewards=False, gamma=0.9)
    actor, critic, batch = (
        pipeline.learner.actor,
        pipeline.learner.critic,
        next(iter(pipeline.collector)),
    )
    torch.nn.init.normal_(actor.head.linear.weight)  # So that the batch is off-policy.
    rows = through(pipeline.learner.stages, batch).reshape(batch.shape)
    with torch.no_grad():
        ratio = (
            actor.get_dist(batch).log_prob(batch["action_sample"]) - batch["action_log_prob"]
        ).exp()
        now, then = (critic(x.copy())["state_value"][..., 0] for x in (batch, batch["next"]))
    reward, done, ended = (batch["next", key][..., 0] for key in ("reward", "done", "terminated"))
    assert (ratio < 0.9).any()
    later = 0.0
    for step in reversed(range(batch.shape[1])):
        error = reward[:, step] + 0.9 * then[:, step] * ~ended[:, step] - now[:, step]
        later = ratio[:, step].clamp_max(1) * (error + 0.9 * ~done[:, step] * later)
        torch.testing.assert_close(
            rows["value_target"][:, step, 0], now[:, step] + later, rtol=0, atol=1e-6
        )


def test_the_kl_penalty_adapts_once_for_each_update(no_export):
    pipeline = build("KLPENPPOLoss", lr=0.0, micro_batch_size=5)
    take(pipeline, 1)
    assert pipeline.learner.stepper.terms["ppo"].loss.beta == 0.5**4


def test_the_kl_divergence_is_that_of_torch_s_own_distributions():
    pipeline = build("ClipPPOLoss", env="Pendulum-v1")
    actor, batch = pipeline.learner.actor, next(iter(pipeline.collector))
    torch.nn.init.normal_(actor.head.linear.weight), torch.nn.init.normal_(actor.head.log_std)
    outputs = batch["action_parameters"], actor.head(actor.encoder(batch["observation"]))
    expected = kl_divergence(*(Normal(x[..., 0], x[..., 1].exp()) for x in outputs))
    found = kl_divergence(actor.build_dist_from_params(batch), actor.get_dist(batch))
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
def test_workers_warm_up_follow_the_schedule_and_draw_apart():
    epsilon = {"kind": "piecewise", "points": [[0, 1.0], [399, 1.0], [400, 0.0]]}
    sizes = {"warmup_frames": 200, "total_frames": 600, "frames_per_iteration": 200}
    with build("MultiSyncCollector", lr=0.0, epsilon=epsilon, **sizes) as pipeline:
        take(pipeline, 3)
    rows = pipeline.learner.buffer[:]
    is_greedy = pipeline.learner.actor.act(rows)["action"] == rows["action"]
    assert all(0.35 < part.float().mean() < 0.65 for part in is_greedy[:400].split(200))
    assert is_greedy[404:].all()
    by_env = rows["action"][:200].reshape(50, 4)
    assert not torch.equal(by_env[:, :2], by_env[:, 2:])


@pytest.mark.parametrize("recipe", quick_only(["sac", "ppo"], "sac"))
def test_a_collector_may_step_an_environment_that_is_no_batch(recipe, no_export):
    policy, frames = ("explorer", 1) if recipe == "sac" else ("actor", 64)
    line = f"collector = Collector(GymEnv(config.env), {policy}, frames_per_batch={frames})"
    module, usual = swapped(recipe, line), SMALL_OFF_POLICY if recipe == "sac" else SMALL_ON_POLICY
    settings = usual | {"env": "Pendulum-v1", "num_envs": 1, "total_frames": 40}
    assert module.build(module.Config(**settings)).run()["updates"] == 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "target"),
    [
        ("KLPENPPOLoss", 475),
        ("VTrace", 475),
        ("CrossQLoss", -200),
        ("REDQLoss", -200),
        ("TQCLoss", -200),
    ],
)
def test_a_part_learns_as_well_as_the_bundled_recipe(part, target, no_export):
    row = TABLE[part]
    recipe = swapped(row.recipe, *row.lines)
    settings = (
        {"eval_every": 1000, "hidden_sizes": [64, 64], "lr": 1e-3}
        if target < 0
        else {"eval_every": 5000}
    )
    last = recipe.build(recipe.Config(stop_at_return=target, checkpoint_every=0, **settings)).run()
    assert last["eval/return"] >= target
