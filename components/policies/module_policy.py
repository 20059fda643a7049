"""Any TensorDict module as a `Policy`, so that a `LeanCollector` can act with it."""

from typing import Any

from tensordict import TensorDict
from torch import nn
from torchrl.envs import ExplorationType, set_exploration_type

from truestep.components.envs import trees
from truestep.components.envs.spaces import Tree
from truestep.components.networks.actor import Policy


def as_policy(actor: nn.Module, agent_shape: tuple[int, ...] = ()) -> Any:
    """The actor itself if it has `act`. `agent_shape` is that of its group."""
    return actor if getattr(actor, "can_act", False) else _ModulePolicy(actor, agent_shape)


class _ModulePolicy(Policy):
    def __init__(self, module: Any, agent_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.module, self._agent_shape = module, agent_shape
        self.in_keys, self.out_keys = list(module.in_keys), list(module.out_keys)

    def act(self, inputs: Tree, deterministic: bool = False) -> dict[str, Any]:
        rows = trees.leaves(inputs)[0].shape[0]
        kind = ExplorationType.DETERMINISTIC if deterministic else ExplorationType.RANDOM
        with set_exploration_type(kind):
            result = self.module(TensorDict(inputs, (rows, *self._agent_shape)))
        acted: dict[str, Any] = result.select(*self.out_keys, strict=False).to_dict()
        # What the module wrote over its inputs is not stored: a loss runs it on them again.
        return {key: value for key, value in acted.items() if key not in inputs}
