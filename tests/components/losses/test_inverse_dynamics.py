import math

import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl import data

from truestep.components import (
    Actor,
    Encoder,
    GymEnvs,
    InverseDynamicsLoss,
    LeanCollector,
    Preprocessor,
    SetupError,
    Stepper,
    trainable_parameters,
)

import toys


def transitions(action):
    size = len(action)
    entries = {"observation": torch.randn(size, 2), "action": action}
    return TensorDict(entries | {"next": {"observation": torch.randn(size, 2)}}, size)


def constant(action_space, outputs, **options):
    loss = InverseDynamicsLoss(nn.Linear(2, 3), action_space, **options)
    with torch.no_grad():
        loss.head[-1].weight.zero_()
        loss.head[-1].bias.copy_(torch.tensor(outputs))
    return loss


LN3 = math.log(3)
THREE_QUARTERS, ONE_QUARTER = -math.log(0.75), -math.log(0.25)


@pytest.mark.parametrize(
    ("space", "logits", "actions", "expected", "accuracy"),
    [
        (spaces.Discrete(2, start=-1), [0, LN3], [0, 0], THREE_QUARTERS, 1),
        (data.Categorical(2), [0, LN3], [0], ONE_QUARTER, 0),
        (data.OneHot(2), [0, LN3], [[False, True]], THREE_QUARTERS, 1),
        (
            spaces.MultiDiscrete([2, 3]),
            [0, LN3, 0, 0, math.log(2)],
            [[1, 0]],
            (THREE_QUARTERS + ONE_QUARTER) / 2,
            0.5,
        ),
        (data.MultiCategorical([2, 2]), [0, LN3] * 2, [[1, 1]], THREE_QUARTERS, 1),
        (spaces.MultiBinary(2), [0, LN3] * 2, [[1, 0]], (THREE_QUARTERS + ONE_QUARTER) / 2, 0.5),
        (data.Binary(1), [0, LN3], [[0]], ONE_QUARTER, 0),
    ],
)
def test_cross_entropy(space, logits, actions, expected, accuracy):
    result = constant(space, logits)(transitions(torch.tensor(actions)))
    assert result["loss_inverse_dynamics"].item() == pytest.approx(expected)
    assert result["accuracy"] == accuracy


@pytest.mark.parametrize("space", [spaces.Box(0, 8, (1,)), data.Bounded(0.0, 8.0, (1,))])
def test_regression_is_on_the_scale_of_the_bounds(space):
    result = constant(space, [0.5])(transitions(torch.tensor([[0.0], [8.0]])))
    assert result["loss_inverse_dynamics"] == (1.5**2 + 0.5**2) / 2
    assert result["explained_variance"] == 1 - 1.25


def test_keys_masks_and_reductions():
    batch = transitions(torch.tensor([1, 0, 0])).rename_key_("action", ("robot", "command"))
    batch.set(("collector", "mask"), torch.tensor([True, True, False]))
    both = THREE_QUARTERS + ONE_QUARTER
    expected = {"mean": both / 2, "sum": both, "none": [THREE_QUARTERS, ONE_QUARTER, 0]}
    for reduction, value in expected.items():
        loss = constant(spaces.Discrete(2), [0, LN3], reduction=reduction)
        loss.set_keys(action=("robot", "command"))
        assert loss.in_keys == ["observation", ("next", "observation"), ("robot", "command")]
        result = loss(batch)
        assert result["loss_inverse_dynamics"].tolist() == pytest.approx(value)
        assert result["accuracy"] == 0.5
        assert set(result.keys()) == set(loss.out_keys)


def test_explained_variance_is_that_of_the_whole_window():
    encoder = TensorDictModule(nn.Sequential(nn.Linear(2, 3)), ["observation"], ["features"])
    loss, batch = (
        InverseDynamicsLoss(encoder, spaces.Box(-1, 1, (2,))),
        transitions(torch.rand(9, 2)),
    )
    whole = loss(batch)["explained_variance"].item()
    stepper = Stepper({"inverse": loss}, torch.optim.SGD(loss.parameters()), micro_batch_size=1)
    assert stepper.step(batch)["inverse/explained_variance"] == pytest.approx(whole, rel=1e-4)


def test_alone_it_trains_its_head_and_the_shared_encoder():
    envs = GymEnvs(lambda: toys.Drift(bound=1.0, length=3), 8)
    encoder = Encoder(Preprocessor(envs.spaces.observation), nn.Linear(2, 8))
    loss = InverseDynamicsLoss(encoder, envs.spaces.action)
    calls = []
    loss.head.register_forward_hook(lambda *_: calls.append(1))
    collector = LeanCollector(envs, Actor(encoder, envs.spaces), 512)
    training, held_out = (collector.rollout().reshape(-1) for _ in range(2))
    assert not calls

    before = [parameter.clone() for parameter in loss.parameters()]
    error = loss(held_out)["loss_inverse_dynamics"].item()
    stepper = Stepper({"inverse": loss}, torch.optim.Adam(trainable_parameters(loss), 0.01))
    for _ in range(100):
        stepper.step(training)
    assert loss(held_out)["loss_inverse_dynamics"] < error / 10
    assert len(before) == 6
    assert not any(map(torch.equal, before, loss.parameters()))


def test_actions_of_another_size_are_refused():
    with pytest.raises(SetupError, match=r"has shape \(8, 3\)"):
        constant(spaces.Box(-1, 1, (1,)), [0.0])(transitions(torch.zeros(8, 3)))
