"""Making Gymnasium environments: their faults, stacks of frames, and Atari."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers

from truestep.components import EnvError, GymEnvs, Preprocessor, SetupError
from truestep.components.envs.gymnasium.factory import make_gym_env

import odd_envs
import toys
from odd_envs import play


@pytest.mark.parametrize(
    ("where", "workers", "message"),
    [
        ("making", False, r"Arm \(copy 0\): making it called sys.exit"),
        ("reset", False, r"Arm \(copy 0\), step 0: reset called sys.exit"),
        ("step", False, r"Arm \(copy 0\), step 1: step called sys.exit\(0\)"),
        ("step", True, r"Arm \(copy 0\), step 1: step called sys.exit\(0\)"),
        ("worker", True, "Arm: a worker process died while making it"),
    ],
)
@pytest.mark.slow
def test_an_env_that_exits_is_an_error(where, workers, message):
    envs = None
    with pytest.raises(EnvError, match=message):
        envs = GymEnvs(partial(odd_envs.Quits, where), name="Arm", workers=workers)
        play(envs, 1)
    if envs is not None:
        envs.close()


def huge(reward=0.0, observation=0.0, dtype=np.float64):
    class Huge(odd_envs.Walk):
        observation_space = spaces.Box(-np.inf, np.inf, (2,), dtype)

        def step(self, action):
            return np.array([0, observation]), reward, False, False, {}

    return GymEnvs(Huge)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "values", [{"reward": 1e39}, {"observation": -1e39}, {"observation": 1e39, "dtype": np.float32}]
)
def test_a_number_that_would_be_stored_as_infinity_is_an_error(values):
    with pytest.raises(EnvError, match=f"{next(iter(values))}.*too large for (the )?float32"):
        play(huge(**values), 1)


def test_in_float64_it_is_not(float64):
    assert play(huge(1e39, 1e39), 1)[0]["reward"] == [[1e39]]


@pytest.mark.parametrize("nested", [False, True])
def test_stacked_choices_stay_one_hot(nested):
    space = spaces.MultiDiscrete([5, 5], start=[0, 1])
    if nested:
        space = spaces.Dict(a=spaces.Tuple([space]))
    envs = GymEnvs(lambda: make_gym_env(lambda: toys.Sampler(space, space), frame_stack=2))
    envs.restart()
    observation = envs.advance(envs.full_action_spec.rand())["observation"]
    values = observation["a"]["0"] if nested else observation
    expected = torch.nn.functional.one_hot(values - torch.tensor([0, 1]), 5).reshape(1, 20)
    assert Preprocessor(envs.spaces.observation)(observation).tolist() == expected.tolist()


def test_stacks_of_format_1_are_plain_numbers():
    space = spaces.MultiDiscrete([5, 5])
    env = make_gym_env(lambda: toys.Sampler(space, space), frame_stack=2, one_hot_stacks=False)
    assert Preprocessor(env.observation_space).space.shape == (4,)


def test_an_atari_game_is_preprocessed_however_its_name_is_spelt():
    env = make_gym_env("ale_py:ALE/Pong-v5", max_episode_steps=3)
    raw = gymnasium.make("ALE/Pong-v5", frameskip=1)
    usual = wrappers.FrameStackObservation(wrappers.AtariPreprocessing(raw), 4)
    assert np.array_equal(env.reset(seed=1)[0], usual.reset(seed=1)[0])
    for step in range(3):
        observation, _, _, truncated, _ = env.step(2)
        assert np.array_equal(observation, usual.step(2)[0])
        assert truncated == (step == 2)
    as_before = make_gym_env("ale_py:ALE/Pong-v5", atari_by_name=True)
    assert as_before.observation_space.shape == (210, 160, 3)


def test_a_game_without_a_no_op_is_played():
    envs = GymEnvs(lambda: make_gym_env("ALE/Backgammon-v5", atari={"screen_size": [32, 40]}))
    assert envs.restart()["observation"].shape == (1, 4, 40, 32)
    play(envs, 2)


def test_a_lost_life_ends_the_episode_but_not_the_game():
    env = make_gym_env("ALE/Breakout-v5", atari={"terminal_on_life_loss": True})
    env.reset(seed=0)
    lives = []
    while len(lives) < 6:
        if env.step(1)[2]:  # Serve, and never move.
            left = env.unwrapped.ale.lives()
            env.reset()
            lives.append((left, env.unwrapped.ale.lives()))
    assert lives == [(4, 4), (3, 3), (2, 2), (1, 1), (0, 5), (4, 4)]


@pytest.mark.parametrize(
    ("env", "atari", "message"),
    [
        ("CartPole-v1", {}, "atari is for an Atari game"),
        ("ALE/Pong-v5", {"frameskip": 2}, "did you mean 'frame_skip'"),
        ("ALE/Pong-v5", {"frame_skip": 0}, "atari.frame_skip must be a whole number from 1"),
        ("ALE/Pong-v5", {"scale_obs": "no"}, "atari.scale_obs must be true or false"),
        ("ALE/Backgammon-v5", {"noop_max": 3}, "no no-op action"),
    ],
)
def test_wrong_atari_options_are_named(env, atari, message):
    with pytest.raises(SetupError, match=message):
        make_gym_env(env, atari=atari)
