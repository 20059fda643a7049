"""A loss as the stepper sees it: its weight, its denominator, and what would spoil splitting."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from numbers import Real

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import A2CLoss, ClipPPOLoss, KLPENPPOLoss, LossModule, PPOLoss
from torchrl.objectives.common import AUTO_LOSS_MASK_KEYS

from truestep.components import torchrl_internals
from truestep.components.errors import SetupError
from truestep.components.optim.schedules import Schedule

Exemption = nn.Module | nn.Parameter | str
Exemptions = Exemption | Iterable[Exemption]

_SPLIT_SENSITIVE_LAYERS = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)


@dataclass
class Term:
    """A loss, and what the stepper should know about it.

    Args:
        loss: Maps a TensorDict to a TensorDict. Entries whose key starts with `loss` are means
            and are optimised; the others are metrics.
        weight: Multiplies the loss. A number or a schedule.
        count: What the loss's mean divides by, for a given batch. By default the number of valid
            elements, or the sum of their priority weights.
        prepare: Edits each minibatch in place before any split, to draw noise per row.
        allow_unused: Modules, parameters or name patterns that the loss need not reach.
        every: The loss takes part in every n-th update only, as TD3's actor does.
        metrics_only: The module is measured over the window, but nothing in it is optimised.
        shared: Adds entries to a batch that the loss would otherwise compute, such as features.
            Losses that have the same function and the same rows call it once for all of them.
    """

    loss: nn.Module
    weight: float | Schedule = 1.0
    _: KW_ONLY
    count: Callable[[TensorDictBase], float | Tensor] | None = None
    prepare: Callable[[TensorDictBase], object] | None = None
    allow_unused: Exemptions = ()
    every: int = 1
    metrics_only: bool = False
    shared: Callable[[TensorDictBase], TensorDictBase] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.loss, nn.Module):
            raise SetupError(f"a loss must be a torch.nn.Module, but got {self.loss!r}")
        if self.every < 1:
            raise SetupError(f"every must be at least 1, but got {self.every}")
        if not isinstance(self.weight, Schedule | Real | Tensor):
            raise SetupError(
                f"weight must be a number or a schedule, but got {self.weight!r}. For a function, "
                "use stepper.schedule(term, 'weight', function, clock=...)."
            )
        self.allow_unused = listed(self.allow_unused)


def listed(exemptions: Exemptions) -> list[Exemption]:
    """A lone name is not its letters, and a generator can be read more than once."""
    return (
        [exemptions] if isinstance(exemptions, nn.Module | nn.Parameter | str) else list(exemptions)
    )


def trainable_parameters(*modules: nn.Module | Term) -> list[nn.Parameter]:
    """The modules' parameters that require a gradient, each once, so none is stepped twice."""
    found = (p for m in modules for p in (m.loss if isinstance(m, Term) else m).parameters())
    return [parameter for parameter in dict.fromkeys(found) if parameter.requires_grad]


def all_modules(loss: nn.Module) -> Iterator[nn.Module]:
    """`loss.modules()`, with the networks that TorchRL's functional losses keep unregistered."""
    for module in loss.modules():
        yield module
        if isinstance(module, LossModule):
            for hidden in vars(module).values():
                if isinstance(hidden, nn.Module):
                    yield from hidden.modules()


def valid_mask(loss: nn.Module, batch: TensorDictBase) -> Tensor | None:
    """The elements that count under TorchRL's rule, or None if the batch has no mask."""
    keys = (
        torchrl_internals.mask_keys(loss) if isinstance(loss, LossModule) else AUTO_LOSS_MASK_KEYS
    )
    return _product(batch.get(key, None) for key in keys)


def count_of(term: Term, batch: TensorDictBase) -> float:
    if batch.shape.numel() == 0:
        return 0.0
    if term.count is not None:
        count = float(term.count(batch))
        if not 0 <= count < float("inf"):
            raise SetupError(f"a loss's count must be finite and not negative, but got {count}")
        return count
    weights = _product([valid_mask(term.loss, batch), _priority_weights(term.loss, batch)])
    if weights is None:
        return float(batch.shape.numel())
    return float(weights.cpu().sum(dtype=torch.float64))


