"""Losses and targets that TorchRL lacks."""
