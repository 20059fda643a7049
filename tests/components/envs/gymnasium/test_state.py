"""Restored Gymnasium environments against the very ones that were saved, which never stopped."""

import collections
import copy
import itertools
import pickle
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

from truestep.components import GymEnvs
from truestep.components.envs.batched import NotRestored
from truestep.components.envs.gymnasium.factory import make_gym_env

import odd_envs
from odd_envs import SavedWalk, Walk, play, resumed, stored

SIMULATORS = {
    "replay": lambda: gymnasium.make("Pendulum-v1", max_episode_steps=9),
    "state_dict": lambda: wrappers.TimeLimit(SavedWalk(), 5),
}
WRAPPERS = {
    "NormalizeReward": wrappers.NormalizeReward,
    "NormalizeObservation": wrappers.NormalizeObservation,
    "FrameStackObservation": partial(wrappers.FrameStackObservation, stack_size=3),
    "StickyAction": partial(wrappers.StickyAction, repeat_action_probability=0.7),
    "DelayObservation": partial(wrappers.DelayObservation, delay=2),
    "TimeAwareObservation": wrappers.TimeAwareObservation,
    "MaxAndSkipObservation": partial(wrappers.MaxAndSkipObservation, skip=2),
    "twice": lambda env: wrappers.NormalizeReward(wrappers.NormalizeReward(env)),
    "RecordEpisodeStatistics": wrappers.RecordEpisodeStatistics,
    "RescaleAction": partial(wrappers.RescaleAction, min_action=0, max_action=1),
    "Hoarder": odd_envs.Hoarder,
    "OwnTotal": odd_envs.OwnTotal,
}


def two(make_env, **options):
    return partial(GymEnvs, make_env, 2, **options)


