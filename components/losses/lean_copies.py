"""Cheaper ways to run and to move the copies of a network that TorchRL's losses keep.

With small networks, TorchRL's own take longer than the arithmetic of an update.
"""

from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.objectives import LossModule, SoftUpdate

from truestep.components import torchrl_internals


class LeanSoftUpdate(SoftUpdate):
    """TorchRL's `SoftUpdate` as one call for all tensors, with the same result."""

    def __init__(self, loss: LossModule, *, tau: float) -> None:
        super().__init__(loss, tau=tau)
        self._pairs = torchrl_internals.sources_and_targets(self)

    @torch.no_grad()
    def step(self) -> None:
        sources, targets = self._pairs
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
