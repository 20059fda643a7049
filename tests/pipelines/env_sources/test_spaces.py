"""Every supported space, through the whole pipeline and the exported policy."""

import io
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from torch.utils import _pytree as pytree

from truestep.components import SetupError
from truestep.pipelines.exporting.archive import archive_of, export_policy
from truestep.pipelines.exporting.deployed import Deployed
from truestep.recipes import a2c, mappo, ppo, ppo_inverse_dynamics, sac, td3

import toys
from helpers import SMALL_OFF_POLICY, SMALL_ON_POLICY, SMALL_PPO, SMALL_VMAS, run_process, take


def exported(pipeline):
    actor = pipeline.learner.actor
    return torch.export.load(
        io.BytesIO(archive_of(export_policy(Deployed(actor, actor.spaces))))
    ).module()


def sampled(space, rows):
    batch = concatenate(
        space, [space.sample() for _ in range(rows)], create_empty_array(space, rows)
    )
    return pytree.tree_map(torch.from_numpy, batch)


def random_space(rng, role, depth=0):
    shape = tuple(rng.integers(1, 4, rng.integers(0, 3)))
    kinds = ["box", "integers", "discrete", "multidiscrete", "multibinary"]
    kinds += ["image"] * (role == "observation") + ["dict", "tuple"] * (2 - depth)
    match rng.choice(kinds):
        case "box":
            dtype = rng.choice([np.float32, np.float64])
            low = np.where(rng.random(shape) < 0.2, -np.inf, rng.normal(size=shape) - 3)
            high = np.where(rng.random(shape) < 0.2, np.inf, rng.normal(size=shape) + 3)
            return spaces.Box(low.astype(dtype), high.astype(dtype), shape, dtype)
        case "integers":
            return spaces.Box(1, 9, shape, rng.choice([np.uint8, np.int16, np.int64]))
        case "discrete":
            return spaces.Discrete(int(rng.integers(1, 5)), start=int(rng.integers(-3, 3)))
        case "multidiscrete":
            return spaces.MultiDiscrete(
                rng.integers(1, 5, shape or 2), start=rng.integers(-3, 3, shape or 2)
            )
        case "multibinary":
            return spaces.MultiBinary(shape or 2)
        case "image":
            return spaces.Box(0, 255, [(9, 8), (3, 8, 9), (9, 9, 1)][rng.integers(3)], np.uint8)
        case kind:
            parts = [random_space(rng, role, depth + 1) for _ in range(rng.integers(1, 4))]
            return (
                spaces.Tuple(parts)
                if kind == "tuple"
                else spaces.Dict(dict(zip(["z", "next", "a b"], parts, strict=False)))
            )


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.slow
def test_actions_lie_in_any_space(seed):
    rng = np.random.default_rng(seed)
    observation, action = random_space(rng, "observation"), random_space(rng, "action")
    settings = {"inverse_dynamics_weight": 1, "initial_std": 3, "frames_per_batch": 16, "lr": 0.3}
    settings |= {"squash_actions": seed % 3 == 0, "frame_stack": 2 if seed % 5 == 0 else None}
    recipe = a2c if seed % 2 else ppo
    # The env asserts that each action it gets lies in its space.
    pipeline = recipe.build(
        recipe.Config(**SMALL_ON_POLICY | settings), env=lambda: toys.Sampler(observation, action)
    )
    assert take(pipeline, 1)[0]["skipped_updates"] == 0
    actions = exported(pipeline)(sampled(pipeline.learner.actor.spaces.observation, 5))
    each = list(iterate(batch_space(action, 5), pytree.tree_map(torch.Tensor.numpy, actions)))
    assert len(each) == 5
    assert all(action.contains(pytree.tree_map(np.asarray, one)) for one in each)


def corner(bit, shape):
    image = np.zeros(shape, np.uint8)
    image[(slice(4), slice(4)) if bit else (slice(-4, None), slice(-4, None))] = 255
    return image


