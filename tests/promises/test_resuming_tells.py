"""A resumed run is the unbroken one, or it says what was not restored."""

import collections
import random
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import wrappers
from tensordict import TensorDict
from torch import nn

from truestep.components import Every, SetupError, Stepper
from truestep.components.envs.gymnasium.factory import make_gym_env
from truestep.pipelines import evaluate, resume
from truestep.recipes import a2c, ddpg, ippo, mappo, ppo, ppo_inverse_dynamics, sac, td3

import odd_envs
import scenarios
import toys
from helpers import (
    SMALL_OFF_POLICY,
    SMALL_ON_POLICY,
    SMALL_PPO,
    SMALL_VMAS,
    MeanProduct,
    assert_same_run,
    quick_only,
    read_rows,
    rows,
    start,
    take,
    weights,
)


def notices(caplog):
    return [text for text in caplog.messages if "not restored" in text or "starts fresh" in text]


def test_gymnasium_s_reward_normaliser_resumes_exactly(caplog, no_export):
    def build(config):
        return ppo.build(config, env=lambda: wrappers.NormalizeReward(make_gym_env("CartPole-v1")))

    for name, frames in (("whole", 512), ("broken", 256)):
        build(ppo.Config(**SMALL_PPO, total_frames=frames, run_dir=name)).run()
    resume("broken", build=build, total_frames=512).run()
    assert read_rows("broken") == read_rows("whole")
    assert notices(caplog) == []


def tighten(pipeline):
    stepper = pipeline.learner.stepper
    stepper.schedule(stepper, "max_grad_norm", lambda n: 1 / (1 + n), clock="iterations")


def reweigh(pipeline):
    next(iter(pipeline.learner.stepper.terms.values())).weight = 0.5


def freeze(pipeline):
    pipeline.learner.actor.encoder.requires_grad_(False)


def shorten(pipeline):
    pipeline.learner.stages[0].gae_lambda = 0.5


@pytest.mark.parametrize(
    ("edit", "name"),
    [
        (shorten, "gae_lambda"),
        (tighten, "max_grad_norm"),
        (reweigh, "ppo.weight"),
        (freeze, "frozen"),
    ],
)
@pytest.mark.slow
def test_a_change_made_after_build_is_missed_unless_it_is_made_again(edit, name, caplog, no_export):
    for folder, iterations in (("whole", 6), ("again", 3), ("forgotten", 3)):
        with closing(start(folder)) as pipeline:
            edit(pipeline)
            take(pipeline, iterations)
    again = resume("again")
    edit(again)
    again.run()
    assert notices(caplog) == []
    assert_same_run("whole", "again")
    resume("forgotten").run()
    (notice,) = notices(caplog)
    assert name in notice


