"""Getting a user's TorchRL actor ready for a policy gradient that splits exactly."""

import math
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule
from torch import Tensor, nn
from torchrl.modules import GRUModule, LSTMModule, TanhNormal

from truestep.components.errors import SetupError
from truestep.components.networks.distributions import mean_log_slope_of_tanh
from truestep.components.networks.network_call import differs_in_training


class TanhNormalWithEntropy(TanhNormal):
    """TorchRL's losses estimate a `TanhNormal`'s entropy from draws, which depend on the split."""

    def entropy(self) -> Tensor:
        gaussian = self.root_dist
        log_std = gaussian.scale.log()
        half_range = torch.as_tensor((self.high - self.low) / 2).to(log_std)
        each: Tensor = log_std + 0.5 * math.log(2 * math.pi * math.e) + half_range.log()
        each = each + mean_log_slope_of_tanh(gaussian.loc, log_std)
        return each.flatten(len(self.batch_shape)).sum(-1) if self.event_shape else each


def make_ready(actor: nn.Module, example: TensorDictBase) -> None:
    """Size the actor's lazy layers, and check that it gives what a policy gradient needs.

    Args:
        actor: Reads and writes a TensorDict.
        example: Observations as the actor will get them.
    """
    if not hasattr(actor, "get_dist"):
        raise SetupError(
            f"actor: a policy gradient needs a stochastic TorchRL actor, such as a "
            f"ProbabilisticActor, but got a {type(actor).__name__}. A plain network goes in as "
            "encoder=."
        )
    for module in actor.modules():
        if isinstance(module, GRUModule | LSTMModule):
            raise SetupError(
                f"actor: its {type(module).__name__} would learn from single frames. Pass that "
                "module as memory=, and the layers before it as encoder=."
            )
        if isinstance(module, ProbabilisticTensorDictModule):
            if not module.return_log_prob:
                raise SetupError("actor: a policy gradient needs return_log_prob=True")
            if module.distribution_class is TanhNormal:
                module.distribution_class = TanhNormalWithEntropy
    if any(map(nn.parameter.is_lazy, actor.parameters())):
        with torch.no_grad():
            actor(example.copy())


def has_exact_entropy(actor: Any, example: TensorDictBase) -> bool:
    try:
        with torch.no_grad():
            actor.get_dist(example.copy()).entropy()
    except NotImplementedError:
        return False
    return True


def require_repeatable(actor: Any, example: TensorDictBase) -> None:
    """A policy gradient scores each action again, and must get the probability that it had."""
    remedy = "so training would see other probabilities than acting had"
    for layer in filter(differs_in_training, actor.modules()):
        raise SetupError(
            f"the actor contains {type(layer).__name__}, {remedy}. Leave it out, use LayerNorm, "
            "or freeze it with eval()."
        )
    with torch.no_grad():
        first, second = (actor.get_dist(example.copy()) for _ in range(2))
        action = first.sample()
        if (first.log_prob(action) != second.log_prob(action)).any():
            raise SetupError(f"the actor's network draws random numbers, as dropout does, {remedy}")