VECTOR = spaces.Box(-1, 1, (1,)), lambda bit: np.float32([bit])
CHOICE = spaces.Discrete(2), lambda action, bit: action == bit
OBSERVATIONS = {
    "matrix": (
        spaces.Box(0, 900, (2, 2), np.int32),
        lambda bit: np.int32([[0, 0], [0, 900 * bit]]),
    ),
    "discrete": (spaces.Discrete(3, start=4), lambda bit: 4 + 2 * bit),
    "multidiscrete": (spaces.MultiDiscrete([2, 3]), lambda bit: np.array([0, bit + 1])),
    "multibinary": (spaces.MultiBinary(3), lambda bit: np.int8([1, bit, 0])),
    "pixels": (spaces.Box(0, 255, (12, 12, 3), np.uint8), lambda bit: corner(bit, (12, 12, 3))),
    "nested": (
        spaces.Dict(
            speed=VECTOR[0],
            eyes=spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 255, (8, 8), np.uint8)]),
        ),
        lambda bit: {"speed": np.float32([0]), "eyes": (0, corner(bit, (8, 8)))},
    ),
}
ACTIONS = {
    "matrix": (
        spaces.Box(10, 20, (2, 1)),
        lambda a, bit: ((a[:, 0] > 15) == [bit, 1 - bit]).mean(),
    ),
    "offset": (spaces.Discrete(3, start=-1), lambda a, bit: a == 2 * bit - 1),
    "multidiscrete": (
        spaces.MultiDiscrete([2, 3], start=[0, 5]),
        lambda a, bit: (a == [bit, 7 - bit]).mean(),
    ),
    "multibinary": (spaces.MultiBinary(2), lambda a, bit: (a == [bit, 1 - bit]).mean()),
    "mixed": (
        spaces.Dict(gear=CHOICE[0], arm=spaces.Tuple([VECTOR[0]])),
        lambda a, bit: (int(a["gear"] == bit) + int((a["arm"][0][0] < 0) == bit)) / 2,
    ),
}
QUIZZES = {f"see {k}": (*v, *CHOICE) for k, v in OBSERVATIONS.items()} | {
    f"do {k}": (*VECTOR, *v) for k, v in ACTIONS.items()
}


@pytest.mark.parametrize("quiz", QUIZZES)
@pytest.mark.slow
def test_the_one_right_answer_is_learnt(quiz):
    config = ppo.Config(
        **SMALL_PPO
        | {
            "lr": 3e-3,
            "epochs": 4,
            "hidden_sizes": (32,),
            "frames_per_batch": 128,
            "minibatch_size": 64,
        }
    )
    pipeline = ppo.build(config, env=lambda: toys.Quiz(*QUIZZES[quiz]))
    rows = take(pipeline, 10)
    assert rows[0]["train/return"] < 0.7
    assert pipeline.evaluate(20)[""].min() == 1


@pytest.mark.parametrize("recipe", [sac, td3])
@pytest.mark.slow
def test_off_policy_recipes_learn_from_pixels(recipe):
    space, show = OBSERVATIONS["pixels"]
    config = recipe.Config(
        **SMALL_OFF_POLICY | {"lr": 3e-3, "hidden_sizes": (32,), "warmup_frames": 100, "threads": 1}
    )
    pipeline = recipe.build(
        config, env=lambda: toys.Quiz(space, show, VECTOR[0], lambda a, bit: a[0] * (2 * bit - 1))
    )
    take(pipeline, 11)
    assert pipeline.learner.buffer[:]["observation"].dtype == torch.uint8
    assert pipeline.evaluate(10)[""].min() > 0.1
    assert exported(pipeline)(torch.from_numpy(show(1))[None]) > 0.1


def test_start_offsets_reach_the_env():
    env = toys.Counter(action_space=spaces.Discrete(3, start=-1))
    take(ppo.build(ppo.Config(**SMALL_PPO | {"num_envs": 1}), env=lambda: env), 1)
    assert set(env.actions) == {-1, 0, 1}


@pytest.mark.parametrize("in_observation", [False, True])
@pytest.mark.parametrize("frame_stack", [None, 2])
def test_masks_hold_in_training_and_in_the_export(in_observation, frame_stack):
    settings = {"env": toys.path("Masked"), "env_kwargs": {"in_observation": in_observation}}
    pipeline = ppo.build(
        ppo.Config(**SMALL_PPO, **settings, frame_stack=frame_stack, entropy_coeff=0.1, lr=0)
    )
    (row,) = take(pipeline, 1)
    assert row["ppo/entropy"] == pytest.approx(np.log(2), abs=1e-3)
    observation, only = (
        sampled(pipeline.learner.actor.spaces.observation, 4),
        torch.eye(4).to(torch.int8),
    )
    if in_observation:
        observation["action_mask"] = (
            only if frame_stack is None else torch.stack([1 - only, only], 1)
        )
    assert exported(pipeline)(observation, *([] if in_observation else [only])).tolist() == [
        0,
        1,
        2,
        3,
    ]


