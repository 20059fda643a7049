"""PettingZoo's parallel environments in the multi-agent recipes."""

from contextlib import closing

import numpy as np
import pytest
import torch
from pettingzoo.test import parallel_api_test
from pettingzoo.utils import parallel_to_aec
from pettingzoo.utils.conversions import turn_based_aec_to_parallel
from torchrl.envs import check_env_specs

from truestep.components import EnvError, SetupError
from truestep.components.envs.pettingzoo.envs import PettingZooEnvs
from truestep.components.envs.stacked_frames import StackedFrames
from truestep.pipelines import evaluate
from truestep.pipelines.groups import group_view
from truestep.pipelines.runs.origin import load_recipe
from truestep.recipes import mappo

import pettingzoo_envs
from helpers import weights
from pettingzoo_envs import Doors, Script

SPREAD = "mpe2.simple_spread_v4:parallel_env"


def small(env, **settings):
    sizes = {"num_envs": 2, "frames_per_batch": 14, "minibatch_size": 14, "total_frames": 1000}
    usual = {"hidden_sizes": [8], "epochs": 1, "eval_episodes": 0, "checkpoint_every": 14}
    return mappo.Config(env=env, **sizes | usual | settings)


def first_batch(env, **settings):
    with closing(mappo.build(small(env, **settings))) as pipeline:
        return next(iter(pipeline.collector))


def by_step(batch, *key, steps=4):
    return batch[key][0, :steps].flatten(1).int().tolist()


@pytest.mark.parametrize("mask_in", ["info", "observation"])
def test_our_own_environment_keeps_to_the_parallel_api(mask_in):
    parallel_api_test(Doors(mask_in))


def test_agents_that_join_terminate_and_are_truncated():
    batch = first_batch(pettingzoo_envs.path("Script"))
    assert by_step(batch, "red", "active") == [[1, 1], [0, 1], [0, 0], [0, 0]]
    assert by_step(batch, "next", "red", "reward") == [[1, 1], [0, 2], [0, 0], [0, 0]]
    assert by_step(batch, "next", "red", "observation") == [[11, 12], [0, 22], [0, 0], [0, 0]]
    assert by_step(batch, "blue", "active") == [[0], [1], [1], [1]]
    assert by_step(batch, "next", "blue", "reward") == [[1], [2], [3], [4]]
    assert by_step(batch, "next", "blue", "active") == [[1], [1], [1], [1]]
    assert by_step(batch, "next", "truncated") == [[0], [0], [0], [1]]
    assert not batch["next", "terminated"].any()
    assert batch["red", "observation"][0, 4].tolist() == [[1], [2]]

    red, blue = (group_view(batch, name, state_of=["red", "blue"]) for name in ("red", "blue"))
    assert by_step(red, "next", "done", steps=2) == [[1, 0], [1, 1]]
    assert by_step(red, "next", "terminated", steps=2) == [[1, 0], [1, 0]]
    assert by_step(red, "next", "state", steps=2) == [[0, 12, 13], [0, 22, 23]]
    assert by_step(blue, "next", "done") == [[0], [0], [0], [1]]
    assert not blue["next", "terminated"].any()


def test_a_time_limit_truncates_only_those_who_are_left():
    batch = first_batch(pettingzoo_envs.path("Script"), max_episode_steps=1)
    assert by_step(batch, "next", "red", "terminated", steps=1) == [[1, 0]]
    assert by_step(batch, "next", "red", "truncated", steps=1) == [[0, 1]]
    assert by_step(batch, "next", "red", "active", steps=1) == [[0, 1]]
    assert by_step(batch, "next", "terminated", steps=1) == [[0]]


@pytest.mark.parametrize("mask_in", ["info", "observation"])
def test_masks_and_the_state_are_the_environment_s(mask_in):
    made = []
    envs = PettingZooEnvs(lambda: made.append(Doors(mask_in)) or made[-1])
    seen = envs.restart()
    locked = [np.arange(4) != made[0].locked.get(agent) for agent in made[0].possible_agents]
    assert seen["walker"]["action_mask"][0].tolist() == np.stack(locked).tolist()
    assert seen["state"][0].tolist() == made[0].state().tolist()
    assert envs.groups["walker"].state.shape == (15,)
    envs.close()
    plain = PettingZooEnvs(Doors, action_masks=False, state=False).groups["walker"]
    assert not plain.masked
    assert plain.state is None


@pytest.mark.parametrize("frames", [1, 2])
def test_the_specs_fit_what_torchrl_gets(frames):
    envs = PettingZooEnvs(Script, 2)
    check_env_specs(StackedFrames(envs, frames) if frames > 1 else envs)


