"""Everything that learns for one agent group."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensordict import TensorDictBase
from torch import nn

from truestep.components.errors import SetupError
from truestep.components.networks.preprocessor import Preprocessor
from truestep.components.optim.ranks import Ranks
from truestep.components.optim.stepper import Stepper


@dataclass(kw_only=True)
class Learner:
    """
    Attributes:
        actor: The policy that is evaluated and exported.
        critic: Saved with the actor. Its normalisers are kept up to date, like the actor's.
        advantage: Adds advantages and value targets to an `[envs, steps]` batch. On-policy only.
        buffer: Any TorchRL replay buffer.
        stepper: None freezes the group: it acts and does not learn.
        minibatch_size: Rows per minibatch, over all ranks.
        epochs: Passes over each collected batch. On-policy only.
        init_from: A run or a checkpoint to take this group's weights from.
    """

    actor: nn.Module
    critic: nn.Module | None = None
    advantage: Callable[[TensorDictBase], TensorDictBase] | None = None
    buffer: Any = None
    stepper: Stepper | None = None
    minibatch_size: int = 256
    epochs: int = 1
    init_from: Path | None = None

    def update_normalizers(self, rows: TensorDictBase, ranks: Ranks | None = None) -> None:
        modules = (m for network in self._networks().values() for m in network.modules())
        for module in dict.fromkeys(modules):
            if isinstance(module, Preprocessor):
                module.update(rows, ranks)

    def _networks(self) -> dict[str, nn.Module]:
        return {"actor": self.actor} | ({} if self.critic is None else {"critic": self.critic})

    def state_dict(self) -> dict[str, Any]:
        state = copy.deepcopy({name: net.state_dict() for name, net in self._networks().items()})
        return state | ({} if self.stepper is None else {"stepper": self.stepper.state_dict()})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, network in self._networks().items():
            if name in state:
                _load(name, network, state[name])
        if self.stepper is not None and "stepper" in state:
            try:
                self.stepper.load_state_dict(state["stepper"])
            except (KeyError, RuntimeError, ValueError) as error:
                raise SetupError(f"the saved losses and optimizers do not fit: {error}") from error

    def load_actor(self, state: Mapping[str, Any]) -> None:
        _load("actor", self.actor, state["actor"])


def _load(name: str, network: nn.Module, state: Mapping[str, Any]) -> None:
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        first = next(line.strip() for line in str(error).splitlines()[::-1] if line.strip())
        raise SetupError(f"the saved {name} does not fit this one: {first}") from error