@pytest.mark.parametrize("before", [2, 23])
@pytest.mark.parametrize("simulator", SIMULATORS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.slow
def test_wrappers_resume_exactly(wrapper, simulator, before):
    make = two(lambda: WRAPPERS[wrapper](SIMULATORS[simulator]()))
    assert resumed(make, before, 15) == (True, [])
    assert [odd_envs.Level(bonus) for bonus in (1, 2, 4)] == odd_envs.LEVELS


def test_restored_envs_can_be_saved_and_restored_again():
    make = two(lambda: odd_envs.Hoarder(SIMULATORS["replay"]()))
    whole, broken = make(), make()
    whole.restart()
    broken.restart()
    for part in range(5):
        assert play(broken, 13, part) == play(whole, 13, part)
        state, broken = stored(broken.save_simulators()), make()
        broken.restore_simulators(state)


def test_episode_statistics_count_the_whole_episode():
    make = two(lambda: wrappers.RecordEpisodeStatistics(SavedWalk()))
    first, second = make(), make()
    first.restart()
    play(first, 4)
    second.restore_simulators(stored(first.save_simulators()))
    play(second, 3)
    assert second.pop_info()["info/episode/l"] == (14, 2)


def test_what_a_wrapper_did_to_the_simulator_in_earlier_episodes_comes_back():
    make = two(lambda: odd_envs.Curriculum(gymnasium.make("CartPole-v1", max_episode_steps=6)))
    assert resumed(make, 20) == (True, [])


def test_a_replayed_env_keeps_what_its_open_episode_does_not_show():
    class Ages(Walk):
        age = 0

        def step(self, action):
            self.age += 1
            observation, reward, *rest = super().step(action)
            return observation, reward + (self.age > 20), *rest

    assert resumed(two(Ages, replay_episodes=True), 17) == (True, [])


@pytest.mark.parametrize(
    ("leak", "cause"), [("reward", "another reward"), ("mask", "observation or mask")]
)
def test_a_replay_compares_all_that_was_returned(leak, cause):
    with pytest.raises(NotRestored, match=cause):
        resumed(two(leaking(leak), replay_episodes=True), 3)


def test_info_that_differs_in_a_replay_is_named_and_the_episode_goes_on():
    exact, (notice,) = resumed(two(leaking("info"), replay_episodes=True), 3)
    assert exact and "info" in notice


def leaking(leak):
    """An env whose first step shows whether it belongs to the first two that were made."""
    made = itertools.count()

    class Leaks(Walk):
        action_space = spaces.Discrete(2)

        def reset(self, **options):
            return super().reset(**options)[0], {"action_mask": [1, 1]}

        def step(self, action):
            observation, reward, *flags, _ = super().step(action)
            shown = {leak: int(self.count == 1 and next(made) < 2)}
            info = {"action_mask": [1, shown.get("mask", 1)], "x": {"y": shown.get("info", 0)}}
            return observation, reward + shown.get("reward", 0), *flags, info

    return Leaks


def test_what_the_walk_cannot_reach_is_named():
    assert resumed(two(lambda: odd_envs.Ticker(SavedWalk())), 9) == (
        False,
        ["Ticker.ticks (count)"],
    )
    with pytest.raises(NotRestored, match=r"another reward.*Ticker\.ticks"):
        resumed(two(lambda: odd_envs.Ticker(SIMULATORS["replay"]())), 12)


def test_what_a_state_dict_forgets_is_named():
    class Forgets(SavedWalk):
        def load_state_dict(self, state):
            self.position = state["position"]

    assert resumed(two(Forgets), 3) == (False, ["Forgets.count (not in its state_dict)"])


def test_a_renamed_key_is_a_reason_and_no_traceback():
    class Renamed(SavedWalk):
        def load_state_dict(self, state):
            self.position = state["place"]

    with pytest.raises(NotRestored, match=r"Renamed\.load_state_dict raised KeyError: 'place'"):
        resumed(two(Renamed), 3)


def test_a_normaliser_keeps_its_statistics_where_episodes_begin_afresh():
    made = []

    def make_env():
        made.append(wrappers.NormalizeObservation(Walk()))
        return made[-1]

    first, second = GymEnvs(make_env), GymEnvs(make_env)
    first.restart()
    play(first, 10)
    with pytest.raises(NotRestored, match="replay_episodes is off"):
        second.restore_simulators(stored(first.save_simulators()))
    assert made[1].obs_rms.mean.tolist() == made[0].obs_rms.mean.tolist()


def test_other_wrappers_than_were_saved_are_a_reason():
    wrapped = two(lambda: wrappers.NormalizeReward(SavedWalk()))
    with pytest.raises(NotRestored, match="but is now NormalizeReward around SavedWalk"):
        resumed(two(SavedWalk), 3, make_again=wrapped)


def test_nested_actions_are_replayed():
    class Nested(Walk):
        action_space = spaces.Dict(
            push=spaces.Box(-1, 1, (2,)), gear=spaces.Tuple([spaces.Discrete(3, start=1)])
        )

        def step(self, action):
            return super().step(action["push"] * action["gear"][0])

    assert resumed(two(Nested, replay_episodes=True), 10) == (True, [])


def test_the_number_of_arrays_in_a_state_does_not_grow_with_envs_or_steps():
    envs = GymEnvs(lambda: make_gym_env("Pendulum-v1"), 10)
    envs.restart()
    play(envs, 20)
    assert sum(map(odd_envs.is_array, odd_envs.contents(envs.save_simulators()))) == 1


def test_a_large_array_that_never_changes_is_checked_and_not_saved():
    class Lookup(gymnasium.Wrapper):
        def __init__(self, fill):
            super().__init__(SavedWalk())
            self.table = np.full(200_000, fill)

    ones, twos = (two(partial(Lookup, fill)) for fill in (1.0, 2.0))
    assert len(pickle.dumps(ones().save_simulators())) < 20_000
    assert resumed(ones, 3) == (True, [])
    assert resumed(ones, 3, make_again=twos)[1] == ["Lookup.table (ndarray)"]


def test_a_container_of_the_wrapper_s_class_is_restored():
    def make():
        class Shares(gymnasium.RewardWrapper):
            rewards = collections.deque()  # noqa: RUF012

            def reward(self, reward):
                self.rewards.append(reward)
                return sum(self.rewards)

        return GymEnvs(lambda: Shares(SavedWalk()), 2)

    assert resumed(make, 9) == (True, [])


def test_states_of_format_1_are_restored():
    plain = gymnasium.make("CartPole-v1")
    plain.reset(seed=5)
    observation = [plain.step(action)[0] for action in (0, 1)][-1]
    episode = {"steps": 2, "seed": 5, "random": None, "observation": observation}
    episode["actions"] = [np.int64(0), np.int64(1)]
    envs = GymEnvs(lambda: make_gym_env("CartPole-v1"))
    envs.restore_simulators({"episodes": [episode], "observations": {}, "steps": 2})
    action = envs.full_action_spec.zero()
    assert envs.advance(action)["observation"][0].tolist() == plain.step(0)[0].tolist()

    random = np.random.default_rng(3)
    episode = {"steps": 4, "random": random.bit_generator.state, "wrappers": [4, None]}
    episode["own"] = {"position": np.ones(2), "count": 0}
    envs = GymEnvs(SIMULATORS["state_dict"])
    envs.restore_simulators({"episodes": [episode], "observations": {}, "steps": 4})
    result = envs.advance(envs.full_action_spec.zero())
    assert result["observation"][0].tolist() == pytest.approx(1 + random.normal(size=2))
    assert result["truncated"].item()


def first_steps(envs):
    return [envs.restart()["observation"].tolist(), *play(envs, 9)]


def check_chance(env, **options):
    make = two(partial(env, options.get("workers", False)), **options)
    first = make()
    try:
        start = first_steps(first)
        state = stored(first.save_simulators())
        expected = play(first, 9, seed=1)
        first.set_seed(0, static_seed=True)
        assert first_steps(first) == start
    finally:
        first.close()
    one, other = np.array(start[0])
    assert ((one != other) | (one == 0)).all()

    second = make()
    try:
        assert first_steps(second) == start
        second.set_seed(8)
        assert first_steps(second) != start
        second.restore_simulators(copy.deepcopy(state))
        assert play(second, 9, seed=1) == expected
        assert second.unrestored == []
    finally:
        second.close()


def test_the_generators_of_spaces_are_seeded_and_restored():
    check_chance(odd_envs.SavedChancy)
    check_chance(odd_envs.Chancy, replay_episodes=True)


def test_a_draw_that_no_seed_can_reach_is_named(caplog):
    class Maze(odd_envs.Walk):
        def __init__(self):
            self.walls = np.random.default_rng()
            self.layout = self.walls.random(4)

    GymEnvs(Maze).close()
    assert "walls drew before it was seeded" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("env", [odd_envs.SavedChancy, odd_envs.Chancy])
def test_all_chance_in_workers_is_seeded_and_restored(env):
    check_chance(env, workers=True, replay_episodes=True)
