import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import nn
from torch.distributions import Categorical, Normal
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.objectives import ClipPPOLoss

from truestep.components import (
    Actor,
    Critic,
    Encoder,
    Preprocessor,
    SetupError,
    Spaces,
    SquashedGaussianActor,
)
from truestep.components.envs.actions import ActionLayout
from truestep.components.networks.distributions import ActionDistribution
from truestep.components.networks.encoder import mlp
from truestep.components.networks.normalizer import RunningMoments

VECTOR = spaces.Box(-1, 1, (1,))


def encoder():
    return Encoder(Preprocessor(VECTOR), nn.Linear(1, 2))


def test_ppo_s_ratio_is_one_where_tanh_saturates():
    actor = Actor(encoder(), Spaces(VECTOR, VECTOR), initial_std=0.1, squash=True)
    nn.init.constant_(actor.head.linear.bias, 12)
    batch = TensorDict(
        dict.fromkeys(("observation", "advantage", "value_target"), torch.zeros(64, 1)), 64
    )
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        actor(batch)
    result = ClipPPOLoss(actor, Critic(encoder()))(batch)
    assert batch["action"].min() == 1
    assert batch["action_sample"].std() > 0.05
    assert result["max_ratio"] == result["mean_ratio"] == 1


def test_a_mixed_distribution_equals_torch_s_own():
    layout = ActionLayout(spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 1, (2,))]))
    parameters = torch.randn(9).expand(20_000, 9)
    mask = torch.tensor([True, True, True, False, True])
    ours = ActionDistribution(parameters, layout, mask)
    normal = Normal(parameters[0, :2], parameters[0, 2:4].exp())
    first, second = (
        Categorical(logits=parameters[0, 4:6]),
        Categorical(logits=parameters[0, [6, 8]]),
    )
    sample = ours.sample()
    assert set(sample[:, 3].tolist()) == {0, 2}
    log_prob = (
        normal.log_prob(sample[:, :2]).sum(-1)
        + first.log_prob(sample[:, 2])
        + second.log_prob(sample[:, 3] / 2)
    )
    torch.testing.assert_close(ours.log_prob(sample), log_prob)
    torch.testing.assert_close(
        ours.entropy()[0], normal.entropy().sum() + first.entropy() + second.entropy()
    )
    assert sample[:, 2].mean() == pytest.approx(first.probs[1].item(), abs=0.02)
    torch.testing.assert_close(sample[:, :2].std(0), normal.scale, rtol=0.03, atol=0)


def test_sac_s_log_probability_is_that_of_a_squashed_gaussian(float64):
    actor = SquashedGaussianActor(encoder(), Spaces(VECTOR, spaces.Box(0, 4, (1,))))
    with torch.no_grad():
        actor.head.weight.zero_()
        actor.head.bias.copy_(torch.tensor([0.3, math.log(0.5)]))
    noise = torch.randn(5, 1)
    inputs = TensorDict(observation=torch.zeros(5, 1), noise=noise)
    action, log_prob = actor.get_dist(inputs).rsample_and_log_prob()
    squashed = torch.distributions.TransformedDistribution(
        Normal(0.3, 0.5), torch.distributions.TanhTransform()
    )
    torch.testing.assert_close(action, 2 + 2 * (0.3 + 0.5 * noise).tanh())
    torch.testing.assert_close(log_prob, squashed.log_prob(action / 2 - 1)[:, 0])


def test_running_moments_are_exact_from_the_start_and_far_from_zero():
    values, moments = 1e6 + torch.randn(100, 3, dtype=torch.float64), RunningMoments(3)
    for part in values.split([1, 0, 60, 39]):
        moments.update(part)
    torch.testing.assert_close(moments.mean, values.mean(0))
    torch.testing.assert_close(moments.variance, values.var(0, correction=0))


def test_discrete_observations_are_one_hot_from_their_start():
    space = spaces.Dict(
        a=spaces.Discrete(3, start=-1),
        b=spaces.MultiDiscrete([2, 2], start=[5, 0]),
        c=spaces.MultiBinary(2),
        d=VECTOR,
    )
    values = {"a": [0], "b": [[6, 0]], "c": [[1, 0]], "d": [[0.5]]}
    result = Preprocessor(space)({key: torch.tensor(value) for key, value in values.items()})
    assert result.tolist() == [[0.5, 0, 1, 0, 0, 1, 1, 0, 1, 0]]


@pytest.mark.parametrize(
    ("shape", "to_channels_first"),
    [
        ((10, 12), lambda x: x[:, None]),
        ((3, 10, 12), lambda x: x),
        ((10, 12, 3), lambda x: x.permute(0, 3, 1, 2)),
        ((10, 12, 1), lambda x: x.permute(0, 3, 1, 2)),
        ((16, 16, 12), lambda x: x.permute(0, 3, 1, 2)),
        ((8, 8, 17), lambda x: x.permute(0, 3, 1, 2)),
        ((4, 10, 12, 3), lambda x: x.permute(0, 1, 4, 2, 3).flatten(1, 2)),
        ((4, 3, 10, 12), lambda x: x.flatten(1, 2)),
    ],
)
def test_images_in_any_layout(shape, to_channels_first):
    images = torch.randint(256, (2, *shape), dtype=torch.uint8)
    result = Preprocessor(spaces.Box(0, 255, shape, np.uint8))(images)
    torch.testing.assert_close(result, to_channels_first(images) / 255)


def test_an_encoder_of_the_wrong_size_is_refused():
    with pytest.raises(SetupError, match="cannot read inputs"):
        Encoder(Preprocessor(VECTOR), nn.Linear(3, 2))


def test_a_cube_of_wide_ranging_floats_is_no_image():
    assert not Preprocessor(spaces.Box(-1e6, 1e6, (3, 8, 8))).has_images


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_a_layer_can_be_given_a_backward_hook(activation):
    network, seen = mlp(3, [4], activation), []
    network[0].register_full_backward_hook(lambda _, __, outputs: seen.append(outputs[0].shape))
    network(torch.ones(2, 3, requires_grad=True)).sum().backward()
    assert seen == [(2, 4)]
