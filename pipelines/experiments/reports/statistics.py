"""The statistics of Agarwal et al. (2021), "Deep RL at the edge of the statistical precipice".

Each function takes one method's scores as an array for each task, with a run in each row. The
intervals are 95% percentile intervals of a bootstrap that draws runs anew within each task. Every
task counts the same, however many runs it has.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from truestep.pipelines.experiments.reports.tables import Estimate

Array = NDArray[np.float64]

_RESAMPLES = 10_000
_RESAMPLES_FOR_BANDS = 1000


class Band(NamedTuple):
    """A curve with the ends of its 95% interval at each `x`. They are NaN where there is none."""

    x: Array
    value: Array
    low: Array
    high: Array


def interquartile_mean(scores: Sequence[Array]) -> Estimate:
    """The mean of all runs but the lowest and the highest quarter, rounded down."""
    value, low, high = _interquartile_means([s[:, None] for s in scores], _RESAMPLES)
    return Estimate(value.item(), low.item(), high.item())


def interquartile_band(x: Array, curves: Sequence[Array]) -> Band:
    """The same at each point of curves that are `[runs, len(x)]`."""
    return Band(x, *_interquartile_means(curves, _RESAMPLES_FOR_BANDS))


def performance_profile(scores: Sequence[Array], thresholds: Array) -> Band:
    """The fraction of runs whose score is above each threshold."""
    shares = np.concatenate(_resampled_shares(scores, _RESAMPLES_FOR_BANDS), axis=1) / len(scores)
    is_above = np.concatenate(scores)[:, None] > thresholds
    return Band(thresholds, *_with_interval(shares @ is_above, scores))


def probability_of_improvement(first: Sequence[Array], second: Sequence[Array]) -> Estimate:
    """How often a run of `first` beats one of `second` on the same task. A tie counts as half."""
    shares = _resampled_shares([*first, *second], _RESAMPLES // 5)
    by_task = []
    for task, (ours, theirs) in enumerate(zip(first, second, strict=True)):
        wins = (np.sign(ours[:, None] - theirs) + 1) / 2
        by_task.append((shares[task] @ wins * shares[len(first) + task]).sum(1))
    return Estimate(*map(float, _with_interval(np.mean(by_task, axis=0), [*first, *second])))


def bradley_terry(wins: Array) -> list[Estimate]:
    """Ratings on the Elo scale, from `[players, players, games]` scores between 0 and 1.

    Each pair also gets one drawn game, so that a player who never loses has a finite rating.
    """
    games = wins.shape[-1]
    (shares,) = _resampled_shares([np.zeros(games)], _RESAMPLES_FOR_BANDS)
    totals = (shares @ wins.sum(1).T) * games + len(wins) / 2
    logits = np.zeros_like(totals)
    for _ in range(50):  # Newton's method, where a constant term pins the mean to 0.
        probabilities = 1 / (1 + np.exp(logits[:, None, :] - logits[:, :, None]))
        spread = (games + 1) * probabilities * (1 - probabilities)
        curvature = np.eye(len(wins)) * spread.sum(2, keepdims=True) - spread + 1
        slope = totals - (games + 1) * probabilities.sum(2)
        logits += np.linalg.solve(curvature, slope[..., None])[..., 0]
    value, low, high = _with_interval((logits * 400 / np.log(10)).round(9) + 0.0, [np.zeros(games)])
    return [Estimate(*map(float, own)) for own in zip(value, low, high, strict=True)]


def _resampled_shares(scores: Sequence[Array], resamples: int) -> list[Array]:
    """For each task, each run's share in each resample. The first row is the sample itself."""
    generator = np.random.default_rng(0)
    shares = []
    for runs in map(len, scores):
        even = np.full(runs, 1 / runs)
        shares.append(np.vstack([even, generator.multinomial(runs, even, resamples) / runs]))
    return shares


def _interquartile_means(curves: Sequence[Array], resamples: int) -> tuple[Array, Array, Array]:
    shares = np.concatenate(_resampled_shares(curves, resamples), axis=1) / len(curves)
    runs = shares.shape[1]
    cut = runs // 4 / runs
    means = []
    for values in np.concatenate(curves).T:
        order = np.argsort(values)
        # Laid end to end from 0 to 1, each run counts by the part of its share between the cuts.
        ends = shares[:, order].cumsum(1).clip(cut, 1 - cut)
        weights = np.diff(ends, axis=1, prepend=cut) / (1 - 2 * cut)
        lowest = values[order[0]]  # Measured from it, equal scores give that score exactly.
        means.append(lowest + weights @ (values[order] - lowest))
    return _with_interval(np.stack(means, axis=1), curves)


def _with_interval(resampled: Array, scores: Sequence[Array]) -> tuple[Any, Any, Any]:
    low, high = np.percentile(resampled[1:], [2.5, 97.5], axis=0)
    if min(map(len, scores)) < 2:  # One run says nothing about how runs vary.
        low = high = np.full_like(low, np.nan)
    return resampled[0], low, high


def estimate(values: Any, statistic: str = "iqm") -> tuple[Any, Any, Any]:
    """A statistic over the last dimension, and the ends of its 95% bootstrap interval."""
    import torch  # Not at the top, so that comparing runs does without it.
    from torchrl.collectors import bootstrap_estimate

    samples, generator = torch.as_tensor(np.asarray(values)), torch.Generator().manual_seed(0)
    result = bootstrap_estimate(samples, statistic=statistic, generator=generator)
    return result["estimate"].numpy(), result["ci_low"].numpy(), result["ci_high"].numpy()
