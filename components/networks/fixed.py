"""A group of agents that a function plays, instead of a network."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from truestep.components.envs.spaces import Leaf, Spaces, Tree, leaves, lookup, nest, unnest
from truestep.components.envs.specs import action_dtype
from truestep.components.errors import SetupError
from truestep.components.networks.actor import Policy
from truestep.components.user_code import user_code_failed


class FixedPolicy(Policy):
    """Acts by a function, and has nothing to learn.

    Args:
        player: A function from observations to actions, both with one row for each agent of each
            environment. If it has an argument `action_mask`, it gets that too. Or a subclass of
            VMAS's `BaseHeuristicPolicy`.
        agent: The spaces of the group.
        stacked: Whether observations are stacks of frames, of which the player gets the newest.
    """

    def __init__(self, player: Any, agent: Spaces, stacked: bool = False) -> None:
        super().__init__()
        self.spaces, self._stacked = agent, stacked
        self._name = getattr(player, "__name__", repr(player))
        self._function = _as_function(player, agent.action, self._name)
        self._wants_mask = "action_mask" in inspect.signature(self._function).parameters
        self._seen, self._done = leaves(agent.observation), leaves(agent.action)
        self.in_keys = ["observation", *(["action_mask"] if agent.masked else [])]
        self.out_keys = ["action"]

    def act(self, inputs: Tree, deterministic: bool = False) -> dict[str, Any]:
        parts = [lookup(inputs["observation"], leaf.key) for leaf in self._seen]
        batch = parts[0].shape[: parts[0].dim() - len(self._seen[0].shape)]
        rows = [x.reshape(-1, *leaf.shape) for x, leaf in zip(parts, self._seen, strict=True)]
        # Copies, since a player may edit what it is given.
        rows = [(x[:, -1] if self._stacked else x).clone() for x in rows]
        options = {}
        if self._wants_mask and self.spaces.masked:
            options["action_mask"] = inputs["action_mask"].flatten(0, -2).clone()
        try:
            action = self._function(
                unnest(self.spaces.observation, nest(self._seen, rows)), **options
            )
            values = [torch.as_tensor(lookup(action, leaf.path)) for leaf in self._done]
        except Exception as error:
            raise user_code_failed(f"played_by: {self._name}", error) from error
        pairs = zip(values, self._done, strict=True)
        shaped = [self._shaped(x, leaf, batch).to(rows[0].device) for x, leaf in pairs]
        return {"action": nest(self._done, shaped)}

    def _shaped(self, action: Tensor, leaf: Leaf, batch: torch.Size) -> Tensor:
        if action.shape[1:].numel() != leaf.size or action.shape[:1] != (batch.numel(),):
            raise SetupError(
                f"played_by: {self._name} gave {leaf.describe('an action')} of shape "
                f"{tuple(action.shape)}, but {batch.numel()} agents with the space {leaf.space} "
                f"need {(batch.numel(), *leaf.shape)}"
            )
        return action.reshape(*batch, *leaf.shape).to(action_dtype(leaf))


def _as_function(player: Any, action: spaces.Space[Any], name: str) -> Callable[..., Any]:
    if isinstance(player, type) and hasattr(player, "compute_action"):
        limit = float(action.high.flat[0]) if isinstance(action, spaces.Box) else 1.0
        try:
            heuristic = player(continuous_action=isinstance(action, spaces.Box))
        except Exception as error:
            raise user_code_failed(f"played_by: making {name}", error) from error
        return partial(heuristic.compute_action, u_range=limit)
    if isinstance(player, type) or not callable(player):
        raise SetupError(
            f"played_by: {name} is neither a function nor a subclass of VMAS's BaseHeuristicPolicy"
        )
    function: Callable[..., Any] = player
    return function
