"""A modular reinforcement-learning pipeline on TorchRL."""

__version__ = "0.2.0"
