"""What particular losses and layers need, for their gradient not to depend on the split.

The stepper knows no algorithm. All that it must allow for in TorchRL's losses is here.
"""

import math
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.modules import BatchRenorm1d
from torchrl.objectives import A2CLoss, ClipPPOLoss, KLPENPPOLoss, LossModule, PPOLoss

from truestep.components import torchrl_internals
from truestep.components.errors import SetupError
from truestep.components.optim.term import (
    Term,
    all_modules,
    says_how_it_weighs,
    valid_mask,
    without_effects,
)

_UNMASKED = ("clip_fraction", "entropy", "kl_approx", "max_ratio", "mean_ratio")


def require_splittable(name: str, loss: nn.Module) -> None:
    """Refuse a loss whose options make it depend on the split."""
    for module in (m for m in all_modules(loss) if isinstance(m, LossModule)):
        if getattr(module, "normalize_advantage", False):
            raise SetupError(
                f"loss {name!r} has normalize_advantage=True, which standardises each micro-batch "
                "by itself. Pass normalize_advantage=False and standardise once per collected "
                "batch, with truestep.components.Advantages or GAE(average_gae=True)."
            )
        if isinstance(module, ClipPPOLoss):
            require_schedulable(module, "clip_epsilon", float(module.clip_epsilon))
        if isinstance(module, KLPENPPOLoss):
            raise SetupError(f"loss {name!r} adapts its KL penalty on every micro-batch")
        if getattr(module, "value_norm", None) is not None:
            raise SetupError(
                f"loss {name!r} has a value_norm, whose statistics move on every micro-batch. Pass "
                "value_norm=None and scale the rewards: Advantages(normalize_rewards=True)."
            )
    reduction = getattr(loss, "reduction", "mean")
    if reduction in ("sum", "none"):
        raise SetupError(f"loss {name!r} has reduction={reduction!r}; pass reduction='mean'")


def require_rows_apart(name: str, loss: nn.Module) -> None:
    """For a loss whose windows are split: no layer may compare a row with the others."""
    for layer in all_modules(loss):
        if compares_rows(layer):
            raise SetupError(
                f"loss {name!r} contains {type(layer).__name__}, which compares the rows of a "
                "pass, so its updates cannot be split by accumulate, micro_batch_size or ranks. "
                "Leave those out, use LayerNorm or GroupNorm, or freeze the layer with eval()."
            )


def compares_rows(layer: nn.Module) -> bool:
    if isinstance(layer, nn.modules.batchnorm._BatchNorm):
        return layer.training or not layer.track_running_stats
    return isinstance(layer, BatchRenorm1d) and layer.training


def require_schedulable(target: object, attribute: str, value: float) -> None:
    """Refuse a value that a loss would take, and then ignore or learn nothing from."""
    # TorchRL takes the logarithm of 1 - clip_epsilon, and past 1 the actor gets no gradient.
    if attribute == "clip_epsilon" and isinstance(target, ClipPPOLoss) and not 0 <= value <= 1:
        raise SetupError(f"clip_epsilon must lie between 0 and 1, but got {value:g}")
    if attribute == "entropy_coeff" and not getattr(target, "entropy_bonus", True):
        raise SetupError("entropy_coeff has no effect on a loss with entropy_bonus=False")


def require_inputs(name: str, term: Term, batch: TensorDictBase) -> None:
    """Catch batches on which a loss would quietly do something else than it seems to."""
    loss = term.loss
    is_undecided = term.divides_by_weights is None and not says_how_it_weighs(loss)
    if is_undecided and term.count is None and "priority_weight" in batch and len(batch) > 1:
        term.divides_by_weights = _divides_by_weights(loss, batch)
    # Without it, these would estimate advantages along the shuffled rows.
    if isinstance(loss, PPOLoss | A2CLoss) and batch.get(loss.tensor_keys.advantage, None) is None:
        raise SetupError(
            f"loss {name!r} needs the key {loss.tensor_keys.advantage!r}. Run an advantage "
            "estimator on the collected batch before it is shuffled."
        )


def _divides_by_weights(loss: nn.Module, batch: TensorDictBase) -> bool | None:
    """A weighted mean follows the ratios of its weights, but not their scale. None if it is 0."""

    def value_with(weights: Tensor) -> float:
        with without_effects(loss):
            outputs = loss(batch.copy().set("priority_weight", weights))
        return sum(float(x.detach().sum()) for key, x in outputs.items() if key.startswith("loss"))

    even = torch.ones_like(batch.get("priority_weight"))
    usual, scaled, uneven = map(value_with, (even, 4 * even, even.cumsum(0)))
    return None if usual == 0 else math.isclose(usual, scaled, rel_tol=1e-3) and usual != uneven


def call_loss(loss: nn.Module, batch: TensorDictBase) -> Any:
    if isinstance(loss, PPOLoss | A2CLoss) and valid_mask(loss, batch) is not None:
        return _with_masked_metrics(loss, batch)
    return loss(batch)


def _with_masked_metrics(loss: LossModule, batch: TensorDictBase) -> TensorDictBase:
    """TorchRL takes the statistics of PPO and A2C over all elements, valid or not."""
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
