"""From PettingZoo's dicts by agent to arrays for one group, checked on the way."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from truestep.components.envs.gymnasium.masks import flat_mask
from truestep.components.envs.spaces import Spaces, leaves, lookup, mask_size, nest, unnest

Array = np.ndarray[Any, Any]


class ParallelApiError(Exception):
    """The environment broke a rule of PettingZoo's parallel API. The message names the agent."""


@dataclass
class Outcome:
    """What a reset or a step has led to.

    Attributes:
        acted: The agents that were sent an action.
        present: Those that act next.
        truncated: Those that have just left, and whose value is still needed.
    """

    observations: Mapping[Any, Any]
    infos: Mapping[Any, Any]
    present: Collection[Any]
    acted: Collection[Any] = ()
    truncated: Collection[Any] = ()
    rewards: Mapping[Any, Any] = field(default_factory=dict)

    def mask_of(self, agent: Any) -> Any:
        for holder in (self.observations.get(agent), self.infos.get(agent)):
            if isinstance(holder, Mapping) and "action_mask" in holder:
                return holder["action_mask"]
        return None


class AgentRows:
    """Some agents with equal spaces, each of which has a row in the group's arrays.

    Args:
        first: The result of a reset, which shows who has a mask. None passes over all masks.
    """

    def __init__(
        self,
        agents: Sequence[Any],
        observation: spaces.Space[Any],
        action: spaces.Space[Any],
        first: Outcome | None,
    ) -> None:
        self.agents = list(agents)
        self._seen, self._done = leaves(observation, "observation"), leaves(action, "action")
        self._mask_size = 0 if first is None else mask_size(action)
        self._with_masks, masked = set(), False
        if first is not None and self._mask_size:
            self._with_masks = {agent for agent in agents if first.mask_of(agent) is not None}
            # Nothing is known yet of agents that join later.
            masked = bool(self._with_masks) or not any(a in first.present for a in agents)
        self.spaces = Spaces(observation, action, masked, len(agents))
        self._blanks = [self._blank(leaf.space, leaf.shape) for leaf in self._seen]

    def _blank(self, space: Any, shape: tuple[int, ...]) -> Array:
        """What stands for the observations of absent agents."""
        is_choice = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        return np.full((len(self.agents), *shape), space.start if is_choice else 0, space.dtype)

    @property
    def result_space(self) -> spaces.Dict:
        """That of the results of `read`."""
        count = len(self.agents)
        entries: dict[str, spaces.Space[Any]] = {
            "observation": batch_space(self.spaces.observation, count),
            "reward": spaces.Box(-np.inf, np.inf, (count, 1), np.float64),
            "flags": spaces.Box(0, 1, (count * 3,), np.uint8),
        }
        if self.spaces.masked:
            entries["mask"] = spaces.Box(0, 1, (count, self._mask_size), np.uint8)
        return spaces.Dict(entries)

    def actions(self, joined: Any, present: Collection[Any]) -> dict[Any, Any]:
        """The actions of the agents that are present, from one array for the group."""
        arrays = [lookup(joined, leaf.path) for leaf in self._done]
        return {
            agent: unnest(self.spaces.action, nest(self._done, [array[row] for array in arrays]))
            for row, agent in enumerate(self.agents)
            if agent in present
        }

    def read(self, outcome: Outcome) -> dict[str, Any]:
        """Under "flags", each agent has three: present, just terminated, and just truncated."""
        count = len(self.agents)
        arrays = [blank.copy() for blank in self._blanks]
        reward, flags = np.zeros((count, 1)), np.zeros((count, 3), np.uint8)
        masks = np.ones((count, self._mask_size), np.uint8)
        for row, agent in enumerate(self.agents):
            present, truncated = agent in outcome.present, agent in outcome.truncated
            acted = agent in outcome.acted
            flags[row] = present, acted and not (present or truncated), truncated
            if acted or agent in outcome.rewards:
                reward[row] = _reward(agent, outcome)
            if present or truncated or (acted and agent in outcome.observations):
                self._observe(agent, outcome, arrays, row)
            if self._mask_size and (present or truncated):
                self._read_mask(agent, outcome, masks[row])
        observation = unnest(self.spaces.observation, nest(self._seen, arrays))
        result = {"observation": observation, "reward": reward, "flags": flags.ravel()}
        return result | {"mask": masks} if self.spaces.masked else result

    def _observe(self, agent: Any, outcome: Outcome, arrays: list[Array], row: int) -> None:
        if agent not in outcome.observations:
            raise ParallelApiError(f"{agent} has no observation")
        for leaf, array in zip(self._seen, arrays, strict=True):
            try:
                value = np.asarray(lookup(outcome.observations[agent], leaf.path))
            except (LookupError, TypeError, ValueError):
                what = leaf.describe("observation")
                raise ParallelApiError(f"{agent}'s {what} is missing or ragged") from None
            if value.shape != leaf.shape:
                raise ParallelApiError(
                    f"{agent}'s {leaf.describe('observation')} has shape {value.shape}, but its "
                    f"space has {leaf.shape}"
                )
            array[row] = value

    def _read_mask(self, agent: Any, outcome: Outcome, flags: Array) -> None:
        mask, acts = outcome.mask_of(agent), agent in outcome.present
        if mask is None:
            if acts and agent in self._with_masks:
                raise ParallelApiError(f"{agent} has no action_mask, although it had one before")
            return
        if not self.spaces.masked:
            raise ParallelApiError(f"{agent} has an action_mask, but the first reset gave none")
        try:
            allowed = flat_mask(mask, self.spaces.action, self._mask_size, newest=False)
        except ValueError as error:
            raise ParallelApiError(f"{agent}'s {error}") from None
        if allowed.any():
            flags[:] = allowed
        elif acts:
            raise ParallelApiError(f"{agent}'s action_mask allows no action, but it has to act")


def _reward(agent: Any, outcome: Outcome) -> float:
    reward = outcome.rewards.get(agent)
    if not isinstance(reward, float):
        if np.asarray(reward).size != 1 or np.asarray(reward).dtype.kind not in "biuf":
            raise ParallelApiError(f"{agent}'s reward must be one number, but is {reward!r}")
        reward = float(np.asarray(reward).item())
    if not math.isfinite(reward):
        raise ParallelApiError(f"{agent}'s reward is {reward}")
    return reward
