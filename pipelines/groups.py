"""A multi-agent batch as each group's learner sees it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from truestep.components.envs.batched import DONE_KEYS
from truestep.components.envs.pixels import pixel_range
from truestep.components.envs.spaces import Spaces, leaves
from truestep.components.errors import SetupError
from truestep.components.networks.preprocessor import Preprocessor

T = TypeVar("T")


def prefixed(group: str, key: str) -> str:
    """A metric's key for one group. A single agent's has no prefix."""
    return f"{group}/{key}" if group else key


def pixel_ranges(groups: Mapping[str, Spaces]) -> dict[tuple[str, ...], float]:
    """What each image among the observations is divided by, under its key in a batch."""
    return {
        (name, "observation", *leaf.key): pixel_range(leaf.space)
        for name, group in groups.items()
        for leaf in leaves(group.observation)
        if pixel_range(leaf.space) != 1
    }


def group_view(
    batch: TensorDictBase,
    group: str,
    state_of: Iterable[str] = (),
    count_inactive: bool = False,
    pixels: Mapping[tuple[str, ...], float] | None = None,
) -> TensorDictBase:
    """A group's entries at the root, as `[envs, steps, agents, ...]` tensors.

    Single-agent losses then serve unchanged. Inactive agents are ruled out by
    `("collector", "mask")`, and unless `count_inactive`, an agent's last active step is terminal
    for it, unless it was truncated. Under "next", "active" marks the agents that the next value
    includes, so also one that was truncated.

    With `state_of`, "state" is the environment's own, or else joins the observations of all agents
    in those groups, with images divided by their `pixels`.
    """
    if not group:
        return batch.copy()
    view = TensorDict(batch.get(group).to_dict(), batch.batch_size, device=batch.device)
    view.set("next", batch.get(("next", group)).to_dict())
    reward, active = view.get(("next", "reward")), view.get("active", None)
    view.get("next").update(_flags_by_agent(batch.get("next"), group, count_inactive))
    if active is not None:
        view.set(("collector", "mask"), active[..., 0])
        view.set(("next", "active"), _is_present(batch.get(("next", group))))
        # A scenario may leave an inactive agent's reward undefined.
        while_inactive = reward.nan_to_num(0.0, 0.0, 0.0) if count_inactive else 0.0
        view.set(("next", "reward"), reward.where(active, while_inactive))
    if names := list(state_of):
        view.set("state", _state(batch, names, pixels))
        view.set(("next", "state"), _state(batch.get("next"), names, pixels, bootstraps=True))
    return view


def _flags_by_agent(
    following: TensorDictBase, group: str, count_inactive: bool
) -> dict[str, Tensor]:
    """Each agent's own flags where the environment has them, and else those of its episode."""
    own = following.get(group)
    flags = {
        key: following.get(key).unsqueeze(-2).expand_as(own.get("reward"))
        for key in DONE_KEYS
        if key in following
    }
    if count_inactive and "truncated" not in own:
        return flags
    if count_inactive:  # One that was truncated has a future, for which its value stands in.
        is_cut, has_ended = own.get("truncated"), own.get("terminated")
        terminated = flags["terminated"] | (flags["done"] & has_ended)
        return {"done": flags["done"] | is_cut, "terminated": terminated & ~is_cut}
    flags |= {key: own.get(key) for key in DONE_KEYS if key in own}
    if "active" in own:
        flags["done"] = flags["done"] | ~own.get("active")
        flags["terminated"] = flags["terminated"] | ~_is_present(own)
    return flags


def _is_present(agents: TensorDictBase) -> Tensor:
    """An agent that was truncated has left, but its value is bootstrapped from what it saw last."""
    active: Tensor = agents.get("active")
    return active | agents.get("truncated") if "truncated" in agents else active


def _state(
    batch: TensorDictBase,
    groups: list[str],
    pixels: Mapping[tuple[str, ...], float] | None,
    bootstraps: bool = False,
) -> Tensor:
    if isinstance(given := batch.get("state", None), Tensor):
        return given
    if pixels:
        batch = batch.copy()
        for key, brightest in pixels.items():
            batch.set(key, batch.get(key) / brightest)
    parts = []
    for own in map(batch.get, groups):
        observation, present = own.get("observation"), own.get("active", None)
        if bootstraps and present is not None:
            present = _is_present(own)
        arrays = (
            [observation] if isinstance(observation, Tensor) else observation.values(True, True)
        )
        parts += _in_a_row(arrays, present, batch.dim())
    return torch.cat(parts, -1)


def _in_a_row(arrays: Iterable[Tensor], active: Tensor | None, batch_dims: int) -> list[Tensor]:
    """Each `[*batch, agents, ...]` array as `[*batch, size]`, with zeros for inactive agents."""
    by_agent = [array.unsqueeze(-1).flatten(batch_dims + 1) for array in arrays]
    return [(part if active is None else part * active).flatten(-2) for part in by_agent]


def state_space(groups: Mapping[str, Spaces]) -> spaces.Box:
    """The space of "state": the environment's own, or all these agents' observations joined."""
    for group in groups.values():
        if group.state is not None:
            return group.state
    size = sum((g.agents or 1) * p.size for g in groups.values() for p in leaves(g.observation))
    return spaces.Box(-np.inf, np.inf, (size,))


class JointState:
    """The "state" of off-policy learners: the environment's own, or all agents' observations.

    These are joined as networks read them, with choices one-hot and pixels between 0 and 1.

    Attributes:
        space: That of "state", a vector.
    """

    def __init__(self, groups: Mapping[str, Spaces], device: torch.device | str = "cpu") -> None:
        self.groups = list(groups)
        self._readers = {n: Preprocessor(g.observation).to(device) for n, g in groups.items()}
        self.space = state_space(
            {n: replace(g, observation=self._readers[n].space) for n, g in groups.items()}
        )

    def __call__(self, groups: Mapping[str, TensorDictBase], batch_dims: int = 1) -> Tensor:
        """From each group's `[*batch, agents, ...]` entries. An inactive agent appears as zeros."""
        parts = []
        for name, read in self._readers.items():
            seen = read(groups[name].get("observation"))
            arrays = [seen] if isinstance(seen, Tensor) else seen.values()
            parts += _in_a_row(arrays, groups[name].get("active", None), batch_dims)
        return torch.cat(parts, -1)


def refuse_uncounted_rewards(batch: TensorDictBase, group: str, remedy: str) -> None:
    """For a learner that cannot count what agents get while inactive, and was not told not to."""
    active = batch.get((group, "active"), None)
    if active is not None and batch.get(("next", group, "reward"))[~active].nan_to_num(0.0).any():
        raise SetupError(
            f"inactive agents of the group {group!r} get rewards, which this learner would leave "
            f"out, so that an agent could learn to drop out to escape a cost. {remedy}"
        )


def by_name(given: T | Mapping[str, T]) -> dict[str, T]:
    """Things by the name of their group. A single agent's has none."""
    return dict(given) if isinstance(given, Mapping) else {"": given}
