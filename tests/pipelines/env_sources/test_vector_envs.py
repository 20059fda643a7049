"""A ready-made vector env gives only true transitions, however it resets."""

from contextlib import closing

import gymnasium
import pytest
import torch
from torchrl_envs import Count, counters, path

from truestep.components import SetupError
from truestep.pipelines import evaluate, load_policy, resume
from truestep.recipes import ppo, sac

from helpers import assert_same_run, take

SMALL = {"num_envs": 2, "hidden_sizes": [4], "eval_episodes": 0}
PPO = SMALL | {"frames_per_batch": 24, "minibatch_size": 24, "epochs": 1}
MODES = [
    {"mode": "NEXT_STEP"},
    {"mode": "NEXT_STEP", "opaque": False},
    {"mode": "SAME_STEP"},
    {"mode": "DISABLED"},
]


def start(recipe, options, **settings):
    """The pipeline, and a function that says how many steps its simulators have truly taken."""
    made = []

    def make(num_envs):
        made.append(counters(num_envs, **options))
        return made[-1]

    pipeline = recipe.build(recipe.Config(**settings), env=make)
    return closing(pipeline), lambda: sum(made[0].unwrapped.get_attr("steps_taken"))


@pytest.mark.parametrize("options", MODES, ids=str)
def test_on_policy_only_true_steps_count(options, caplog):
    opened, steps_taken = start(ppo, options, **PPO)
    with opened as pipeline:
        stepper, windows = pipeline.learner.stepper, []
        stepper.add_hook("look", lambda: windows.append(stepper.window[0].clone()))
        rows = take(pipeline, 2)
        assert pipeline.evaluate(4)[""].tolist() == [3, 4, 3, 4]
    learnt = torch.cat(windows)
    assert torch.equal(learnt["next", "observation"], learnt["observation"] + 1)
    counted = learnt[learnt.get(("collector", "mask"), torch.ones(48, dtype=torch.bool))]
    assert rows[-1]["frames"] == len(counted) == steps_taken()
    normalizer = pipeline.learner.actor.encoder.preprocessor.normalizer
    assert normalizer.moments.mean.item() == pytest.approx(counted["observation"].mean().item())
    for row in rows:
        assert 3 < row["train/return"] == row["train/length"] < 4
        logged = {key: value for key, value in row.items() if key.startswith("info/")}
        assert logged == {"info/paid": 1, "info/pair/0": 2, "info/pair/1": 3, "info/more/deep": 4}
    assert caplog.text.count("Left out of the log: info/word.") == 1


@pytest.mark.parametrize("n_step", [1, 2])
@pytest.mark.parametrize("options", MODES, ids=str)
def test_off_policy_only_true_steps_are_stored(options, n_step):
    settings = {"warmup_frames": 99, "frames_per_iteration": 20, "n_step": n_step, "gamma": 1.0}
    opened, steps_taken = start(sac, options, **SMALL, **settings)
    with opened as pipeline:
        frames = take(pipeline, 1)[0]["frames"]
        rows = pipeline.learner.buffer[:]
    assert torch.equal(rows["next", "observation"], rows["observation"] + rows["next", "reward"])
    assert rows["next", "reward"].min() == 1
    assert frames == steps_taken()
    assert 0 <= frames - len(rows) <= 2 * (n_step - 1)


def test_a_native_vector_env_resumes_exactly(no_export):
    settings = PPO | {"env": path("native_cartpole"), "total_frames": 120, "checkpoint_every": 20}
    ppo.build(ppo.Config(**settings, run_dir="whole")).run()
    with closing(ppo.build(ppo.Config(**settings, run_dir="broken"))) as broken:
        take(broken, 2)
    resume("broken").run()
    assert_same_run("whole", "broken")


def test_a_batch_of_a_fixed_size_must_fit_training_but_not_evaluation(no_export):
    def build(config):
        return ppo.build(config, env=lambda: counters(2))

    with pytest.raises(SetupError, match="makes 2 environments, but 4 are needed"):
        build(ppo.Config(**PPO | {"num_envs": 4}))
    with pytest.raises(SetupError, match="frame_stack cannot be applied"):
        build(ppo.Config(**PPO, frame_stack=2))
    build(ppo.Config(**PPO, total_frames=10, run_dir="run")).run()
    assert evaluate("run", 3, build=build)[""].tolist() == [3, 4, 3]


def test_vector_and_nested_info_of_a_single_env_is_logged_or_named(caplog):
    with closing(ppo.build(ppo.Config(**PPO), env=lambda: Count(3))) as pipeline:
        row = take(pipeline, 2)[-1]
    assert (row["info/pair/0"], row["info/pair/1"], row["info/more/deep"]) == (2, 3, 4)
    assert caplog.text.count("Left out of the log: info/word.") == 1


@pytest.mark.slow
def test_a_bare_minigrid_id_trains_resumes_and_exports(caplog):
    settings = PPO | {"env": "MiniGrid-Empty-Random-5x5-v0", "total_frames": 72}
    settings |= {"checkpoint_every": 24, "eval_episodes": 1}
    row = ppo.build(ppo.Config(**settings, run_dir="whole")).run()
    assert "observation['mission'] (a MissionSpace)" in caplog.text
    with closing(ppo.build(ppo.Config(**settings, run_dir="broken"))) as broken:
        take(broken, 1)
    resume("broken").run()
    assert_same_run("whole", "broken")
    env = gymnasium.make(settings["env"])
    assert env.action_space.contains(load_policy("whole")(env.reset(seed=0)[0]))
    assert row["eval/return"] >= 0
