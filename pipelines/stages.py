"""Stages turn a collected batch into the rows that a buffer stores.

A stage is any callable from a TensorDict to a TensorDict. It may also have:

- `state_dict()` and `load_state_dict(state)`, to be checkpointed, under its `name` if it has one;
- `forget_open_episodes()`, called when a resumed run has to begin fresh episodes;
- `metrics`, a dict of numbers about its latest batch, which are logged;
- `in_keys`, the entries that it reads, which the off-policy loop then keeps for it;
- `single(rows)`, which demonstrations go through instead, if it joins steps or should skip them.
"""

import logging
from collections.abc import Callable, Iterable

from tensordict import TensorDictBase
from torch import Tensor

from truestep.pipelines.groups import group_view

_logger = logging.getLogger("truestep")

Stage = Callable[[TensorDictBase], TensorDictBase]

# The flags at the root are always false, and every key costs time in every minibatch.
_NOT_LEARNT_FROM = ("done", "terminated", "truncated", ("next", "state"))


class GroupView:
    """A stage that puts one agent group's entries at the root, where losses look for them.

    Args:
        group: The group's name.
        state_of: The groups whose observations are joined into "state", for a centralised critic.
        count_inactive: Whether an agent's return goes on after it has become inactive.
    """

    def __init__(
        self, group: str, state_of: Iterable[str] = (), count_inactive: bool = False
    ) -> None:
        self.group, self.state_of, self.count_inactive = group, list(state_of), count_inactive
        self._warned = False

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        active = batch.get((self.group, "active"), None)
        if active is not None and not (self.count_inactive or self._warned):
            self._warn_if_paid(batch.get(("next", self.group, "reward"))[~active])
        return group_view(batch, self.group, self.state_of, self.count_inactive)

    def _warn_if_paid(self, rewards: Tensor) -> None:
        if rewards.nan_to_num(0.0).any():
            self._warned = True
            _logger.warning(
                f"Inactive agents of the group {self.group!r} are paid, and learning ignores that. "
                "An agent may learn to drop out to escape a cost. To count these rewards, set "
                "inactive_rewards: count."
            )


def flatten_time(batch: TensorDictBase) -> TensorDictBase:
    """A stage that makes each frame of an `[envs, steps]` batch a row of its own."""
    return batch.exclude(*_NOT_LEARNT_FROM).reshape(batch.shape.numel())
