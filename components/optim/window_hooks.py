"""Hooks that look at the window which the stepper has just learnt from."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from truestep.components import torchrl_internals
from truestep.components.errors import SetupError
from truestep.components.optim.passes import priority_key
from truestep.components.optim.stepper import Stepper
from truestep.components.optim.term import Term, valid_mask


class KLLimit:
    """Sets `stepper.stop_requested` after an update whose policy has drifted past `target_kl`.

    The drift is the mean of `(r - 1) - log r` over the valid elements of the whole window, on
    all ranks, where r is PPO's probability ratio. It is reported as `early_stop/kl`.

    Attach it with `stepper.add_hook("kl_limit", KLLimit(ppo, 0.02))`.
    """

    def __init__(self, ppo: nn.Module, target_kl: float) -> None:
        self.target_kl = target_kl
        self._drift = _PolicyDrift(ppo)
        self._stepper: Stepper | None = None

    def attach(self, stepper: Stepper) -> None:
        """Have the stepper measure the drift. `Stepper.add_hook` calls this."""
        if "early_stop" in stepper.terms:
            raise SetupError("the stepper has a KL limit already, or a loss named 'early_stop'")
        stepper.terms["early_stop"] = Term(self._drift, count=self._drift.count, metrics_only=True)
        self._stepper = stepper

    def __call__(self) -> None:
        if self._stepper is None:
            raise SetupError("a KLLimit must be attached with stepper.add_hook(name, hook)")
        if self._stepper.metrics.get("early_stop/kl", 0.0) > self.target_kl:
            self._stepper.stop_requested = True


class _PolicyDrift(nn.Module):
    def __init__(self, ppo: Any) -> None:
        super().__init__()
        # In a closure, because the loss's parameters are not this module's.
        self._ppo: Callable[[], Any] = lambda: ppo

    def count(self, batch: TensorDictBase) -> float | Tensor:
        mask = valid_mask(self._ppo(), batch)
        return batch.shape.numel() if mask is None else mask.sum()

    def forward(self, batch: TensorDictBase) -> TensorDict:
        ppo = self._ppo()
        log_ratio = torchrl_internals.log_ratio(ppo, batch)
        drift = log_ratio.expm1() - log_ratio
        return TensorDict(kl=torchrl_internals.reduce_like(ppo, drift, batch))


class PriorityUpdate:
    """After an update, gives a prioritised buffer the TD errors of the window's rows, in order.

    Of a row with several agents, that is the largest error among those that count.
    """

    def __init__(self, stepper: Stepper, buffer: Any, key: str = "td_error") -> None:
        self._stepper, self._buffer, self._key = stepper, buffer, key

    def __call__(self) -> None:
        ranks = self._stepper.ranks
        for minibatch in self._stepper.window:
            errors = self._errors_by_row(minibatch)
            if self._stepper.replicated and ranks.size > 1:
                share = ranks.share(len(minibatch))
                own = None if errors is None else errors[share.start : share.stop]
                parts = [part for part in ranks.gather(own) if part is not None]
                errors = torch.cat(parts) if parts else None
            if errors is not None:
                self._buffer.update_priority(minibatch.get("index").cpu(), errors)

    def _errors_by_row(self, minibatch: TensorDictBase) -> Tensor | None:
        errors: Tensor | None = minibatch.get(self._key, None)
        writers = [t.loss for t in self._stepper.terms.values() if priority_key(t) == self._key]
        mask = valid_mask(writers[0] if writers else nn.Identity(), minibatch)
        if errors is None:
            # No loss has run if every row was masked.
            return None if mask is None else torch.zeros(len(minibatch))
        if mask is not None and errors.shape[: mask.dim()] == mask.shape:
            errors = errors.reshape(*mask.shape, -1).where(mask[..., None], 0.0)
        return errors.reshape(len(minibatch), -1).amax(1).cpu()