class Annealed(nn.Module):
    """Keeps a counter where no `state_dict` sees it."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.calls = encoder, 0

    def forward(self, batch):
        self.calls += 1
        return TensorDict(loss=self.encoder(batch["observation"]).square().mean() / self.calls)


def test_a_counter_in_a_user_s_loss_is_named(caplog, no_export):
    def build(config):
        return ppo.build(config, extra_losses=lambda actor: {"own": Annealed(actor.encoder)})

    build(ppo.Config(**SMALL_PPO, total_frames=64, run_dir="run")).run()
    resume("run", build=build, total_frames=128).run()
    (notice,) = notices(caplog)
    assert "Annealed" in notice and ".calls" in notice


class Keeps:
    def __init__(self):
        self.visits, self.chance = collections.Counter(), random.Random(0)
        self.generator, self.unchanged = torch.Generator().manual_seed(0), [1, 2]

    def on_update(self):
        self.visits[self.chance.random() < 2] += 1
        torch.rand(1, generator=self.generator)


def test_the_containers_and_generators_behind_a_method_are_named(caplog, no_export):
    def build(config):
        pipeline = ppo.build(config)
        pipeline.learner.stepper.add_hook("own", Keeps().on_update)
        return pipeline

    build(ppo.Config(**SMALL_PPO, total_frames=64, run_dir="run")).run()
    resume("run", build=build, total_frames=128).run()
    (notice,) = notices(caplog)
    assert ": hook own.visits, hook own.chance, hook own.generator." in notice


def test_a_container_that_an_env_s_state_dict_forgets_is_named(caplog, no_export):
    class Forgets(toys.SavedDrift):
        def step(self, action):
            vars(self).setdefault("recent", collections.deque(maxlen=2)).append(action)
            return super().step(action)

    def build(config):
        return ppo.build(config, env=Forgets)

    build(ppo.Config(**SMALL_PPO, total_frames=64, run_dir="run")).run()
    resume("run", build=build).close()
    assert "Forgets.recent" in notices(caplog)[0]


@pytest.mark.parametrize("make_generator", [random.Random, np.random.default_rng])
def test_an_env_s_own_generator_repeats_in_training_and_in_evaluation(make_generator):
    class Private(toys.Counter):
        def __init__(self):
            super().__init__(length=1)
            self.chance = make_generator()

        def reset(self, **options):
            self.prize = self.chance.random()
            return super().reset(**options)[0] + np.float32(self.prize), {}

        def step(self, action):
            return super().step(action)[0], self.prize, True, False, {}

    config = ppo.Config(**SMALL_PPO | {"eval_episodes": 2, "eval_every": 1})
    first, second = (take(ppo.build(config, env=Private), 3) for _ in range(2))
    assert [row["train/return"] for row in first] == [row["train/return"] for row in second]
    assert len({row["eval/return"] for row in first + second}) == 1


def test_an_evaluation_does_not_depend_on_the_ones_before_it():
    def make_env():
        return wrappers.NormalizeReward(make_gym_env("Pendulum-v1", max_episode_steps=5))

    with closing(ppo.build(ppo.Config(**SMALL_PPO), env=make_env)) as pipeline:
        first, second = (pipeline.evaluate(2)[""].tolist() for _ in range(2))
    assert first == second


def test_a_scheduler_inside_every_is_saved():
    def make():
        loss = MeanProduct()
        stepper = Stepper({"main": loss}, torch.optim.SGD([loss.w], 1.0))
        halving = torch.optim.lr_scheduler.LambdaLR(stepper.optimizers[""], lambda n: 0.5**n)
        stepper.after_update.append(Every(2, halving.step, stepper.clocks))
        return stepper

    first, second = make(), make()
    for _ in range(6):
        first.step(rows(1))
    second.load_state_dict(first.state_dict())
    assert [second.step(rows(1))["lr"] for _ in range(3)] == [0.125, 0.125, 0.0625]


@pytest.mark.slow
def test_a_resumed_run_compiles_the_passes_that_the_unbroken_one_does(monkeypatch, no_export):
    def rounds_differently(graph, *args):
        def run(inputs):
            first, *rest = graph(*inputs)
            return first * (1 + 1e-6) if first.is_floating_point() else first, *rest

        return torch.no_grad()(run)

    monkeypatch.setattr("truestep.components.compile.inductor._compile", rounds_differently)
    settings = {"compile": True, "minibatch_size": 24, "optimizer": "sgd", "max_grad_norm": None}
    for name, iterations in (("whole", 6), ("broken", 3)):
        with closing(start(name, **settings)) as pipeline:
            take(pipeline, iterations)
    resume("broken").run()
    assert_same_run("whole", "broken")


def test_a_copied_project_uses_its_own_files(no_export):
    Path("project").mkdir()
    shutil.copy(toys.__file__, "project/envs.py")
    start("project/run", env="project/envs.py:Counter", total_frames=64).run()
    shutil.copytree("project", "copy")
    file = Path("copy/envs.py")
    file.write_text(file.read_text().replace("length=5, truncate", "length=7, truncate"))
    assert [evaluate(f"{name}/run", 1)[""][0] for name in ("project", "copy")] == [5, 7]


def test_an_outdated_export_is_not_taken_for_the_run_s_policy():
    def build(config):
        return ppo.build(config, encoder=lambda space: nn.Linear(4, 3))

    settings = SMALL_PPO | {"checkpoint_every": 64, "total_frames": 64}
    build(ppo.Config(**settings, run_dir="run")).run()
    assert len(evaluate("run", 1)[""]) == 1
    with closing(resume("run", build=build, total_frames=640)) as extended:
        take(extended, 1)
    with pytest.raises(SetupError, match="given its encoder in Python"):
        evaluate("run", 1)


def test_the_starts_of_evaluation_do_not_depend_on_the_policy():
    starts = []

    class Records(toys.Drift):
        def reset(self, **options):
            result = super().reset(**options)
            self.first = tuple(result[0])
            return result

        def step(self, action):
            if self.count == 0:
                starts.append(self.first)
            # How many numbers an episode draws depends on the actions.
            self.np_random.random(int(abs(action[0]) * 1e6) % 5)
            return super().step(action)

    pipeline, found = ppo.build(ppo.Config(**SMALL_PPO), env=lambda: Records(length=25)), []
    for _ in range(3):
        take(pipeline, 1)
        starts.clear()
        pipeline.evaluate(6)
        found.append(list(starts))
    assert len(set(found[0])) == 8
    assert found[0] == found[1] == found[2]


class Noisy(wrappers.TransformReward):
    def __init__(self, env):
        super().__init__(env, lambda reward: reward + np.random.normal())


WRAPPERS = [
    wrappers.NormalizeReward,
    lambda env: wrappers.RecordEpisodeStatistics(env, stats_key="timed"),
    wrappers.TimeAwareObservation,
    lambda env: wrappers.StickyAction(env, 0.3),
    lambda env: wrappers.DelayObservation(env, 2),
    odd_envs.Ticker,
    odd_envs.OwnTotal,
    Noisy,
]


def random_run(rng):
    """A recipe, its settings and its `build`."""
    recipe = rng.choice([ppo, ppo_inverse_dynamics, a2c, mappo, ippo, sac, td3, ddpg])
    is_team, is_off_policy = recipe in (mappo, ippo), recipe in (sac, td3, ddpg)
    settings = {
        "seed": rng.randrange(100),
        "num_envs": rng.choice([1, 2, 4]),
        "max_episode_steps": rng.choice([5, 11, 50]),
        "micro_batch_size": rng.choice([None, 7]),
        "accumulate": rng.choice([1, 2]),
        "optimizer": rng.choice(["adam", "rmsprop", "sgd"]),
        "lr": rng.choice([1e-3, {"kind": "cosine", "start": 1e-2, "end": 0}]),
        "normalize_observations": rng.random() < 0.5,
        "eval_episodes": rng.choice([0, 2]),
        "checkpoint_every": 1,
    }
    if is_off_policy:
        sizes = {"total_frames": 80, "n_step": rng.choice([1, 3]), "buffer_size": 50}
        settings = SMALL_OFF_POLICY | sizes | {"updates_per_frame": 0.15} | settings
    else:
        small = SMALL_VMAS if is_team else SMALL_ON_POLICY if recipe is a2c else SMALL_PPO
        settings = (
            small | {"frames_per_batch": 16, "minibatch_size": 8, "total_frames": 64} | settings
        )
    parts = {}
    if is_team:
        dropping = {"env": scenarios.path("Gather"), "env_kwargs": {"drop_at": 3}}
        settings |= rng.choice([dropping, {"env": "balance"}, {"env": "simple_spread"}])
    else:
        base = rng.choice(["Pendulum-v1", toys.Drift, toys.SavedDrift])
        layers = rng.sample(WRAPPERS, rng.randrange(3))
        settings["frame_stack"] = rng.choice([None, 2])

        def make_env():
            env = make_gym_env(base, max_episode_steps=50)
            for layer in layers:
                env = layer(env)
            return env

        parts["env"] = make_env
    return recipe, settings, lambda config: recipe.build(config, **parts)


@pytest.mark.parametrize("seed", quick_only(range(60), *range(12)))
@pytest.mark.slow
def test_any_resumed_run_is_exact_or_has_said_why_not(seed, caplog, no_export):
    rng = random.Random(seed)
    recipe, settings, build = random_run(rng)
    edit, stop = rng.choice([None, None, None, tighten, reweigh]), rng.randint(1, 3)
    for name, iterations in (("whole", 4), ("broken", stop)):
        with closing(build(recipe.Config(**settings, run_dir=name))) as pipeline:
            if edit:
                edit(pipeline)
            take(pipeline, iterations)
        if name == "whole":
            expected = weights(pipeline)
    caplog.clear()
    resumed = resume("broken", build=build)
    list(resumed)
    broken, whole = (
        [row | {"info/timed/t": 0, "train/final_info/timed/t": 0} for row in read_rows(name)]
        for name in ("broken", "whole")
    )
    is_exact = broken == whole and torch.equal(weights(resumed), expected)
    assert is_exact or notices(caplog)