@pytest.mark.parametrize(("recipe", "small"), [(ppo, SMALL_PPO), (sac, SMALL_OFF_POLICY)])
def test_a_privileged_critic(recipe, small):
    space = spaces.Dict(seen=spaces.Box(-1, 1, (2,)), secret=spaces.Box(-1, 1, (5,)))
    config = recipe.Config(**small, actor_observations=["seen"])
    pipeline = recipe.build(config, env=lambda: toys.Sampler(space, VECTOR[0]))
    take(pipeline, 2)
    critic = getattr(pipeline.learner.critic, "encoder", pipeline.learner.critic)
    assert critic.preprocessor.space.shape == (7,)
    assert exported(pipeline)({"seen": torch.zeros(3, 2)}).shape == (3, 1)


@pytest.mark.parametrize(
    ("space", "name"),
    [
        (spaces.Text(5), "observation space is a Text"),
        (spaces.Dict(a=spaces.Sequence(VECTOR[0])), r"observation\['a'\] space is a Sequence"),
        (spaces.Graph(VECTOR[0], None), "observation space is a Graph"),
    ],
)
def test_unsupported_spaces_are_refused_by_name(space, name):
    with pytest.raises(SetupError, match=name):
        ppo.build(ppo.Config(), env=lambda: toys.Sampler(space, CHOICE[0]))


@pytest.mark.slow
def test_the_exported_policy_needs_only_torch(tmp_path):
    settings = {
        "env": toys.path("Drift"),
        "env_kwargs": {"drift": 1.0},
        "total_frames": 192,
        "lr": 0.1,
    }
    pipeline = ppo_inverse_dynamics.build(
        ppo_inverse_dynamics.Config(**SMALL_PPO, **settings, run_dir="run")
    )
    pipeline.run()
    observations = 20 + 30 * torch.randn(7, 2, dtype=torch.float64)
    expected = pipeline.learner.actor.act({"observation": observations}, deterministic=True)[
        "action"
    ]
    assert 1 < expected.abs().max() <= 2
    torch.save((observations, expected.detach()), "expected.pt")
    script = """
import sys
sys.modules.update(dict.fromkeys(["truestep", "torchrl", "tensordict", "gymnasium"]))
import torch
observations, expected = torch.load("expected.pt")
policy = torch.export.load("run/policy.pt2").module()
for rows in (1, 7):
    for dtype in (torch.float32, torch.float64):
        assert (policy(observations[:rows].to(dtype)) - expected[:rows]).abs().max() < 1e-5
print(sum(parameter.numel() for parameter in policy.parameters()))
"""
    result = run_process(sys.executable, "-c", script)
    assert result.stdout == f"{(2 * 8 + 8) + (8 * 2 + 2) + 2}\n", result.stderr


def test_each_group_has_an_exported_policy():
    pipeline = mappo.build(
        mappo.Config(
            **SMALL_VMAS, env="simple_tag", total_frames=64, share_parameters=False, run_dir="run"
        )
    )
    pipeline.run()
    for name, learner in pipeline.learners.items():
        observations = torch.randn(
            5, learner.actor.spaces.agents, *learner.actor.spaces.observation.shape
        )
        expected = learner.actor.act({"observation": observations}, deterministic=True)["action"]
        torch.testing.assert_close(
            torch.export.load(f"run/policy-{name}.pt2").module()(observations), expected
        )


@pytest.mark.parametrize("env", ["ALE/Pong-v5", "Hopper-v5", "LunarLander-v3", "Blackjack-v1"])
def test_gymnasium_s_families_train(env):
    pipeline = a2c.build(
        a2c.Config(
            **SMALL_ON_POLICY | {"env": env, "num_envs": 2, "frames_per_batch": 8, "threads": 1}
        )
    )
    assert take(pipeline, 1)[0]["updates"] == 1
    if env.startswith("ALE"):
        assert pipeline.learner.actor.spaces.observation.shape == (4, 84, 84)


@pytest.mark.parametrize(
    ("env", "module", "extra"),
    [
        ("ALE/Pong-v5", "ale_py", "atari"),
        ("Hopper-v5", "mujoco", "mujoco"),
        ("LunarLander-v3", "Box2D", "box2d"),
    ],
)
def test_a_missing_extra_is_named_with_its_install_command(env, module, extra, monkeypatch):
    for name in [name for name in sys.modules if name.startswith(f"gymnasium.envs.{extra}")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SetupError, match=rf"pip install '.\[{extra}\]'"):
        ppo.build(ppo.Config(env=env))
