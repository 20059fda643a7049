"""What an environment's transforms have learnt, for checkpoints and for evaluation."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torchrl.envs import CatFrames, Transform

from truestep.components.envs.any_env import each_transform
from truestep.components.errors import SetupError


class TransformStatistics:
    """The state of transforms as a stateful part, which fits any number of environments."""

    def __init__(self, transform: Transform) -> None:
        # Stacked frames belong to an open episode, and a reset makes them anew.
        self._transforms = [t for t in each_transform(transform) if not isinstance(t, CatFrames)]

    def state_dict(self) -> list[Any]:
        return [copy.deepcopy(dict(transform.state_dict())) for transform in self._transforms]

    def load_state_dict(self, states: list[Any]) -> None:
        if len(states) != len(self._transforms):
            raise SetupError("the environment has other transforms than the saved statistics")
        for transform, state in zip(self._transforms, states, strict=True):
            transform.load_state_dict(_fitted(copy.deepcopy(state), transform.state_dict()))

    def freeze(self) -> None:
        for transform in self._transforms:
            if hasattr(transform, "freeze"):
                transform.freeze()


def _fitted(saved: Any, own: Any) -> Any:
    """Statistics that are kept for each environment are repeated or cut to the present number."""
    if isinstance(saved, Mapping) and isinstance(own, Mapping):
        return {key: _fitted(value, own.get(key)) for key, value in saved.items()}
    if (
        isinstance(saved, Tensor)
        and isinstance(own, Tensor)
        and not torch.nn.parameter.is_lazy(own)
    ):
        differs_in_envs = saved.shape != own.shape and saved.shape[1:] == own.shape[1:]
        if differs_in_envs and saved.dim() == own.dim():
            return saved[torch.arange(len(own)) % len(saved)]
    return saved
