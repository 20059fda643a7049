"""A user's TorchRL actor reads the entries of its environment under that environment's names."""

from contextlib import closing

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import envs, modules

from truestep.components import SetupError, Spaces
from truestep.components.policies.adapter import require_some_input
from truestep.pipelines import evaluate, load_policy
from truestep.recipes import dqn, ppo, sac, td3

from helpers import take

ON = {"num_envs": 2, "frames_per_batch": 6, "total_frames": 6, "epochs": 1}
OFF = {"warmup_frames": 3, "frames_per_iteration": 6, "total_frames": 6, "minibatch_size": 2}
PLACE, FLAGS = np.float32([0.5, -0.25]), np.array([True, False])


class Still(gymnasium.Env):
    """Always shows the same, and pays the action."""

    def __init__(self, name="place", continuous=False):
        self.name = name
        flags = spaces.Box(0, 1, (2,), bool)
        self.observation_space = spaces.Dict({name: spaces.Box(-1, 1, (2,)), "flags": flags})
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return {self.name: PLACE, "flags": FLAGS}, {}

    def step(self, action):
        self.steps += 1
        paid = float(np.sum(action))
        return {self.name: PLACE, "flags": FLAGS}, paid, self.steps == 3, False, {}


def still(**options):
    return envs.GymWrapper(Still(**options))


class Reader(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.layer = nn.LazyLinear(outputs)

    def forward(self, place, flags):
        self.seen = place, flags
        return self.layer(place.masked_fill(flags, 0.0))


def actor_for(recipe, name="place", continuous=False):
    keys, reader = [name, "flags"], Reader(1 if recipe is td3 else 2)
    if recipe is dqn:
        values = TensorDictModule(reader, keys, ["action_value"])
        return modules.QValueActor(values, in_keys=keys, action_space="one_hot"), reader
    layers = [TensorDictModule(reader, keys, ["logits"])]
    if recipe is td3:
        return TensorDictModule(reader, keys, ["action"]), reader
    options = {"in_keys": ["logits"], "distribution_class": modules.OneHotCategorical}
    if continuous:
        layers.append(TensorDictModule(NormalParamExtractor(), ["logits"], ["loc", "scale"]))
        options = {"in_keys": ["loc", "scale"], "distribution_class": modules.TanhNormal}
    network = modules.SafeSequential(*layers)
    return modules.ProbabilisticActor(network, return_log_prob=True, **options), reader


def config_for(recipe, **settings):
    settings = {"hidden_sizes": [4], "eval_episodes": 0} | settings
    return recipe.Config(**(ON if recipe is ppo else OFF), **settings)


@pytest.mark.parametrize(
    ("recipe", "continuous"), [(ppo, False), (dqn, False), (sac, False), (sac, True), (td3, True)]
)
def test_an_actor_learns_from_entries_that_are_not_called_observation(recipe, continuous):
    actor, reader = actor_for(recipe, continuous=continuous)
    config = config_for(recipe, env_kwargs={"continuous": continuous})
    with closing(recipe.build(config.replace(total_frames=99), env=still, actor=actor)) as pipeline:
        before = reader.layer.weight.clone()
        take(pipeline, 1)
    place, flags = reader.seen
    assert (place.numpy() == PLACE).all()
    assert (flags.numpy() == FLAGS).all()
    # The flags hide the first number from the layer.
    assert (reader.layer.weight != before).any(0).tolist() == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["place", "observation"])
def test_such_an_actor_is_exported_also_without_transforms(name):
    actor, reader = actor_for(ppo, name, continuous=True)
    options = {"name": name, "continuous": True}
    config = config_for(ppo, env=f"{__file__}:still", env_kwargs=options, run_dir="run")
    ppo.build(config, actor=actor).run()
    expected = reader.layer(torch.tensor([0.0, -0.25]))[0].tanh().item()
    assert load_policy("run")({name: PLACE, "flags": FLAGS}) == pytest.approx([expected], abs=1e-6)
    assert evaluate("run", 1)[""] == pytest.approx([3 * expected], abs=1e-5)


@pytest.mark.parametrize("recipe", [ppo, dqn, sac])
def test_an_actor_that_reads_nothing_of_the_env_is_refused(recipe):
    message = r"reads \['place', 'flags'\], but the environment gives \['observation'\]"
    with pytest.raises(SetupError, match=message):
        recipe.build(config_for(recipe, env="CartPole-v1"), actor=actor_for(recipe)[0])


def test_an_actor_that_reads_one_entry_too_many_is_refused():
    with pytest.raises(SetupError, match=r"reads \['speed', 'flags'\], but the environment gives"):
        ppo.build(config_for(ppo), env=still, actor=actor_for(ppo, "speed")[0])


@pytest.mark.parametrize("recipe", [dqn, sac])
def test_an_entry_that_no_replay_buffer_stores_is_refused_with_advice_that_works(recipe):
    def renamed():
        rename = envs.RenameTransform(["observation"], ["place"])
        return still(name="observation").append_transform(rename)

    config, actor = config_for(recipe), actor_for(recipe, "observation")[0]
    with pytest.raises(SetupError, match=r"reads \['flags'\], but a replay buffer stores only"):
        recipe.build(config, env=lambda: still(name="observation"), actor=actor)
    config = config.replace(total_frames=99)
    with closing(recipe.build(config, env=renamed, actor=actor_for(recipe)[0])) as pipeline:
        assert next(pipeline)["updates"] > 0


def test_a_group_s_actor_is_told_to_leave_the_group_out_of_its_keys():
    actor = TensorDictModule(nn.Identity(), [("agents", "observation")], [("agents", "action")])
    with pytest.raises(SetupError, match="leave the group's name out"):
        require_some_input(actor, Spaces(spaces.Box(0, 1), spaces.Box(0, 1), agents=2))


def test_a_value_operator_is_a_critic_only_if_it_reads_one_entry():
    critic = modules.ValueOperator(nn.Linear(4, 1), in_keys=["observation"])
    with closing(ppo.build(config_for(ppo).replace(total_frames=99), critic=critic)) as pipeline:
        before = critic.module.weight.clone()
        take(pipeline, 1)
    assert not torch.equal(critic.module.weight, before)

    def q_value(space):
        return modules.ValueOperator(nn.Bilinear(3, 1, 1), in_keys=["observation", "action"])

    with pytest.raises(SetupError, match=r"ValueOperator reads \['observation', 'action'\]"):
        td3.build(config_for(td3), critic=q_value)


def test_an_env_in_place_of_its_function_is_named():
    with pytest.raises(SetupError, match="not a GymWrapper that is made already"):
        ppo.build(config_for(ppo), env=still())
