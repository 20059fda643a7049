"""The losses' outputs, combined over passes and ranks as if there had been one pass."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.components.optim.hooks import ScheduleHook
from truestep.components.ranks import Ranks

# Rows are the means of the squared error, the target and the squared target; columns are
# dimensions. Means can be combined over passes; the explained variance itself cannot.
VARIANCE_MOMENTS = "variance_moments"

NOT_COMBINABLE = {"ESS", "explained_variance"}


def is_maximum(key: str) -> bool:
    entry = key.rpartition("/")[2]
    return entry.startswith("max_") or entry.endswith("_max")


class WindowMetrics:
    def __init__(self) -> None:
        self._entries: list[tuple[str, float, Tensor]] = []

    def add(self, name: str, outputs: Mapping[str, Tensor], count: float) -> None:
        for key, value in outputs.items():
            if key not in NOT_COMBINABLE:
                if value.dim() and key != VARIANCE_MOMENTS:
                    value = value.cpu().double().mean()
                self._entries.append((f"{name}/{key}", count, value))

    def combine(self, ranks: Ranks) -> dict[str, float]:
        passes: dict[str, list[tuple[float, Any]]] = defaultdict(list)
        for entries in ranks.gather(self._on_host()):
            for key, count, value in entries:
                passes[key].append((count, value))
        metrics = {}
        for key, parts in passes.items():
            mean = sum(count * value for count, value in parts) / sum(count for count, _ in parts)
            if key.endswith(VARIANCE_MOMENTS):
                key = key.removesuffix(VARIANCE_MOMENTS) + "explained_variance"
                mean = explained_variance(torch.from_numpy(mean))
            metrics[key] = max(value for _, value in parts) if is_maximum(key) else float(mean)
        return metrics

    def _on_host(self) -> list[tuple[str, float, Any]]:
        """The entries as numbers, through one copy from the device."""
        scalars = [value for _, _, value in self._entries if not value.dim()]
        device = scalars[0].device if scalars else None
        numbers = iter(torch.stack([s.to(device) for s in scalars]).tolist() if scalars else ())
        return [
            (key, count, np.array(value.tolist()) if value.dim() else next(numbers))
            for key, count, value in self._entries
        ]


def settings_used(stepper: Any, weights: Mapping[str, float], minibatches: int) -> dict[str, float]:
    """The rates, the accumulation, the weights and the scheduled values of a stepper's update."""
    first_group = next(iter(stepper.optimizers.values())).param_groups[0]
    values = {"lr": float(first_group["lr"])} if "lr" in first_group else {}
    for name, optimizer in stepper.optimizers.items():
        if name and "lr" in optimizer.param_groups[0]:
            values[f"lr/{name}"] = float(optimizer.param_groups[0]["lr"])
    values["accumulate"] = minibatches
    values |= {f"{n}_weight": w for n, w in weights.items() if stepper.terms[n].weight != 1.0}
    for hook in stepper.before_update:
        if isinstance(hook, ScheduleHook) and hook.value is not None:
            values[hook.name] = hook.value
    return values


def with_totals(
    metrics: dict[str, float], weights: Mapping[str, float], norms: Mapping[str, float]
) -> dict[str, float]:
    """Add the weighted sum of the losses, and the gradient's norm in all and by optimizer."""
    total = sum(
        weight * value
        for name, weight in weights.items()
        for key, value in metrics.items()
        if key.startswith(f"{name}/loss")
    )
    by_optimizer = {f"grad_norm/{name}": norm for name, norm in norms.items() if name}
    return metrics | {"loss": total, "grad_norm": math.hypot(*norms.values())} | by_optimizer


def explained_variance(moments: Tensor) -> Tensor:
    """One minus the squared error over the target's variance. NaN for a constant target."""
    error, mean, square = moments
    variance = (square - mean**2).sum()
    return torch.where(variance > 1e-6 * square.sum(), 1 - error.sum() / variance, torch.nan)
