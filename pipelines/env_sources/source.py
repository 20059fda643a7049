"""What a run asks of whatever makes its environments."""

from contextvars import ContextVar
from typing import Protocol, TypeVar

import torch
from torchrl.envs import EnvBase

Envs = TypeVar("Envs", bound=EnvBase, covariant=True)

evaluating = ContextVar("evaluating", default=False)
"""Set while a source makes environments for evaluation."""


class EnvSource(Protocol[Envs]):
    """Makes any TorchRL environment, for training and again for evaluation.

    It is a function that gives a batch of `len(members)` environments on `device`, with their
    transforms. With `render`, they must be able to draw themselves.
    """

    def __call__(
        self, members: range, seed: int, device: torch.device, render: bool = False
    ) -> Envs:
        """The environments with the indices `members`, of a batch that may span several ranks."""
