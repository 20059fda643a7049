"""Stages turn a collected batch into the rows that a buffer stores.

A stage is any callable from a TensorDict to a TensorDict. It may also have:

- `state_dict()` and `load_state_dict(state)`, to be checkpointed;
- `forget_open_episodes()`, called when a resumed run has to begin fresh episodes;
- `metrics`, a dict of numbers about its latest batch, which are logged;
- `in_keys`, the entries that it reads, which the off-policy loop then keeps for it.
"""

from collections.abc import Callable, Iterable

from tensordict import TensorDictBase

from truestep.pipelines.groups import group_view

Stage = Callable[[TensorDictBase], TensorDictBase]

# The flags at the root are always false, and every key costs time in every minibatch.
_NOT_LEARNT_FROM = ("done", "terminated", "truncated", ("next", "state"))


class GroupView:
    """A stage that puts one agent group's entries at the root, where losses look for them.

    Args:
        group: The group's name.
        state_of: The groups whose observations are joined into "state", for a centralised critic.
    """

    def __init__(self, group: str, state_of: Iterable[str] = ()) -> None:
        self.group, self.state_of = group, list(state_of)

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        return group_view(batch, self.group, self.state_of)


def flatten_time(batch: TensorDictBase) -> TensorDictBase:
    """A stage that makes each frame of an `[envs, steps]` batch a row of its own."""
    return batch.exclude(*_NOT_LEARNT_FROM).reshape(batch.shape.numel())
