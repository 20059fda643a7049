"""Rates of success, which are means over episodes and not over steps."""

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from q_games import TwoStepGame
from torchrl.envs import GymWrapper, RenameTransform, default_info_dict_reader

from truestep.pipelines import compare_runs
from truestep.recipes import mappo, ppo

import scenarios
import toys
from helpers import SMALL_PPO, take

pytestmark = pytest.mark.usefixtures("no_export")


class Lengths(toys.Counter):
    """An episode is won if it is short. Each is drawn anew."""

    def reset(self, *, seed=None, options=None):
        observation, _ = super().reset(seed=seed)
        self.length = int(self.np_random.choice([1, 9]))
        return observation, {"won": np.float32(7)}

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"won": np.float32(self.length == 1)}


def vectorized(mode):
    return lambda num_envs: SyncVectorEnv([Lengths] * num_envs, autoreset_mode=mode)


def through_torchrl():
    env = GymWrapper(Lengths()).set_info_dict_reader(default_info_dict_reader(["won"]))
    return env.append_transform(RenameTransform(["won"], [("info", "won")]))


@pytest.mark.parametrize("env", [Lengths, through_torchrl, *map(vectorized, AutoresetMode)])
def test_the_win_rate_is_the_share_of_episodes_that_were_won(env):
    config = ppo.Config(**SMALL_PPO | {"eval_episodes": 11, "eval_every": 1})
    for row in take(ppo.build(config, env=env), 2):
        for phase in ("train", "eval"):
            # The return is the length, which is 1 for a win and 9 for a loss.
            by_hand = (9 - row[f"{phase}/return"]) / 8
            assert 0 < by_hand < 1
            assert row[f"{phase}/final_info/won"] == pytest.approx(by_hand)


def test_in_vmas_each_world_counts_once_and_compare_reads_the_rate():
    settings = {"env": scenarios.path("Race"), "eval_episodes": 7, "total_frames": 128}
    row = mappo.build(mappo.Config(**SMALL_PPO | settings, run_dir="run")).run()
    for key in ("blue/train", "red/train", "blue/eval", "red/eval"):
        assert row[f"{key}/final_info/won"] == pytest.approx((row[f"{key}/return"] + 1) / 2)
    (scores,) = compare_runs("run", "blue/eval/final_info/won").scores.values()
    assert list(scores.values()) == [pytest.approx(row["blue/eval/final_info/won"])]


def test_worlds_that_end_at_different_steps_count_equally():
    class Timed(scenarios.Gather):
        def info(self, agent):
            return {"time": self.time}

    settings = {"env_kwargs": {"ends": [1, 2, 4, 8]}, "check_scenario": False}
    (row,) = take(mappo.build(mappo.Config(**SMALL_PPO | settings), env=Timed), 1)
    assert row["agents/train/final_info/time"] == 64 / (16 + 8 + 4 + 2)


class KnockOut(TwoStepGame):
    possible_agents = ["loser_0", "winner_0"]  # noqa: RUF012

    def step(self, actions):
        leaves = self.agents.pop(0)
        ended = {agent: agent == leaves for agent in actions}
        infos = {
            agent: {"won": float(ended["winner_0"]), "step": 3 - len(actions)} for agent in actions
        }
        return self.show(), self.for_all(0.0), ended, self.for_all(False), infos


def test_an_agent_that_left_early_reports_its_own_last_step():
    (row,) = take(mappo.build(mappo.Config(**SMALL_PPO), env=KnockOut), 1)
    rates = [
        row[f"{group}/train/final_info/{key}"]
        for group in ("loser", "winner")
        for key in ("won", "step")
    ]
    assert rates == [0, 1, 1, 2]
