"""`network=`: one module for the policy and the value."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

from truestep.components import SetupError
from truestep.pipelines.stages import through
from truestep.recipes import a2c, ppo

from helpers import SMALL_ON_POLICY, take

SETTINGS = {key: value for key, value in SMALL_ON_POLICY.items() if key != "hidden_sizes"}


class Pixels(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (3, 12, 12), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(256, size=(3, 12, 12), dtype=np.uint8), {}

    def step(self, action):
        return self.reset()[0], float(action), self.np_random.random() < 0.2, False, {}


class TwoHeads(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.trunk = nn.Sequential(nn.Conv2d(3, 2, 4, 4), nn.Tanh(), nn.Flatten())
        self.policy, self.value = nn.Linear(18, 3), nn.Linear(18, 1)

    def forward(self, pixels):
        features = self.trunk(pixels)
        return self.policy(features), self.value(features)


def build(recipe=a2c, **settings):
    return recipe.build(recipe.Config(**SETTINGS | settings), env=Pixels, network=TwoHeads)


def test_a2c_with_accumulation_and_inverse_dynamics_equals_a_plain_loop(float64):
    options = {"optimizer": "sgd", "lr": 0.1, "max_grad_norm": None, "entropy_coeff": 0.02}
    pipeline = build(**options, minibatch_size=12, micro_batch_size=5, inverse_dynamics_weight=0.3)
    learner, batch = pipeline.learner, next(iter(pipeline.collector))
    inverse = learner.stepper.terms["inverse_dynamics"].loss
    network, head = copy.deepcopy((learner.actor.network, inverse.head))
    rows = through(copy.deepcopy(learner.stages), batch)

    pixels, following = rows["observation"] / 255.0, rows["next", "observation"] / 255.0
    logits, values = network(pixels)
    policy = torch.distributions.Categorical(logits=logits)
    guesses = head(torch.cat([network.trunk(pixels), network.trunk(following)], -1))
    loss = (
        -(policy.log_prob(rows["action"]) * rows["advantage"][:, 0]).mean()
        + 0.5 * (values - rows["value_target"]).square().mean()
        - 0.02 * policy.entropy().mean()
        + 0.3 * nn.functional.cross_entropy(guesses, rows["action"])
    )
    loss.backward()
    plain = [*network.parameters(), *head.parameters()]
    torch.optim.SGD(plain, 0.1).step()

    assert len(learner.learn(batch)) == 1
    ours = [*learner.actor.network.parameters(), *inverse.head.parameters()]
    for found, expected in zip(ours, plain, strict=True):
        assert expected.grad.any()
        assert (found - expected).abs().max() < 1e-10


@pytest.mark.parametrize("recipe", [a2c, ppo])
def test_the_trunk_runs_once_per_pass(recipe):
    pipeline = build(recipe, minibatch_size=64)
    take(pipeline, 12)  # Past the audit's own passes.
    learner, calls = pipeline.learner, []
    rows = through(learner.stages, next(iter(pipeline.collector)))
    learner.actor.network.trunk.register_forward_hook(lambda *_: calls.append(1))
    learner.stepper.step(rows)
    assert len(calls) == 1


def test_the_value_head_has_the_critic_s_rate_and_stays_out_of_the_export():
    pipeline = build(total_frames=128, critic_lr=0.0, run_dir="run")
    network = pipeline.learner.actor.network
    before = copy.deepcopy(network)
    pipeline.run()
    assert torch.equal(network.value.weight, before.value.weight)
    assert not torch.equal(network.trunk[0].weight, before.trunk[0].weight)
    program = torch.export.load("run/policy.pt2")
    assert not [name for name in program.state_dict if "value" in name]
    pixels = torch.randint(256, (7, 3, 12, 12), dtype=torch.uint8)
    assert torch.equal(program.module()(pixels), network(pixels / 255)[0].argmax(-1))


def test_a_network_with_one_output_is_named():
    with pytest.raises(SetupError, match="network: its forward must return two tensors"):
        ppo.build(ppo.Config(**SETTINGS), network=lambda space: nn.Linear(4, 2))