def _priority_weights(loss: nn.Module, batch: TensorDictBase) -> Tensor | None:
    if isinstance(loss, LossModule):
        return torchrl_internals.priority_weights(loss, batch)
    weights: Tensor | None = batch.get("priority_weight", None)
    return weights


def _product(factors: Iterable[Tensor | None]) -> Tensor | None:
    """Multiply tensors that agree in their leading dimensions."""
    product = None
    for factor in factors:
        if factor is None:
            continue
        if product is None:
            product = factor
            continue
        short, long = sorted((product, factor), key=Tensor.dim)
        product = long * short.reshape(short.shape + (1,) * (long.dim() - short.dim()))
    return product


def check_splittable(name: str, loss: nn.Module) -> None:
    """Refuse a loss whose options make it depend on the split, and warn about such layers."""
    modules = list(all_modules(loss))
    for module in (m for m in modules if isinstance(m, LossModule)):
        if getattr(module, "normalize_advantage", False):
            raise SetupError(
                f"loss {name!r} has normalize_advantage=True, which standardises each micro-batch "
                "by itself. Pass normalize_advantage=False and standardise once per collected "
                "batch, with truestep.components.Advantages or GAE(average_gae=True)."
            )
        if isinstance(module, ClipPPOLoss):
            require_clip_epsilon(float(module.clip_epsilon))
        if isinstance(module, KLPENPPOLoss):
            raise SetupError(
                f"loss {name!r} adapts its KL penalty on every micro-batch. Use ClipPPOLoss, with "
                "KLStop if you want a limit on the divergence."
            )
        if getattr(module, "value_norm", None) is not None:
            raise SetupError(
                f"loss {name!r} has a value_norm, whose statistics move on every micro-batch. Pass "
                "value_norm=None and scale the rewards: Advantages(normalize_rewards=True)."
            )
    reduction = getattr(loss, "reduction", "mean")
    if reduction in ("sum", "none"):
        raise SetupError(f"loss {name!r} has reduction={reduction!r}; pass reduction='mean'")
    layers = {
        type(module).__name__
        for module in modules
        if isinstance(module, _SPLIT_SENSITIVE_LAYERS) and module.training
        if getattr(module, "p", 1) > 0
    }
    if layers:
        warnings.warn(
            f"loss {name!r} contains {' and '.join(sorted(layers))}, so its gradient depends on "
            "how the rows are split. LayerNorm and GroupNorm do not have this problem.",
            stacklevel=3,
        )


def require_clip_epsilon(value: float) -> None:
    # TorchRL takes the logarithm of 1 - clip_epsilon, and past 1 the actor gets no gradient.
    if not 0 <= value <= 1:
        raise SetupError(f"clip_epsilon must lie between 0 and 1, but got {value:g}")


def check_inputs(name: str, term: Term, batch: TensorDictBase) -> None:
    """Catch batches on which a loss would quietly do something else than it seems to."""
    loss = term.loss
    if term.count is None and not isinstance(loss, LossModule) and "priority_weight" in batch:
        warnings.warn(
            f"the batch has priority weights, so loss {name!r} is taken to divide by their sum, as "
            "TorchRL's losses do. If it takes a plain mean, pass Term(loss, count=len).",
            stacklevel=3,
        )
    # Without it, these would estimate advantages along the shuffled rows.
    if isinstance(loss, PPOLoss | A2CLoss) and batch.get(loss.tensor_keys.advantage, None) is None:
        raise SetupError(
            f"loss {name!r} needs the key {loss.tensor_keys.advantage!r}. Run an advantage "
            "estimator on the collected batch before it is shuffled."
        )


def require_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise SetupError(f"{name} must be a whole number of at least 1, but got {value!r}")
