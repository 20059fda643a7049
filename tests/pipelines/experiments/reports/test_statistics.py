"""The statistics of a comparison, against values worked out by hand."""

import itertools
import math

import numpy as np
import pytest

from truestep.pipelines.experiments.reports.statistics import (
    interquartile_band,
    interquartile_mean,
    performance_profile,
    probability_of_improvement,
)


def tasks(*scores):
    return [np.array(runs, float) for runs in scores]


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([[1, 2, 6]], 3),  # A quarter of three runs is none.
        ([[100, 1, 2, -50]], 1.5),
        ([[9, 1, 5], [2, 8, 4], [7, 30, -3]], (2 + 4 + 5 + 7 + 8) / 5),
        # Each task counts as a half. A quarter is cut from either end, which leaves 2 and 10.
        ([[0, 0, 0, 2, 2, 2], [10, 20]], 6),
    ],
)
def test_the_interquartile_mean(scores, expected):
    assert interquartile_mean(tasks(*scores)).value == pytest.approx(expected, abs=1e-12)


def test_the_bootstrap_draws_within_each_task():
    # Drawn over all six runs, the mean would swing between the two tasks' levels.
    assert interquartile_mean(tasks([0, 0, 0], [1, 1, 1])) == pytest.approx((0.5, 0.5, 0.5))


def test_the_interval_is_that_of_all_possible_resamples():
    first, second = [0.0, 1.3, 2.1, 7.0], [0.4, 3.3, 3.9, 5.2]
    draws = itertools.product(*[first] * 4, *[second] * 4)
    every_mean = np.sort(list(draws), axis=1)[:, 2:6].mean(1)
    _, low, high = interquartile_mean(tasks(first, second))
    assert (every_mean < low - 1e-9).mean() < 0.03 and (every_mean <= low + 1e-9).mean() > 0.02
    assert (every_mean > high + 1e-9).mean() < 0.03 and (every_mean >= high - 1e-9).mean() > 0.02


def test_one_run_has_no_interval():
    value, low, high = interquartile_mean(tasks([3], [1, 5]))
    assert value == 3 and math.isnan(low) and math.isnan(high)


def test_a_band_is_the_same_at_each_point():
    band = interquartile_band(np.array([1, 2]), tasks([[100, 0], [1, 3], [2, 5], [-50, 9]]))
    assert band.value.tolist() == pytest.approx([1.5, 4])


def test_a_profile_counts_the_runs_strictly_above_each_threshold():
    profile = performance_profile(tasks([0, 1], [1, 2, 3, 4]), np.array([-1, 0, 1, 3.5, 4]))
    assert profile.value.tolist() == pytest.approx([1, 3 / 4, 3 / 8, 1 / 8, 0])
    assert (profile.low[1], profile.high[1]) == (0.5, 1)


def test_the_probability_of_improvement_counts_ties_as_half_and_tasks_alike():
    first, second = tasks([1, 3], [5, 5, 5]), tasks([0, 1, 4], [6, 7])
    # On the first task, 1 wins once and ties once, and 3 wins twice, of six pairs.
    value, low, high = probability_of_improvement(first, second)
    assert value == pytest.approx((3.5 / 6 + 0) / 2)
    assert 0 <= low < value < high <= 0.5
