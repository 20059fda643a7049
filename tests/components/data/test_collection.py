import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl.collectors import Collector
from torchrl.envs import check_env_specs

from truestep.components import (
    Actor,
    Encoder,
    EnvError,
    GroupPolicy,
    GymEnvs,
    LeanCollector,
    Preprocessor,
    SetupError,
    VmasWorlds,
)
from truestep.components.envs.gymnasium.factory import make_gym_env
from truestep.components.networks.encoder import default_network

import scenarios
import toys


def policy_for(envs):
    actors = {
        name: Actor(Encoder(Preprocessor(s.observation), default_network([8]), agents=s.agents), s)
        for name, s in envs.groups.items()
    }
    return actors.get("") or GroupPolicy(actors)


def test_every_stored_row_has_its_true_successor():
    lengths = iter([3, 5])
    envs = GymEnvs(lambda: toys.Counter(next(lengths)), 2)
    collector = LeanCollector(envs, policy_for(envs), 14)
    batch = torch.cat([collector.rollout(), collector.rollout()], 1)
    assert batch["observation"][..., 0].tolist() == [[t % n for t in range(14)] for n in (3, 5)]
    assert torch.equal(batch["next", "observation"], batch["observation"] + 1)


MIXED = spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.Tuple([spaces.Discrete(3, start=1)]))
ENVS = {
    "CartPole": lambda: GymEnvs(lambda: make_gym_env("CartPole-v1"), 3),
    "Pendulum": lambda: GymEnvs(lambda: make_gym_env("Pendulum-v1", None, 7), 3),
    "masked": lambda: GymEnvs(toys.Masked, 3),
    "nested": lambda: GymEnvs(
        lambda: make_gym_env(lambda: toys.Sampler(MIXED.__class__(MIXED.spaces), MIXED), None, 4), 1
    ),
    "simple_tag": lambda: VmasWorlds("simple_tag", 3, max_episode_steps=7),
    "ragged worlds": lambda: VmasWorlds(
        scenarios.Gather, 3, scenario_kwargs={"ends": [3, 5, 4], "drop_at": 2}
    ),
}


@pytest.mark.parametrize("name", ENVS)
def test_lean_batches_equal_the_stock_collector_s(name):
    envs = ENVS[name]()
    policy, frames = policy_for(envs), 30 * envs.batch_size[0]
    batches = []
    for make in (
        LeanCollector,
        lambda *a: Collector(
            *a[:2],
            frames_per_batch=a[2],
            reset_when_done=True,
            auto_register_policy_transforms=False,
        ),
    ):
        collector = make(ENVS[name](), policy, frames)
        collector.set_seed(3, static_seed=True)
        collector.reset()
        torch.manual_seed(1)
        batches.append(torch.cat([b.clone() for b, _ in zip(collector, range(2), strict=False)], 1))
    lean, stock = batches
    assert set(lean.keys(True, True)) == set(stock.keys(True, True))
    assert lean["next", "done"].any()
    for batch in batches:  # Resetting the stock collector has used up its first numbers.
        batch["collector", "traj_ids"] -= batch["collector", "traj_ids"].min()
    for key, value in stock.items(True, True):
        torch.testing.assert_close(
            lean[key], value, rtol=0, atol=1e-6 if "log_prob" in str(key) else 0, msg=str(key)
        )


@pytest.mark.parametrize("name", ["CartPole", "Pendulum", "nested", "simple_tag"])
def test_the_specs_describe_the_data(name):
    check_env_specs(ENVS[name]())


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("nan", "observation contains NaN"),
        ("nan reward", "the reward is nan"),
        ("two rewards", "the reward must be one number"),
        ("shape", r"observation has shape \(3,\), but its space has \(1,\)"),
        ("old", "step returned four values"),
        ("raise", "step raised RuntimeError: the motor burnt out"),
    ],
)
@pytest.mark.parametrize("time_limit", [None, 100])
def test_a_faulty_env_is_named_with_its_step_and_the_cause(fault, cause, time_limit):
    envs = GymEnvs(lambda: make_gym_env(toys.Faulty, {"fault": fault}, time_limit), 2, name="Arm")
    with pytest.raises(EnvError, match=rf"Arm \(copy 0\), step 3: {cause}"):
        LeanCollector(envs, policy_for(envs), 20).rollout()


