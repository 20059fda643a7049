"""The stepper and the real losses, against the same mathematics in plain unsplit torch."""

import copy
import itertools
import random

import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn import functional
from torchrl.objectives import ClipPPOLoss

from truestep.components import (
    Actor,
    Critic,
    Encoder,
    InverseDynamicsLoss,
    Preprocessor,
    Spaces,
    Stepper,
    Term,
    trainable_parameters,
)

pytestmark = pytest.mark.usefixtures("float64")

OBSERVATIONS = spaces.Box(-5, 5, (3,))


def networks(continuous, agents):
    agent = Spaces(
        OBSERVATIONS, spaces.Box(-2, 2, (2,)) if continuous else spaces.Discrete(3), agents=agents
    )
    encoders = [
        Encoder(
            Preprocessor(OBSERVATIONS), nn.Sequential(nn.Linear(3, 5), nn.Tanh()), agents=agents
        )
        for _ in range(2)
    ]
    # The Gaussian's own entropy, which plain torch has exactly.
    actor = Actor(encoders[0], agent)
    inverse = InverseDynamicsLoss(actor.encoder, agent.action, hidden_sizes=(4,))
    inverse.loss_mask_key = "inverse_mask"
    return nn.ModuleDict(
        {"actor": actor, "critic": Critic(encoders[1], agents=agents), "inverse": inverse}
    )


def random_rows(size, continuous, agents):
    shape = (size,) if agents is None else (size, agents)
    sample = torch.randn(*shape, 2) if continuous else torch.randint(3, (*shape, 1)).double()
    batch = {
        "observation": torch.randn(*shape, 3),
        "next": {"observation": torch.randn(*shape, 3)},
        "action_sample": sample,
        "action": 2 * sample.tanh() if continuous else sample[..., 0].long(),
        "action_log_prob": torch.randn(shape) * 0.3 - (3 if continuous else 1),
        "advantage": torch.randn(*shape, 1),
        "value_target": torch.randn(*shape, 1),
        "collector": {"mask": torch.rand(shape) < 0.6},
        "inverse_mask": torch.rand(shape) < 0.3,
    }
    batch["collector"]["mask"].view(-1)[0] = batch["inverse_mask"].view(-1)[-1] = True
    return TensorDict(batch, [size])


def plain_losses(nets, batch, continuous):
    encode, head = nets.actor.encoder.network, nets.actor.head
    features = encode(batch["observation"])
    predicted = nets.inverse.head(torch.cat([features, encode(batch["next", "observation"])], -1))
    if continuous:
        policy = torch.distributions.Independent(
            Normal(head.linear(features), head.log_std.exp()), 1
        )
        log_prob = policy.log_prob(batch["action_sample"])
        inverse = ((predicted - batch["action"] / 2) ** 2).mean(-1)
    else:
        policy = Categorical(logits=head.linear(features))
        log_prob = policy.log_prob(batch["action"])
        inverse = functional.cross_entropy(
            predicted.movedim(-1, 1), batch["action"], reduction="none"
        )
    ratio, advantage = (log_prob - batch["action_log_prob"]).exp(), batch["advantage"][..., 0]
    value = nets.critic.head(nets.critic.encoder.network(batch["observation"]))
    mask = batch["collector", "mask"]
    return {
        "ppo/loss_objective": -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)[
            mask
        ].mean(),
        "ppo/loss_entropy": -0.01 * policy.entropy()[mask].mean(),
        "ppo/loss_critic": ((value - batch["value_target"]) ** 2)[mask].mean(),
        "inverse/loss_inverse_dynamics": inverse[batch["inverse_mask"]].mean(),
    }


def largest_difference(seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    continuous, agents = seed % 2 == 0, (None, 3)[seed // 2 % 2]
    make_optimizer = (torch.optim.SGD, torch.optim.Adam)[seed // 4 % 2]
    accumulate, max_grad_norm = choose.randint(2, 4), choose.choice([None, 0.1])
    ours = networks(continuous, agents)
    plain = copy.deepcopy(ours)
    plain_optimizer = make_optimizer(plain.parameters(), 0.03)
    ppo = ClipPPOLoss(
        ours.actor, ours.critic, loss_critic_type="l2", functional=choose.random() < 0.5
    )
    stepper = Stepper(
        {"ppo": ppo, "inverse": Term(ours.inverse, weight=0.3)},
        make_optimizer(trainable_parameters(ppo, ours.inverse), 0.03),
        accumulate=accumulate,
        micro_batch_size=choose.choice([None, 1, 7, 13]),
        max_grad_norm=max_grad_norm,
    )
    differences = []
    for minibatches in (accumulate, accumulate, 1, accumulate, accumulate - 1):
        window = random_rows(choose.randint(8, 40), continuous, agents)
        cuts = sorted(choose.sample(range(1, len(window)), minibatches - 1))
        for start, stop in itertools.pairwise([0, *cuts, len(window)]):
            metrics = stepper.step(window[start:stop])
        metrics = metrics or stepper.flush()

        expected = plain_losses(plain, window, continuous)
        total = sum(v * (0.3 if key.startswith("inverse") else 1) for key, v in expected.items())
        plain_optimizer.zero_grad()
        total.backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), max_grad_norm or torch.inf)
        plain_optimizer.step()
        expected |= {"loss": total, "grad_norm": norm}
        differences += [abs(metrics[key] - value.item()) for key, value in expected.items()]
    assert stepper.updates == 5
    pairs = zip(ours.parameters(), plain.parameters(), strict=True)
    return max(differences), max((a - b).abs().max().item() for a, b in pairs)


@pytest.mark.parametrize("seed", range(24))
def test_any_split_gives_the_unsplit_parameters_and_losses(seed):
    assert max(largest_difference(seed)) < 1e-10


@pytest.mark.parametrize("seed", range(4))
def test_the_oracle_catches_dividing_by_the_number_of_micro_batches(seed, monkeypatch):
    plan = Stepper._plan

    def count_each_pass_once(self, term):
        passes = plan(self, term)
        for part in passes:
            part.count = 1.0
        return passes

    monkeypatch.setattr(Stepper, "_plan", count_each_pass_once)
    assert min(largest_difference(seed)) > 1e-4
