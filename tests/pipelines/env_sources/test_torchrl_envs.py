"""Training, evaluation, resume and export see a TorchRL environment's transforms alike."""

from contextlib import closing

import gymnasium
import pytest
import torch
import torchrl_envs
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import envs
from torchrl.modules import ProbabilisticActor, TanhNormal
from torchrl_envs import OBSERVATION, Far, path, transformed

from truestep.components import SetupError
from truestep.components.policies.raw_policy import on_raw_observations
from truestep.pipelines import Run, evaluate, load_policy, resume
from truestep.recipes import ppo, sac

from helpers import assert_same_run, take

pytestmark = pytest.mark.filterwarnings("ignore:Support of VecNormV2")

SMALL = {
    **{"num_envs": 2, "frames_per_batch": 14, "minibatch_size": 14, "epochs": 1, "lr": 0.05},
    **{"hidden_sizes": [4], "total_frames": 42, "eval_episodes": 1, "checkpoint_every": 14},
    "normalize_observations": False,
}
KINDS = ["normalized", "running", "stacked", "running_over_a_batch"]


def statistics(pipeline):
    return pipeline.state_dict()["ranks"][0]["transforms"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_exported_policy_earns_the_evaluation_return_in_the_bare_env(kind):
    pipeline = ppo.build(ppo.Config(**SMALL, env=path(kind), run_dir="run"))
    row = pipeline.run()
    policy, env = load_policy("run"), Far()
    env.reset(seed=Run(pipeline.config).seed("evaluation"))  # TorchRL seeds by a reset.
    observation, total = env.reset()[0], 0.0
    for _ in range(5):
        observation, reward, *_ = env.step(policy(observation))
        total += reward
    assert row["eval/return"] == pytest.approx(total, rel=1e-4)
    assert evaluate("run", 1)[""] == pytest.approx([total], rel=1e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_resumed_run_has_the_same_statistics_and_goes_on_exactly(kind, no_export):
    settings = SMALL | {"env": path(kind), "eval_episodes": 0}
    ppo.build(ppo.Config(**settings, run_dir="whole")).run()
    with closing(ppo.build(ppo.Config(**settings, run_dir="broken"))) as broken:
        take(broken, 1)
        before = statistics(broken)
    resumed = resume("broken")
    torch.testing.assert_close(statistics(resumed), before, rtol=0, atol=0)
    resumed.run()
    assert_same_run("whole", "broken")


def test_copies_share_one_mean_of_all_they_saw_which_evaluation_leaves_alone():
    seen, made = [], []

    def make():
        def note(entries):
            if entries["observation"].dim() == 1:  # Otherwise this is the trial of the export.
                seen.append(entries["observation"].clone())
            return entries

        watcher = envs.Transform()
        watcher._call, watcher._reset = note, lambda _, entries: note(entries)
        made.append(envs.VecNormV2(OBSERVATION, decay=1.0))
        return transformed(watcher, made[-1])

    with closing(ppo.build(ppo.Config(**SMALL | {"eval_episodes": 0}), env=make)) as pipeline:
        seen.clear()
        earlier = made[0].loc["observation"].clone(), int(made[0]._count["observation"])
        take(pipeline, 1)
        mean = (earlier[0] * earlier[1] + sum(seen)) / (earlier[1] + len(seen))
        pipeline.evaluate(2)
    assert len(made) == 4
    for norm in made:
        torch.testing.assert_close(norm.loc["observation"], mean)


def test_one_hot_actions_and_a_time_limit_work_and_off_policy_recipes_too(no_export):
    config = ppo.Config(**SMALL, max_episode_steps=4)
    row = ppo.build(config, env=lambda: envs.GymEnv("CartPole-v1")).run()
    assert (row["train/length"], row["eval/return"]) == (4, 4)
    settings = {"warmup_frames": 4, "total_frames": 10, "frames_per_iteration": 10}
    config = sac.Config(**settings, hidden_sizes=[4], eval_episodes=0, env=path("stacked"))
    with closing(sac.build(config)) as pipeline:
        take(pipeline, 1)
        rows = pipeline.learner.buffer[:]
    assert torch.equal(rows["next", "observation"][:, :4], rows["observation"][:, 2:])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (torchrl_envs.Smoothed, "Smoothed cannot be exported: .* depends on earlier steps"),
        (lambda: envs.FrameSkipTransform(2), "FrameSkipTransform cannot be exported"),
    ],
)
def test_a_transform_that_cannot_be_exported_is_named(make, message):
    pipeline = ppo.build(ppo.Config(**SMALL), env=lambda: transformed(make()))
    with closing(pipeline), pytest.raises(SetupError, match=message):
        on_raw_observations(pipeline.policy, pipeline.collector.env.transforms)


@pytest.mark.slow
def test_the_env_and_the_actor_of_torchrl_s_ppo_tutorial_go_in():
    def make_env():
        norm = envs.ObservationNorm(in_keys=OBSERVATION)
        chain = envs.Compose(norm, envs.DoubleToFloat(), envs.StepCounter())
        env = envs.TransformedEnv(envs.GymEnv("InvertedDoublePendulum-v4"), chain)
        norm.init_stats(num_iter=20, reduce_dim=0, cat_dim=0)
        return env

    spec = make_env().action_spec
    network = nn.Sequential(nn.LazyLinear(4), nn.Tanh(), nn.LazyLinear(2), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(network, OBSERVATION, ["loc", "scale"]),
        spec=spec,
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        distribution_kwargs={"low": spec.space.low, "high": spec.space.high},
        return_log_prob=True,
    )
    settings = {name: value for name, value in SMALL.items() if name != "normalize_observations"}
    pipeline = ppo.build(ppo.Config(**settings, run_dir="run"), env=make_env, actor=actor)
    row = pipeline.run()

    policy, env = load_policy("run"), gymnasium.make("InvertedDoublePendulum-v4")
    env.reset(seed=Run(pipeline.config).seed("evaluation"))
    observation, total, over = env.reset()[0], 0.0, False
    while not over:
        observation, reward, over, _, _ = env.step(policy(observation))
        total += reward
    assert row["eval/return"] == pytest.approx(total, rel=1e-4)
