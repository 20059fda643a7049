"""A group of agents that a function plays, instead of a network."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from truestep.components.constants import Constants
from truestep.components.envs.actions import ActionLayout
from truestep.components.envs.spaces import Leaf, Spaces, Tree, leaves, lookup, nest, unnest
from truestep.components.envs.specs import action_dtype
from truestep.components.errors import SetupError
from truestep.components.networks.actor import Policy
from truestep.components.user_code import user_code_failed

_ROUNDING = 1e-5  # An action that is this little out of bounds is clipped.


class FixedPolicy(Policy):
    """Acts by a function, and has nothing to learn.

    An active agent's action must lie in its space and keep to its mask. Where an inactive agent's
    does not lie in the space, another is put in its place.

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
        self._limits: Any = nn.ModuleList(map(_Limits, self._done))
        self._layout = ActionLayout(agent.action) if agent.masked else None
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
        active = inputs.get("active", None)
        if active is None:
            active = torch.ones((*batch, 1), dtype=torch.bool, device=rows[0].device)
        checked = [
            self._within_space(
                self._shaped(x, limits.leaf, batch).to(active.device), limits, active
            )
            for x, limits in zip(values, self._limits, strict=True)
        ]
        action = nest(self._done, checked)
        if self._layout is not None:
            self._require_allowed(action, self._layout, inputs["action_mask"], active)
        return {"action": action}

    def _shaped(self, action: Tensor, leaf: Leaf, batch: torch.Size) -> Tensor:
        if action.shape[1:].numel() != leaf.size or action.shape[:1] != (batch.numel(),):
            raise SetupError(
                f"played_by: {self._name} gave {leaf.describe('an action')} of shape "
                f"{tuple(action.shape)}, but {batch.numel()} agents with the space {leaf.space} "
                f"need {(batch.numel(), *leaf.shape)}"
            )
        return action.reshape(*batch, leaf.size)

    def _within_space(self, action: Tensor, limits: "_Limits", active: Tensor) -> Tensor:
        leaf, (nearest, fits) = limits.leaf, limits.nearest_to(action)
        wrong = (~fits & active).any(-1)
        if wrong.any():
            given = action[wrong][0].reshape(leaf.shape).tolist()
            raise SetupError(
                f"played_by: {self._name} gave {leaf.describe('the action')} {given}, which is not "
                f"in the space {leaf.space}"
            )
        return nearest.reshape(*action.shape[:-1], *leaf.shape)

    def _require_allowed(
        self, action: Tree, layout: ActionLayout, mask: Tensor, active: Tensor
    ) -> None:
        indices = layout.indices_of(action)
        allowed = layout.logits_by_choice(mask.to(layout.center.dtype))
        wrong = ((allowed.gather(-1, indices.unsqueeze(-1))[..., 0] == 0) & active).any(-1)
        if wrong.any():
            advice = "" if self._wants_mask else " To get masks, give it an argument action_mask."
            raise SetupError(
                f"played_by: {self._name} gave an action that the mask "
                f"{mask[wrong][0].int().tolist()} forbids.{advice}"
            )


class _Limits(Constants):
    """Those of one array of an action, flattened."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.leaf, self._dtype = leaf, action_dtype(leaf)
        if isinstance(leaf.space, spaces.Box):
            low, high = leaf.space.low, leaf.space.high
        else:
            sizes, low = map(np.array, leaf.choices())
            high = low + sizes - 1
        self._low, self._high = (
            torch.tensor(x.ravel().tolist(), dtype=self._dtype) for x in (low, high)
        )

    def nearest_to(self, action: Tensor) -> tuple[Tensor, Tensor]:
        """The nearest action in the space, and for each element whether it is the given one."""
        if action.dtype == torch.bool:
            action = action.long()
        # Wide enough that a number out of range does not wrap around into it.
        wide = self._dtype if self._dtype.is_floating_point else torch.int64
        nearest = action.nan_to_num(0, 0, 0).to(wide).clamp(self._low, self._high)
        if self._dtype.is_floating_point:
            fits = (nearest - action).abs() <= _ROUNDING * (1 + nearest.abs())
        else:
            fits = nearest == action
        return nearest.to(self._dtype), fits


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
