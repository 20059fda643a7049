"""Observations that reach a network with their structure kept."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import nn

from truestep.components.envs.spaces import Leaf, Tree, leaves, lookup, nest, unnest
from truestep.components.envs.specs import observation_dtype
from truestep.components.networks.preprocessor import Preprocessor


@dataclass(frozen=True)
class KeepStructure:
    """Marks a network that reads a Dict or Tuple observation as it is, and not as one vector.

    Each entry keeps its name, its shape and its values, behind a batch dimension: nothing is
    standardised, scaled or one-hot encoded. Flags are `bool`, and other whole numbers are `int64`,
    except bytes.

    Args:
        network: A module, or a function that makes one from the observation's space.
    """

    network: nn.Module | Callable[[Any], nn.Module]


class StructuredPreprocessor(Preprocessor):
    """Gives the entries of an observation in the types that `KeepStructure` describes."""

    def __init__(self, space: Space[Any], *, entries: Sequence[str] | None = None) -> None:
        super().__init__(space, entries=entries)
        self.space = self.input_space
        self._parts = leaves(self.space)

    def forward(self, observation: Tree) -> Tree:
        values = [
            lookup(observation, leaf.key).to(input_dtype(leaf, self._like.dtype))
            for leaf in self._parts
        ]
        return unnest(self.space, nest(self._parts, values))


def input_dtype(leaf: Leaf, floats: torch.dtype) -> torch.dtype:
    """The type in which a network is given this part of its input space."""
    if isinstance(leaf.space, spaces.MultiBinary) or leaf.space.dtype == np.bool_:
        return torch.bool
    stored = observation_dtype(leaf)
    return floats if stored.is_floating_point else stored