@pytest.mark.slow
def test_worker_processes_collect_the_same_batch():
    def collect(workers):
        envs = GymEnvs(toys.Masked, 2, workers=workers)
        torch.manual_seed(0)
        collector = LeanCollector(envs, policy_for(envs), 40)
        try:
            return collector.rollout()
        finally:
            collector.shutdown()

    assert (collect(True) == collect(False)).all()


def test_an_env_that_edits_its_action_does_not_edit_the_batch():
    class Greedy(toys.Drift):
        def step(self, action):
            action += np.float32(100)
            return super().step(action)

    envs = GymEnvs(Greedy)
    assert LeanCollector(envs, policy_for(envs), 5).rollout()["action"].abs().max() <= 2


def with_mask(mask):
    class TwoActions(toys.Counter):
        action_space = spaces.Dict({"move": spaces.Discrete(2), "fire": spaces.Discrete(2)})

        def reset(self, **options):
            return super().reset(**options)[0], {"action_mask": mask}

        def step(self, action):
            return *super().step(action)[:4], {"action_mask": mask}

    return GymEnvs(TwoActions)


def test_a_dict_of_masks_goes_by_its_keys():
    envs = with_mask({"move": [1, 0], "fire": [0, 1]})
    action = LeanCollector(envs, policy_for(envs), 20).rollout()["action"]
    assert (action["move"].max(), action["fire"].min()) == (0, 1)


def test_an_additive_mask_is_refused():
    with pytest.raises(EnvError, match="must be 1 if allowed"):
        with_mask([0, -np.inf, 0, 0])


def test_stacked_frames_differ_although_the_env_refills_one_array():
    class Refills(toys.Counter):
        array = np.zeros(1, np.float32)

        def step(self, action):
            self.array[:], *rest = super().step(action)
            return self.array, *rest

    envs = GymEnvs(lambda: make_gym_env(Refills, frame_stack=3))
    batch = LeanCollector(envs, policy_for(envs), 4).rollout()
    assert batch["next", "observation"][0, -1, :, 0].tolist() == [2, 3, 4]


def test_one_instance_cannot_serve_as_several():
    env = toys.Counter()
    with pytest.raises(SetupError, match="already in use"):
        GymEnvs(lambda: env, 2)


def test_max_episode_steps_replaces_a_factory_s_own_limit():
    assert (
        GymEnvs(lambda: make_gym_env(lambda: make_gym_env("Pendulum-v1"), None, 500)).time_limit
        == 500
    )


def test_entries_may_have_names_that_torchrl_reserves():
    space = spaces.Dict(shape=spaces.Discrete(2), device=spaces.Discrete(3))
    envs = GymEnvs(lambda: toys.Sampler(space, space))
    assert LeanCollector(envs, policy_for(envs), 3).rollout()["action", "shape_"].shape == (1, 3)


def test_fractions_are_not_cast_to_bytes_whichever_copy_returns_them():
    class Bytes(toys.Counter):
        def __init__(self):
            super().__init__()
            self.observation_space = spaces.Box(0, 255, (1,), np.uint8)
            self.value = next(values)

        def reset(self, **options):
            return np.zeros(1, np.uint8), super().reset(**options)[1]

        def step(self, action):
            return self.value, *super().step(action)[1:]

    values = iter([np.ones(1, np.uint8), np.array([300.7])])
    envs = GymEnvs(Bytes, 2)
    with pytest.raises(EnvError, match="uint8"):
        LeanCollector(envs, policy_for(envs), 4).rollout()
