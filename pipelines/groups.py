"""A multi-agent batch as each group's learner sees it."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from truestep.components.envs.spaces import Spaces, leaves
from truestep.components.errors import SetupError, suggest


def prefixed(group: str, key: str) -> str:
    """A metric's key for one group. A single agent's has no prefix."""
    return f"{group}/{key}" if group else key


def group_view(
    batch: TensorDictBase, group: str, state_of: Iterable[str] = (), count_inactive: bool = False
) -> TensorDictBase:
    """A group's entries at the root, as `[envs, steps, agents, ...]` tensors.

    Single-agent losses then serve unchanged. Inactive agents are ruled out by
    `("collector", "mask")`, and unless `count_inactive`, an agent's last active step is terminal
    for it. With `state_of`, "state" joins the observations of all agents in those groups.
    """
    if not group:
        return batch.copy()
    view = TensorDict(batch.get(group).to_dict(), batch.batch_size, device=batch.device)
    view.set("next", batch.get(("next", group)).to_dict())
    reward, active = view.get(("next", "reward")), view.get("active", None)
    for key in ("done", "terminated", "truncated"):
        flag = batch.get(("next", key), None)
        if flag is not None:
            flag = flag.unsqueeze(-2).expand_as(reward)
            if active is not None and not count_inactive and key != "truncated":
                flag = flag | ~view.get(("next", "active"))
            view.set(("next", key), flag)
    if active is not None:
        view.set(("collector", "mask"), active[..., 0])
    if active is not None and not count_inactive:
        view.set(("next", "reward"), reward.where(active, 0.0))
    if names := list(state_of):
        view.set("state", _state(batch, names))
        view.set(("next", "state"), _state(batch.get("next"), names))
    return view


def _state(batch: TensorDictBase, groups: list[str]) -> Tensor:
    parts = []
    for group in groups:
        observation, active = batch.get((group, "observation")), batch.get((group, "active"), None)
        arrays = (
            [observation] if isinstance(observation, Tensor) else observation.values(True, True)
        )
        for part in arrays:
            part = part.unsqueeze(-1).flatten(batch.dim() + 1)
            parts.append((part if active is None else part * active).flatten(-2))
    return torch.cat(parts, -1)


def state_space(groups: Mapping[str, Spaces]) -> spaces.Box:
    """The space of "state": the observations of all agents in these groups, in one vector."""
    size = sum((g.agents or 1) * p.size for g in groups.values() for p in leaves(g.observation))
    return spaces.Box(-np.inf, np.inf, (size,))


def by_group(names: Iterable[str], **parts: Any) -> dict[str, dict[str, Any]]:
    """Each group's parts, from arguments that give one part for all groups or a dict by group."""
    names = list(names)
    for argument, part in parts.items():
        unknown = [name for name in part if name not in names] if isinstance(part, dict) else []
        if unknown:
            hint = suggest(unknown[0], names)
            raise SetupError(f"{argument}: there is no group {unknown[0]!r}, only {names}{hint}")
        if isinstance(part, nn.Module) and len(names) > 1:
            raise SetupError(
                f"{argument}: groups cannot share one module; pass a function or a dict"
            )
    return {
        name: {
            key: part.get(name) if isinstance(part, dict) else part for key, part in parts.items()
        }
        for name in names
    }