def test_the_critic_reads_the_state_and_info_is_averaged_over_agents_that_acted():
    pipeline = mappo.build(small(pettingzoo_envs.path("Doors")))
    assert pipeline.learner.critic.encoder.preprocessor.input_space.shape == (15,)
    pipeline.close()
    row = next(mappo.build(small(pettingzoo_envs.path("Script"), frames_per_batch=8)))
    assert row["red/info/time"] == pytest.approx((1 + 1 + 2) / 3)
    assert (row["red/train/return"], row["blue/train/return"]) == (2, 10)


def test_an_agent_s_first_observation_fills_its_stack():
    batch = first_batch(pettingzoo_envs.path("Script"), frame_stack=3)
    stacks = by_step(batch, "next", "blue", "observation")
    assert stacks == [[13, 13, 13], [13, 13, 23], [13, 23, 33], [23, 33, 43]]
    assert by_step(batch, "next", "red", "observation")[1][3:] == [2, 12, 22]
    assert by_step(batch, "red", "observation", steps=5)[4] == [1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (SPREAD, {"env_kwargs": {"max_cycles": 5}, "frame_stack": 2}),
        (pettingzoo_envs.path("SavedDoors"), {}),
        (pettingzoo_envs.path("Doors"), {"replay_episodes": True}),
        pytest.param(
            pettingzoo_envs.path("SavedDoors"), {"env_workers": True}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_resumed_run_is_exact(env, settings, caplog):
    whole, second = (mappo.build(small(env, **settings)) for _ in range(2))
    with closing(whole), closing(second):
        next(whole)
        second.load_state_dict(whole.state_dict())
        next(second), next(whole)
        assert torch.equal(weights(second), weights(whole))
    assert "not restored" not in caplog.text


@pytest.mark.parametrize(
    ("name", "message"),
    [("Doors", "replay_episodes is off"), ("ForgetfulDoors", "ForgetfulDoors.time (not in its")],
)
def test_a_resume_says_what_it_cannot_restore(name, message, caplog):
    half, second = (mappo.build(small(pettingzoo_envs.path(name))) for _ in range(2))
    next(half)
    second.load_state_dict(half.state_dict())
    assert message in caplog.text


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("mpe2.simple_spread_v4:env", "is turn-based"),
        (lambda: turn_based_aec_to_parallel(_turns()), "is turn-based"),
        ("mpe2.simple_spread_v4:paralel_env", "did you mean 'parallel_env'"),
        ("mpe2.simple_spread_v1:parallel_env", "no module .* mean 'mpe2.simple_spread_v.'"),
        ("mpe2.simple_spread_v4", "package.module:name"),
        ("gymnasium.envs.classic_control:CartPoleEnv", "is a Gymnasium environment, but"),
        (lambda: {}, "gave a builtins.dict"),
        (lambda env=Doors(): env, "already in use"),  # noqa: B008
    ],
)
def test_what_is_no_parallel_environment_is_refused(env, message):
    with pytest.raises(SetupError, match=message):
        mappo.build(small(env)) if isinstance(env, str) else mappo.build(small("x"), env=env)


def _turns():
    return parallel_to_aec(Doors())


def _stay(env, result):
    env.agents = ["red_0", *env.agents]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda env, result: result[0].pop("red_1"), "red_1 has no observation"),
        (lambda env, result: result[0].update(red_1=np.zeros(2)), r"red_1's .* shape \(2,\)"),
        (lambda env, result: result[1].pop("red_0"), "red_0's reward must be one number"),
        (lambda env, result: result[1].update(red_0=np.nan), "red_0's reward is nan"),
        (lambda env, result: env.agents.append("green"), "green is not among possible_agents"),
        (lambda env, result: result[4]["red_1"].update(action_mask=[1] * 3), "reset gave none"),
        (_stay, "red_0 has ended, but is still in"),
    ],
)
def test_a_broken_rule_of_the_api_is_named(spoil, message):
    class Spoilt(Script):
        def step(self, actions):
            result = super().step(actions)
            spoil(self, result)
            return result

    with pytest.raises(EnvError, match=message):
        PettingZooEnvs(Spoilt).rollout(1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mappo", "qmix"])
def test_doors_is_solved_and_can_be_filmed(name, tmp_path, no_export):
    recipe = load_recipe(name)
    own = {"frames_per_batch": 400, "minibatch_size": 100, "lr": 3e-3} if recipe is mappo else {}
    config = recipe.Config(
        env=pettingzoo_envs.path("Doors"), num_envs=8, total_frames=4000, eval_episodes=0, **own
    )
    recipe.build(config.replace(run_dir=tmp_path / "run")).run()
    returns = evaluate(tmp_path / "run", 40, video=tmp_path / "doors.gif")
    assert returns["walker"] == pytest.approx([2.0] * 40)
    assert (tmp_path / "doors.gif").exists()
