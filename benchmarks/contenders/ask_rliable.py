"""rliable's statistics of the scores on standard input, twice, to show its sampling error."""

import itertools
import json
import sys

import numpy as np
from rliable import library, metrics


def rows(estimates: dict, intervals: dict) -> list:
    """A value and the ends of its interval in each row."""
    return np.concatenate([np.vstack([estimates[k], intervals[k]]).T for k in estimates]).tolist()


def statistics(scores: list[np.ndarray], thresholds: list[float], seed: int) -> dict:
    np.random.seed(seed)
    methods, pairs = dict(enumerate(scores)), dict(enumerate(itertools.pairwise(scores)))
    means = library.get_interval_estimates(
        methods, lambda own: np.array([metrics.aggregate_iqm(own)]), reps=2000
    )
    profiles = library.create_performance_profile(methods, thresholds, reps=500)
    chances = library.get_interval_estimates(
        {key: list(pair) for key, pair in pairs.items()},
        metrics.probability_of_improvement,
        reps=500,
    )
    return {
        "interquartile means": rows(*means),
        "profiles": rows(*profiles),
        "probabilities": rows(*chances),
    }


if __name__ == "__main__":
    scores, thresholds = json.load(sys.stdin)
    arrays = [np.array(own) for own in scores]
    json.dump([statistics(arrays, thresholds, seed) for seed in (0, 1)], sys.stdout)
