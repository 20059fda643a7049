"""Searching settings with Ray Tune."""

from truestep.pipelines.experiments.tune.tuner import SEARCHERS, Sweep

__all__ = ["SEARCHERS", "Sweep"]
