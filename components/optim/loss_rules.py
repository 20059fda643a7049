"""What particular losses and layers need, for their gradient not to depend on the split.

The stepper knows no algorithm. All that it must allow for in TorchRL's losses is here.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.modules import BatchRenorm1d
from torchrl.objectives import (
    A2CLoss,
    ClipPPOLoss,
    CQLLoss,
    CrossQLoss,
    DiscreteCQLLoss,
    DiscreteIQLLoss,
    DistributionalDQNLoss,
    DQNLoss,
    KLPENPPOLoss,
    LossModule,
    PPOLoss,
    QMixerLoss,
    REDQLoss,
    ReinforceLoss,
    RNDLoss,
    SACLoss,
    TD3BCLoss,
    TD3Loss,
)

from truestep.components import torchrl_internals
from truestep.components.errors import SetupError
from truestep.components.optim.term import (
    Term,
    all_modules,
    says_how_it_weighs,
    valid_mask,
    without_effects,
)

_POLICY_GRADIENTS = (PPOLoss, A2CLoss, ReinforceLoss)
_INDEXING = (DQNLoss, DistributionalDQNLoss, DiscreteCQLLoss, DiscreteIQLLoss)
_KL_PENALTIES = (1e-6, 1e6)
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
        _fit_to_the_actor(name, module)
        if getattr(module, "value_norm", None) is not None:
            raise SetupError(
                f"loss {name!r} has a value_norm, whose statistics move on every micro-batch. Pass "
                "value_norm=None and scale the rewards: Advantages(normalize_rewards=True)."
            )
    reduction = getattr(loss, "reduction", "mean")
    if reduction in ("sum", "none"):
        raise SetupError(f"loss {name!r} has reduction={reduction!r}; pass reduction='mean'")


def _fit_to_the_actor(name: str, loss: LossModule) -> None:
    """Where one of TorchRL's losses would otherwise score or look up another action."""
    actor: Any = getattr(loss, "actor_network", None) or getattr(loss, "value_network", None)
    reads_action = getattr(getattr(loss, "tensor_keys", None), "action", None) == "action"
    if isinstance(loss, ReinforceLoss) and reads_action and hasattr(actor, "dist_sample_keys"):
        loss.set_keys(action=actor.dist_sample_keys[0])
    if isinstance(loss, DiscreteIQLLoss) and "action_value" in loss.qvalue_network.out_keys:
        loss.set_keys(state_action_value="action_value")
    first = getattr(getattr(getattr(actor, "spaces", None), "action", None), "start", 0)
    if isinstance(loss, _INDEXING) and reads_action and first:
        raise SetupError(
            f"loss {name!r} takes an action for an index, but the actions are numbered from "
            f"{first}. Number them from 0, or use the recipe's own loss."
        )
    if isinstance(loss, QMixerLoss) and hasattr(loss.local_value_network, "spaces"):
        raise SetupError(
            f"loss {name!r}: QMixerLoss ignores the masks of agents and wants one reward for the "
            "team. TeamQLoss does the same job, with any of TorchRL's mixers in a TeamMixer."
        )
    if isinstance(loss, SACLoss | CQLLoss | CrossQLoss | REDQLoss):
        _ = loss.target_entropy  # Its buffer is made at the first read, and a resume needs it.


def require_rows_apart(name: str, loss: nn.Module) -> None:
    """For a loss whose windows are split: nothing in it may depend on a pass's other rows."""
    cannot = "so its updates cannot be split by accumulate, micro_batch_size or ranks"
    for layer in all_modules(loss):
        if compares_rows(layer):
            raise SetupError(
                f"loss {name!r} contains {type(layer).__name__}, which compares the rows of a "
                f"pass, {cannot}. Leave those out, use LayerNorm or GroupNorm, or freeze the "
                "layer with eval()."
            )
        if habit := _whole_pass_habit(layer):
            raise SetupError(f"loss {name!r}: {type(layer).__name__} {habit}, {cannot}")


def _whole_pass_habit(loss: nn.Module) -> str | None:
    if isinstance(loss, TD3BCLoss):
        return "divides by the mean value of a pass"
    if isinstance(loss, CQLLoss):
        return "draws random actions for a whole pass at once"
    if isinstance(loss, TD3Loss) and loss.policy_noise:
        return "with policy_noise draws for a whole pass at once, unlike RowNoise"
    if isinstance(loss, RNDLoss) and loss.update_fraction < 1:
        return "with an update_fraction below 1 draws the rows of a pass"
    return None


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
    if isinstance(loss, _POLICY_GRADIENTS) and batch.get(loss.tensor_keys.advantage, None) is None:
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


def call_loss(term: Term, batch: TensorDictBase) -> Any:
    """One pass of the term's loss."""
    loss = term.loss
    if isinstance(loss, KLPENPPOLoss):
        return _with_a_fixed_penalty(loss, batch)
    if isinstance(loss, REDQLoss):  # All passes of an update must choose the same critics.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(term.updates)
            return loss(batch)
    if isinstance(loss, CQLLoss):  # It repeats each row, and wants another action every time.
        inputs = batch.exclude("noise", ("next", "noise"))
        result = loss(inputs)
        batch.update(inputs.select(loss.tensor_keys.priority))
        return result
    if isinstance(loss, PPOLoss | A2CLoss) and valid_mask(loss, batch) is not None:
        return _with_masked_metrics(loss, batch)
    return loss(batch)


def runs_python(loss: nn.Module) -> bool:
    """Whether `call_loss` does something for this loss that a traced graph would not."""
    return isinstance(loss, KLPENPPOLoss | REDQLoss)


def _with_a_fixed_penalty(loss: KLPENPPOLoss, batch: TensorDictBase) -> TensorDictBase:
    """TorchRL adapts the penalty at every call, and `after_update` does it once instead."""
    factors = loss.increment, loss.decrement
    loss.increment = loss.decrement = 1.0
    try:
        result = _with_masked_metrics(loss, batch)
    finally:
        loss.increment, loss.decrement = factors
    mean = torchrl_internals.reduce_like(loss, result.get("kl"), batch, "mean")
    return result.set("kl", mean).set("beta", loss.beta.clone())


def after_update(name: str, term: Term, metrics: Mapping[str, float]) -> None:
    """What a loss does once for each update, from the metrics of the whole window."""
    loss, kl = term.loss, metrics.get(f"{name}/kl")
    if isinstance(loss, KLPENPPOLoss) and kl is not None:
        if kl > 1.5 * loss.dtarg:
            loss.beta.mul_(loss.increment)
        elif kl < loss.dtarg / 1.5:
            loss.beta.mul_(loss.decrement)
        loss.beta.clamp_(*_KL_PENALTIES)  # From 0 or infinity it could never return.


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
