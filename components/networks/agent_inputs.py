"""What a network over agents is given: who is active, where each is, and the other groups."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.nn import functional

from truestep.components.constants import Constants
from truestep.components.envs.spaces import Spaces, Tree, leaves, lookup
from truestep.components.errors import SetupError
from truestep.components.networks.preprocessor import Preprocessor

ALL_GROUPS = "all_groups"
"""The entry of a batch that holds each group's "observation" and "active", by its name."""


def requests_of(network: nn.Module) -> dict[str, bool]:
    """Which of "active" and "positions" its `forward` takes, and whether each is required."""
    if isinstance(network, torch.jit.ScriptModule):  # It has no signature to inspect.
        return {}
    parameters = inspect.signature(network.forward).parameters
    return {
        name: parameters[name].default is inspect.Parameter.empty
        for name in ("active", "positions")
        if name in parameters
    }


class Positions(Constants):
    """Picks `[..., agents, dimensions]` positions out of raw observations.

    Args:
        space: One agent's observation space.
        where: The name of an entry of a Dict, or indices into a vector. In a Dict, that vector
            is the entry "observation", as PettingZoo has it beside a mask. Of stacked frames, the
            newest is read.
    """

    def __init__(self, space: Space[Any], where: str | Sequence[int]) -> None:
        super().__init__()
        path: tuple[str, ...] = ()
        if isinstance(where, str):
            path = (where,)
        elif isinstance(space, spaces.Dict):
            path = ("observation",)
        parts = {leaf.path: leaf for leaf in leaves(space) if len(leaf.shape) in (1, 2)}
        if path not in parts:
            entries = [found[0] for found in parts if len(found) == 1]
            wanted = f"one of the entries {entries}" if entries else "indices, such as [0, 1]"
            raise SetupError(f"agent_positions: the observation is {space}, so give {wanted}")
        self._key, self._stacked = parts[path].key, len(parts[path].shape) == 2
        length = parts[path].shape[-1]
        indices = range(length) if isinstance(where, str) else where
        if not indices or not all(0 <= index < length for index in indices):
            raise SetupError(
                f"agent_positions: give indices from 0 to {length - 1}, but got {list(indices)}"
            )
        self.size, self._indices = len(indices), torch.tensor(indices)
        self._like = torch.zeros(0)  # Its dtype follows the module's.

    def forward(self, observation: Tree) -> Tensor:
        values: Tensor = lookup(observation, self._key)
        if self._stacked:
            values = values[..., -1, :]
        return values.index_select(-1, self._indices).to(self._like.dtype)


class AllAgents(nn.Module):
    """The agents of several groups as one `[..., agents, features]` tensor, in the groups' order.

    Each group has columns of its own, which are zero for the others, so a linear layer embeds each
    group in its own way. The last of them is 1, and tells the groups apart.

    Args:
        groups: The spaces of each group.
        normalize: Whether each group's observations are standardised.
        positions: Where they are in each group's observation, by its name. See `Positions`.

    Attributes:
        space: Of one agent's features.
        agents: The size of each group.
        position_size: How many numbers a position has, if positions are known.
    """

    key = ALL_GROUPS

    def __init__(
        self,
        groups: Mapping[str, Spaces],
        *,
        normalize: bool = False,
        positions: Mapping[str, str | Sequence[int]] | None = None,
    ) -> None:
        super().__init__()
        self._names = list(groups)
        preprocessors = [
            Preprocessor(group.observation, normalize=normalize, under=(ALL_GROUPS, name))
            for name, group in groups.items()
        ]
        if any(preprocessor.has_images for preprocessor in preprocessors):
            raise SetupError(
                "a critic over the agents of several groups cannot read images. With "
                "centralized_critic: false, it reads those of its own group."
            )
        self.preprocessors = nn.ModuleList(preprocessors)
        self._widths = [(one.space.shape or (0,))[0] + 1 for one in preprocessors]
        self.space = spaces.Box(-np.inf, np.inf, (sum(self._widths),))
        self.agents = [group.agents or 1 for group in groups.values()]
        readers = []
        if positions is not None:
            readers = [Positions(groups[name].observation, positions[name]) for name in groups]
        if len({reader.size for reader in readers}) > 1:
            raise SetupError(
                "agent_positions: a critic over several groups needs equally many numbers from "
                f"each, but got {positions}"
            )
        self._positions = nn.ModuleList(readers)
        self.position_size = readers[0].size if readers else None

    def forward(self, groups: Tree) -> tuple[Tensor, Tensor, Tensor | None]:
        """The features, which agents are active, and their positions if those are known."""
        features, active = [], []
        for index, (name, read) in enumerate(zip(self._names, self.preprocessors, strict=True)):
            own = read(groups[name]["observation"])
            flags = groups[name].get("active", None)
            active.append(
                torch.ones_like(own[..., :1], dtype=torch.bool) if flags is None else flags
            )
            own = functional.pad(own, (0, 1), value=1.0)
            columns = sum(self._widths[:index]), sum(self._widths[index + 1 :])
            features.append(functional.pad(own, columns))
        positions = [
            read(groups[name]["observation"])
            for name, read in zip(self._names, self._positions, strict=False)
        ]
        return (
            torch.cat(features, -2),
            torch.cat(active, -2)[..., 0],
            torch.cat(positions, -2) if positions else None,
        )
