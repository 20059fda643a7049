"""A loss as the stepper sees it: its weight, its mask and its denominator."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import LossModule
from torchrl.objectives.common import AUTO_LOSS_MASK_KEYS

from truestep.components import torchrl_internals
from truestep.components.errors import SetupError
from truestep.components.optim.schedules import Schedule

Exemption = nn.Module | nn.Parameter | str
Exemptions = Exemption | Iterable[Exemption]


@dataclass
class Term:
    """A loss, and what the stepper should know about it.

    Args:
        loss: Maps a TensorDict to a TensorDict. Entries whose key starts with `loss` are means
            and are optimised; the others are metrics.
        weight: Multiplies the loss. A number or a schedule.
        count: What the loss's mean divides by, for a given batch. By default the number of valid
            elements, or the sum of their priority weights if the loss divides by that.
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
    divides_by_weights: bool | None = field(default=None, init=False, repr=False)
    updates: int = field(default=0, init=False, repr=False)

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
    weights = _product([valid_mask(term.loss, batch), _priority_weights(term, batch)])
    if weights is None:
        return float(batch.shape.numel())
    return float(weights.cpu().sum(dtype=torch.float64))


def _priority_weights(term: Term, batch: TensorDictBase) -> Tensor | None:
    if says_how_it_weighs(term.loss):
        return torchrl_internals.priority_weights(term.loss, batch)
    return None if term.divides_by_weights is False else batch.get("priority_weight", None)


def says_how_it_weighs(loss: nn.Module) -> bool:
    """TorchRL's losses and Truestep's have a key for priority weights if they apply them."""
    is_known = type(loss).__module__.startswith(("torchrl.", "truestep."))
    return isinstance(loss, LossModule) and (
        is_known or hasattr(loss.tensor_keys, "priority_weight")
    )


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


def require_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise SetupError(f"{name} must be a whole number of at least 1, but got {value!r}")


@contextmanager
def without_effects(module: nn.Module) -> Iterator[list[Tensor]]:
    """Run a module once more than training asks for. Gives the buffers that this changed."""
    buffers = {b: b.clone() for inner in all_modules(module) for b in inner.buffers(False)}
    changed: list[Tensor] = []
    with torch.random.fork_rng():
        try:
            yield changed
        finally:
            changed += [b for b, before in buffers.items() if not torch.equal(b, before)]
            for buffer in changed:
                buffer.detach().copy_(buffers[buffer])
