"""Losses and changes that a graph could get wrong. Each must give the eager result."""

import copy
import pickle

import gymnasium
import pytest
import torch
from tensordict import TensorDict
from torch import nn

from truestep.components import CompiledStepper, Stepper
from truestep.recipes import mappo, ppo

from helpers import SMALL_PPO, SMALL_VMAS, take, weights


class Loss(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.layer, self.compute = nn.Linear(3, 2), compute
        self.register_buffer("level", torch.tensor(1.0))
        self.register_buffer("seen", torch.tensor(0))
        self.register_buffer("counts", torch.full((40,), 2**24 - 10))

    def forward(self, batch):
        result = self.compute(self, batch, self.layer(batch["x"]).square())
        return TensorDict(result if isinstance(result, dict) else {"loss": result.mean()})


def plain(loss, batch, y):
    return y


def scales_its_batch(loss, batch, y):
    return y * batch["reward"].mul_(0.5)


def decays_its_weights(loss, batch, y):
    loss.layer.bias.data.mul_(0.9)
    return y


def counts(loss, batch, y):
    loss.counts.add_(1)
    return y


def raise_levels(stepper, loss):
    loss.level.fill_(3.0)
    loss.seen.fill_(2**25)


def replace_the_loss(stepper, loss):
    stepper.terms["main"].loss = copy.copy(loss)
    stepper.terms["main"].loss.compute = lambda loss, batch, y: y.sqrt()


def leave_out_a_parameter(stepper, loss):
    del stepper.optimizers[""].param_groups[0]["params"][0]


def hook_all_modules(stepper, loss):
    return nn.modules.module.register_module_forward_hook(
        lambda module, _, output: output / 2 if isinstance(module, nn.Linear) else None
    )


CASES = {
    "a list of tensors": (lambda s, _, y: y * torch.tensor([s.level, s.level]), raise_levels),
    "a small metric": (
        lambda s, _, y: {"loss": y.mean(), "part": torch.tensor([y.mean().detach()])[0] / 100},
        None,
    ),
    "writes into its batch": (scales_its_batch, None),
    "writes into a parameter": (decays_its_weights, None),
    "large whole numbers": (lambda s, b, y: y * (s.seen + b["action"] > s.seen), raise_levels),
    "large counts": (counts, None),
    "another loss": (plain, replace_the_loss),
    "fewer parameters": (plain, leave_out_a_parameter),
    "a global hook": (plain, hook_all_modules),
}


@pytest.mark.parametrize("case", CASES)
def test_it_trains_and_reports_as_eager_code_does(case):
    compute, change = CASES[case]

    def train(kind, **options):
        torch.manual_seed(0)
        loss, reports, handle = Loss(compute), [], None
        optimizer = torch.optim.SGD(loss.parameters(), lr=0.05)
        stepper = kind({"main": loss}, optimizer, audit=False, **options)
        for step in range(24):
            if change and step == 18:  # Between two checks.
                handle = change(stepper, loss)
            if step == 12:
                assert copy.deepcopy(stepper).updates == 12
            entries = {"x": torch.randn(50, 3), "reward": torch.rand(50, 1)}
            batch = TensorDict(entries | {"action": torch.randint(2, (50, 1))}, 50)
            reports.append(stepper.step(batch))
        if handle:
            handle.remove()
        return reports, loss.state_dict()

    found, expected = train(CompiledStepper, patient=False), train(Stepper)
    assert torch.equal(found[1].pop("counts"), expected[1].pop("counts"))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.usefixtures("no_export")
@pytest.mark.parametrize(("recipe", "settings"), [(ppo, SMALL_PPO), (mappo, SMALL_VMAS)])
def test_compiled_parts_can_be_copied(recipe, settings):
    pipeline = recipe.build(recipe.Config(**settings | {"compile": "auto"}))
    take(pipeline, 2)
    (learner,) = pipeline.learners.values()
    assert learner.stepper.graphs
    assert len(pickle.loads(pickle.dumps(learner.stages))) == len(learner.stages)
    batches = []
    for collector in (copy.deepcopy(pipeline.collector), pipeline.collector):
        torch.manual_seed(1)
        batches.append(collector.rollout())
    assert (batches[0] == batches[1]).all()


class Switches(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict(on=gymnasium.spaces.MultiBinary(3))
    action_space = gymnasium.spaces.MultiDiscrete([2, 4, 3])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step([0])[0], {}

    def step(self, action):
        seen = {"on": self.np_random.integers(2, size=3, dtype="int8")}
        return seen, float(sum(action)), False, False, {}


@pytest.mark.usefixtures("no_export")
def test_choices_of_unequal_sizes_and_binary_observations_compile():
    found = []
    for compile in (False, "auto"):
        pipeline = ppo.build(ppo.Config(**SMALL_PPO | {"compile": compile}), env=Switches)
        take(pipeline, 2)
        found.append(weights(pipeline))
    assert pipeline.learner.stepper.graphs
    assert not pipeline.collector.acting.declined
    torch.testing.assert_close(*found, rtol=0, atol=1e-5)
