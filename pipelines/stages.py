"""Stages turn a collected batch into the rows that a buffer stores.

A stage is any callable from a TensorDict to a TensorDict. It may also have:

- `state_dict()` and `load_state_dict(state)`, to be checkpointed, under its `name` if it has one;
- `forget_open_episodes()`, called when a resumed run has to begin fresh episodes;
- `metrics`, a dict of numbers about its latest batch, which are logged;
- `networks`, whose normalisers are then kept up to date, like the actor's;
- `in_keys`, the entries that it reads, which the off-policy loop then keeps for it;
- `single(rows)`, which demonstrations go through instead, if it joins steps or should skip them.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Self

from tensordict import TensorDictBase
from torch import nn

from truestep.components.errors import SetupError
from truestep.components.networks.agent_inputs import ALL_GROUPS
from truestep.components.stages.sequences import EPISODE_END, NOT_LEARNT_FROM
from truestep.pipelines.groups import group_view, refuse_uncounted_rewards

Stage = Callable[[TensorDictBase], TensorDictBase]


class GroupView:
    """A stage that puts one agent group's entries at the root, where losses look for them.

    Args:
        group: The group's name.
        state_of: The groups whose observations are joined into "state", for a centralised critic.
        count_inactive: Whether an agent's return goes on after it has become inactive. That takes
            `Advantages(count_masked=True)` and an `InactiveValueLoss`. With None, a reward for an
            inactive agent is an error.
        agents_of: The groups whose agents a critic attends over, which go under "all_groups".
        pixels: What the images that go into "state" are divided by. See `pixel_ranges`.
    """

    def __init__(
        self,
        group: str,
        state_of: Iterable[str] = (),
        count_inactive: bool | None = None,
        agents_of: Iterable[str] = (),
        pixels: Mapping[tuple[str, ...], float] | None = None,
    ) -> None:
        self.group, self.state_of, self.count_inactive = group, list(state_of), count_inactive
        self.agents_of, self.pixels = list(agents_of), pixels

    @classmethod
    def for_critic(
        cls,
        critic: nn.Module | None,
        group: str,
        groups: Iterable[str],
        count_inactive: bool | None = None,
        pixels: Mapping[tuple[str, ...], float] | None = None,
    ) -> Self:
        """The view with as much of the other `groups` as the critic reads."""
        reads, names = getattr(critic, "in_keys", ()), list(groups)
        return cls(
            group,
            state_of=names if "state" in reads else (),
            count_inactive=count_inactive,
            agents_of=names if ALL_GROUPS in reads else (),
            pixels=pixels,
        )

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        if self.count_inactive is None:
            remedy = "Count them as mappo does, or give its GroupView count_inactive=False."
            refuse_uncounted_rewards(batch, self.group, remedy)
        view = group_view(batch, self.group, self.state_of, bool(self.count_inactive), self.pixels)
        for name in self.agents_of:
            other = group_view(batch, name)
            for when, agents in (((), other), (("next",), other.get("next"))):
                seen = agents.select("observation", "active", strict=False)
                view.set((*when, ALL_GROUPS, name), seen.to_dict())
        return view.set(EPISODE_END, batch.get(("next", "done")))


def flatten_time(batch: TensorDictBase) -> TensorDictBase:
    """A stage that makes each frame of an `[envs, steps]` batch a row of its own."""
    return batch.exclude(*NOT_LEARNT_FROM).reshape(batch.shape.numel())


def through(stages: Iterable[Stage], batch: TensorDictBase) -> TensorDictBase:
    """What the stages make of a batch, which stays as it is."""
    batch = batch.copy()
    for stage in stages:
        batch = stage(batch)
        if not isinstance(batch, TensorDictBase):
            raise SetupError(f"the stage {stage!r} must return the batch, not {batch!r:.60}")
    return batch
