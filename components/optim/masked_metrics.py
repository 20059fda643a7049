"""The statistics of PPO and A2C over the valid elements. TorchRL takes them over all."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import LossModule

from truestep.components import torchrl_internals

_UNMASKED = ("clip_fraction", "entropy", "kl_approx", "max_ratio", "mean_ratio")


def forward_with_masked_metrics(loss: LossModule, batch: TensorDictBase) -> TensorDictBase:
    with torchrl_internals.watching_policy_loss(loss) as seen:
        result: TensorDictBase = loss(batch)

    def mean(values: Tensor) -> Tensor:
        return torchrl_internals.reduce_like(loss, values.detach(), batch, "mean")

    masked: dict[str, Tensor] = {
        name: mean(seen[name]) for name in ("entropy", "kl_approx") if name in seen
    }
    if "log_ratio" in seen:
        log_ratio = seen["log_ratio"].detach()
        ratio = log_ratio.exp()
        masked["mean_ratio"] = mean(ratio)
        masked["max_ratio"] = torchrl_internals.reduce_like(loss, ratio, batch, "none").max()
        if "clip_bounds" in seen:
            is_clipped = torch.clamp(log_ratio, *seen["clip_bounds"]) != log_ratio
            masked["clip_fraction"] = mean(is_clipped.to(ratio.dtype))
    for name in _UNMASKED:
        if name in result and name in masked:
            result.set(name, masked[name])
        elif name in result:
            del result[name]
    return result
