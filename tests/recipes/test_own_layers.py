"""A user's own layers and TorchRL actors."""

from contextlib import closing

import gymnasium
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.modules import ProbabilisticActor, TanhNormal

from truestep.components import AuditError, SetupError
from truestep.components.policies.on_policy import TanhNormalWithEntropy
from truestep.pipelines import load_policy
from truestep.recipes import a2c, ppo

from helpers import SMALL_ON_POLICY, SMALL_PPO, take, weights


class WithSpare(nn.Module):
    def __init__(self, space, detach=False):
        super().__init__()
        self.trunk, self.spare, self.detach = nn.Linear(space.shape[0], 6), nn.Linear(4, 1), detach

    def forward(self, observation):
        features = self.trunk(observation)
        return features.detach() if self.detach else features


class UsesSpare(nn.Module):
    """Holds the whole actor."""

    def __init__(self, actor, calls_encoder=False):
        super().__init__()
        self.actor, self.calls_encoder = actor, calls_encoder

    def forward(self, batch):
        if self.calls_encoder:
            self.actor.encoder(batch["observation"])
        predicted = self.actor.encoder.network.spare(batch["observation"])
        return TensorDict(loss=(predicted - batch["next", "reward"]).square().mean())


class TrainsTrunk(UsesSpare):
    def forward(self, batch):
        features = self.actor.encoder.network.trunk(batch["observation"])
        return TensorDict(loss=super().forward(batch)["loss"] + features.square().mean())


def build(loss=None, encoder=WithSpare, **settings):
    config = ppo.Config(**SMALL_PPO | settings, total_frames=64, run_dir="run")
    extra = loss and (lambda actor: {"extra": loss(actor)})
    return ppo.build(config, encoder=encoder, extra_losses=extra)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_layer_that_only_an_extra_loss_calls_trains_and_is_not_exported(
    compile, without_inductor
):
    pipeline = build(UsesSpare, compile=compile)
    spare = pipeline.learner.actor.encoder.network.spare
    before = spare.weight.clone()
    pipeline.run()
    assert not torch.equal(spare.weight, before)
    exported = " ".join(torch.export.load("run/policy.pt2").state_dict)
    assert "trunk.weight" in exported
    assert "spare" not in exported


def test_a_layer_that_no_loss_reaches_is_an_error_whose_advice_works(no_export):
    with pytest.raises(AuditError, match=r"spare.weight would not be trained.* allow_unused"):
        next(build())
    with closing(build(allow_unused=["spare"])) as pipeline:
        assert next(pipeline)["updates"] == 4


def test_an_encoder_that_a_loss_calls_and_is_detached_from_is_an_error(no_export):
    with pytest.raises(AuditError, match=r"trunk.weight would not be trained by their loss 'ext"):
        next(build(lambda actor: UsesSpare(actor, calls_encoder=True)))

    def detached(space):
        return WithSpare(space, detach=True)

    with pytest.raises(AuditError, match=r"trunk.weight would not be trained by their loss 'ppo'"):
        next(build(TrainsTrunk, detached))
    with closing(build(TrainsTrunk, detached, allow_unused=["trunk"])) as pipeline:
        assert next(pipeline)["updates"] == 4


def torchrl_actor(spaces, **options):
    layers = nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.LazyLinear(2), NormalParamExtractor())
    return ProbabilisticActor(
        TensorDictModule(layers, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        distribution_kwargs={"low": -2.0, "high": 2.0},
        **{"return_log_prob": True} | options,
    )


@pytest.mark.parametrize("recipe", [ppo, a2c])
def test_a_torchrl_actor_splits_exactly_with_an_entropy_bonus(recipe, float64):
    def trained(**split):
        config = recipe.Config(**SMALL_ON_POLICY, env="Pendulum-v1", entropy_coeff=0.1, **split)
        with closing(recipe.build(config, actor=torchrl_actor)) as pipeline:
            take(pipeline, 2)
        return weights(pipeline)

    torch.testing.assert_close(trained(micro_batch_size=13), trained(), rtol=0, atol=1e-10)


def test_the_entropy_of_a_tanh_normal_is_the_mean_of_its_draws(float64):
    loc, scale = torch.tensor([[0.3, -1.0], [0.0, 0.5]]), torch.tensor([[0.5, 1.0], [0.2, 0.7]])
    bounds = {"low": torch.tensor([-2.0, 0.0]), "high": torch.tensor([2.0, 7.0])}
    plain = TanhNormal(loc, scale, **bounds)
    estimate = -plain.log_prob(plain.sample((100_000,))).mean(0)
    exact = TanhNormalWithEntropy(loc, scale, **bounds).entropy()
    torch.testing.assert_close(exact, estimate, rtol=0, atol=0.02)


def test_an_actor_that_cannot_give_a_policy_gradient_is_refused():
    config = ppo.Config(**SMALL_PPO, env="Pendulum-v1")
    with pytest.raises(SetupError, match="return_log_prob=True"):
        ppo.build(config, actor=lambda spaces: torchrl_actor(spaces, return_log_prob=False))
    with pytest.raises(SetupError, match="A plain network goes in as encoder="):
        ppo.build(config, actor=nn.Linear(3, 1))


@pytest.mark.slow
def test_a_torchrl_actor_is_exported():
    config = ppo.Config(**SMALL_PPO, env="Pendulum-v1", total_frames=64, run_dir="run")
    pipeline = ppo.build(config, actor=torchrl_actor)
    pipeline.run()
    observation, _ = gymnasium.make("Pendulum-v1").reset(seed=0)
    loc = pipeline.learner.actor.module[0].module(torch.from_numpy(observation))[0]
    assert load_policy("run")(observation) == pytest.approx(2 * loc.tanh().item(), abs=1e-6)
