"""What TorchRL's off-policy losses need in order to accumulate exactly."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import LossModule, TD3Loss

from truestep.components import torchrl_internals
from truestep.components.errors import SetupError
from truestep.components.named_state import GeneratorState


class RowNoise(GeneratorState):
    """A `Term`'s `prepare` that gives each row Gaussian noise of its own.

    The rows take their numbers from one stream in order, so four minibatches of 64 get the noise
    that one of 256 would.
    """

    def __init__(
        self,
        size: int,
        keys: Sequence[NestedKey] = ("noise", ("next", "noise")),
        *,
        std: float = 1.0,
        clip: float = np.inf,
        seed: int = 0,
    ) -> None:
        super().__init__(np.random.default_rng(seed))
        self._size, self._keys, self.std, self.clip = size, keys, std, clip

    def __call__(self, batch: TensorDictBase) -> None:
        drawn = self._generator.normal(0, self.std, (*batch.shape, len(self._keys), self._size))
        noise = torch.from_numpy(drawn.clip(-self.clip, self.clip)).to(
            batch.get(("next", "reward"))
        )
        for key, values in zip(self._keys, noise.unbind(-2), strict=True):
            batch.set(key, values)


def make_td3_loss(actor: nn.Module, q_values: Sequence[nn.Module], gamma: float) -> TD3Loss:
    """TorchRL's `TD3Loss` for a `DeterministicActor` and any number of Q networks."""
    loss = TD3Loss(
        actor,
        # TorchRL cannot take a list of one.
        list(q_values) if len(q_values) > 1 else q_values[0],
        num_qvalue_nets=len(q_values),
        loss_function="l2",
        # The actor adds the noise that is stored with each row, and keeps to the bounds itself.
        policy_noise=0.0,
        bounds=(-math.inf, math.inf),
    )
    if len(q_values) == 1:  # TorchRL has drawn new weights for the lone network.
        loss.qvalue_network_params.data[0] = TensorDict.from_module(q_values[0]).data
    loss.make_value_estimator(gamma=gamma)
    return loss


class _TD3Half(LossModule):
    """One of `TD3Loss`'s two losses. It owns only the parameters that it trains."""

    _trains: str

    def __init__(self, loss: TD3Loss) -> None:
        super().__init__()
        if loss.policy_noise:
            raise SetupError(
                "TD3Loss draws its noise anew for each micro-batch. Pass policy_noise=0, and "
                "prepare=RowNoise(size, [('next', 'noise')], std=..., clip=...) to the Term."
            )
        self.td3 = loss
        torchrl_internals.share_keys(self, loss)
        self.use_prioritized_weights = loss.use_prioritized_weights
        self.loss_mask_key = loss.loss_mask_key

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        yield from getattr(self.td3, self._trains).named_parameters(prefix=self._trains)


class TD3CriticLoss(_TD3Half):
    """The critics' half of a `TD3Loss`, as a loss of its own."""

    _trains = "qvalue_network_params"

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        loss, details = self.td3.value_loss(tensordict)
        errors: Tensor = details["td_error"].detach().max(0).values
        tensordict.set(self.tensor_keys.priority, errors)
        return TensorDict(loss_qvalue=loss, pred_value=details["pred_value"].mean())


class TD3ActorLoss(_TD3Half):
    """The actor's half of a `TD3Loss`, which can take part in fewer updates."""

    _trains = "actor_network_params"

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return TensorDict(loss_actor=self.td3.actor_loss(tensordict)[0])
