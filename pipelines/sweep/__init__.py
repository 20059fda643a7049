"""Searching settings with Ray Tune."""

from truestep.pipelines.sweep.tuner import SEARCHERS, Sweep

__all__ = ["SEARCHERS", "Sweep"]
