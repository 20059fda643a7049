"""Refusing at once what cannot fit in memory, by lower bounds, and reusing what does."""

import math
from collections.abc import Iterable

import psutil
import torch

from truestep.components.envs.spaces import Spaces, leaves
from truestep.components.envs.specs import action_dtype, observation_dtype
from truestep.components.errors import SetupError


def keep_freed_memory() -> None:
    """Spare each update the page faults of getting its activations' memory back from the system.

    glibc keeps up to twice the largest block that it has seen freed, for blocks below 32 MiB.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8)


def require_memory(size: int, what: str, advice: str = "") -> None:
    total = psutil.virtual_memory().total
    if size > total:
        raise SetupError(
            f"{what} would need at least {size / 2**30:,.1f} GiB of memory, and this machine has "
            f"{total / 2**30:,.1f} GiB. {advice}".strip()
        )


def transition_bytes(groups: Iterable[Spaces], with_state: bool = True) -> int:
    """Of one frame: two observations, an action and a reward for each agent, and two states."""
    size = state = 0
    for agent in groups:
        observation = sum(
            p.size * observation_dtype(p, agent.float64).itemsize for p in leaves(agent.observation)
        )
        action = sum(p.size * action_dtype(p).itemsize for p in leaves(agent.action))
        size += (2 * observation + action + 4) * (agent.agents or 1)
        if with_state and agent.state is not None:
            state = 4 * math.prod(agent.state.shape)
    return size + 2 * state
