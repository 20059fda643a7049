"""What TorchRL's off-policy losses need in order to accumulate exactly, and to run fast."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from tensordict.utils import expand_as_right
from torch import Tensor, nn
from torchrl.objectives import LossModule, SoftUpdate, TD3Loss

from truestep.components import torchrl_internals
from truestep.components.errors import SetupError
from truestep.components.state.parts import GeneratorState


class RowNoise(GeneratorState):
    """A `Term`'s `prepare` that gives each row Gaussian noise of its own.

    The rows take their numbers from one stream in order, so four minibatches of 64 get the noise
    that one of 256 would. For a group, `size` is a shape that begins with the number of agents.
    """

    def __init__(
        self,
        size: int | tuple[int, ...],
        keys: Sequence[NestedKey] = ("noise", ("next", "noise")),
        *,
        std: float = 1.0,
        clip: float = np.inf,
        seed: int = 0,
    ) -> None:
        super().__init__(np.random.default_rng(seed))
        self._shape = size if isinstance(size, tuple) else (size,)
        self._keys, self.std, self.clip = keys, std, clip

    def __call__(self, batch: TensorDictBase) -> None:
        drawn = self._generator.normal(0, self.std, (*batch.shape, len(self._keys), *self._shape))
        noise = torch.from_numpy(drawn.clip(-self.clip, self.clip)).to(
            batch.get(("next", "reward"))
        )
        for key, values in zip(self._keys, noise.unbind(batch.dim()), strict=True):
            batch.set(key, values)


def make_td3_loss(actor: nn.Module, q_values: Sequence[nn.Module], gamma: float) -> TD3Loss:
    """TorchRL's `TD3Loss` for a `DeterministicActor` and any number of Q networks."""
    reads = getattr(q_values[0], "in_keys", ())
    unread = [key for key in reads if key not in ("observation", "action")]
    loss = TD3Loss(
        _HandingOn(actor, unread) if unread else actor,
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
    unmask_if_inactive_count(loss, q_values[0])
    return loss


def unmask_if_inactive_count(loss: LossModule, q_value: nn.Module) -> None:
    """Returns that go on through inactive steps bootstrap from values that have to be learnt."""
    if getattr(q_value, "inactive_head", None) is not None:
        loss.loss_mask_key = None


class _HandingOn(TensorDictModuleBase):
    """`TD3Loss` gives its Q networks only what the actor reads, so this claims to read more."""

    def __init__(self, actor: Any, keys: Sequence[NestedKey]) -> None:
        super().__init__()
        self.actor = actor
        self.in_keys, self.out_keys = list(dict.fromkeys([*actor.in_keys, *keys])), actor.out_keys

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        acted: TensorDictBase = self.actor(tensordict)
        return acted


def target_policy(loss: TD3Loss) -> Callable[[TensorDictBase], TensorDictBase]:
    """The loss's actor with its target weights."""

    def act(batch: TensorDictBase) -> TensorDictBase:
        actor = loss.actor_network
        with loss.target_actor_network_params.to_module(actor, preserve_module_state=False):
            acted: TensorDictBase = actor(batch)
        return acted

    return act


def weighted_mean(loss: LossModule, values: Tensor, batch: TensorDictBase) -> Tensor:
    """The mean that `loss` takes: over the valid elements, by their rows' priority weights."""
    weights = torchrl_internals.priority_weights(loss, batch)
    if weights is None:
        return torchrl_internals.reduce_like(loss, values, batch)
    weights = expand_as_right(weights.to(values.dtype), values)
    total = torchrl_internals.reduce_like(loss, values * weights, batch)
    return total / torchrl_internals.reduce_like(loss, weights, batch)


class LossAround(LossModule):
    """A loss that calls parts of one of TorchRL's, and obeys the same keys, masks and weights."""

    def __init__(self, loss: LossModule) -> None:
        super().__init__()
        torchrl_internals.share_keys(self, loss)
        self.use_prioritized_weights = loss.use_prioritized_weights
        self.loss_mask_key = loss.loss_mask_key
        self.in_keys = loss.in_keys


class _TD3Half(LossAround):
    """One of `TD3Loss`'s two losses. It owns only the parameters that it trains."""

    _trains: str

    def __init__(self, loss: TD3Loss) -> None:
        super().__init__(loss)
        if loss.policy_noise:
            raise SetupError(
                "TD3Loss draws its noise anew for each micro-batch. Pass policy_noise=0, and "
                "prepare=RowNoise(size, [('next', 'noise')], std=..., clip=...) to the Term."
            )
        self.td3 = loss

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        yield from getattr(self.td3, self._trains).named_parameters(prefix=self._trains)


class TD3CriticLoss(_TD3Half):
    """The critics' half of a `TD3Loss`, as a loss of its own."""

    _trains = "qvalue_network_params"

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        loss, details = self.td3.value_loss(tensordict)
        errors: Tensor = details["td_error"].detach().max(0).values
        tensordict.set(self.tensor_keys.priority, errors)
        value = weighted_mean(self.td3, details["pred_value"].mean(0), tensordict)
        return TensorDict(loss_qvalue=loss, pred_value=value)


class TD3ActorLoss(_TD3Half):
    """The actor's half of a `TD3Loss`, which can take part in fewer updates."""

    _trains = "actor_network_params"

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return TensorDict(loss_actor=self.td3.actor_loss(tensordict)[0])


class LeanSoftUpdate(SoftUpdate):
    """TorchRL's `SoftUpdate` as one call for all tensors, with the same result.

    A loss without target networks, such as `CrossQLoss`, leaves it nothing to do.
    """

    def __init__(self, loss: LossModule, *, tau: float) -> None:
        self._pairs: tuple[list[Tensor], list[Tensor]] = [], []
        self.initialized = True
        if any(name.startswith("target_") for name, _ in loss.named_children()):
            super().__init__(loss, tau=tau)
            self._pairs = torchrl_internals.sources_and_targets(self)

    @torch.no_grad()
    def step(self) -> None:
        sources, targets = self._pairs
        if targets:
            torch._foreach_lerp_(targets, sources, 1 - self.eps)


def run_q_networks_in_turn(loss: Any) -> None:
    """Make a SAC or TD3 loss call its stacked Q networks one after another, instead of by vmap."""
    torchrl_internals.replace_q_vmap(loss, _InTurn(loss.qvalue_network))


class _InTurn:
    def __init__(self, network: Any) -> None:
        self._network = network
        keys = TensorDict.from_module(network).keys(True, True)
        self._keys = {key if isinstance(key, str) else ".".join(key): key for key in keys}

    def __call__(self, batch: TensorDictBase, stacked: TensorDictBase) -> dict[NestedKey, Tensor]:
        (written,) = self._network.out_keys
        copies = zip(*(stacked.get(key).unbind() for key in self._keys.values()), strict=True)
        values = []
        for tensors in copies:
            weights = dict(zip(self._keys, tensors, strict=True))
            result = torch.func.functional_call(self._network, weights, batch, tie_weights=False)
            values.append(result.pop(written))
        return {written: torch.stack(values)}
