"""The rows that agent groups share in one replay buffer, and what each learner sees of them.

A row is a frame. It holds each group's entries under the group's name, and beside them the
environment's own "state" if it has one and a loss reads it.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from tensordict import NestedKey, TensorDict, TensorDictBase, unravel_key
from torch import Tensor

from truestep.components.errors import SetupError
from truestep.components.losses.other_groups import OTHER_GROUPS, OtherActions
from truestep.components.networks.memory import EPISODE_START
from truestep.components.stages.sequences import EPISODE_END
from truestep.pipelines.groups import JointState, group_view, refuse_uncounted_rewards
from truestep.pipelines.training.learner import Learner

_STATE: list[NestedKey] = ["state", ("next", "state")]

# A buffer and its sampler put these beside the groups, so a group of such a name gets a suffix.
_BESIDE_GROUPS, _SUFFIX = ("state", "index", "priority_weight", "td_error"), " (agents)"

# A loss need not declare its `in_keys`, so a transition is kept in any case.
_TRANSITION: list[NestedKey] = [
    "observation",
    "action",
    *(("next", key) for key in ("observation", "reward", "done", "terminated")),
]
_ABOUT_AGENTS: list[NestedKey] = [
    "active",
    "action_mask",
    *(("next", key) for key in ("active", "action_mask", "truncated")),
]


class ReplayView:
    """A stage that puts one group's entries at the root, as the off-policy losses read them.

    Each agent has its own "terminated". Under "next", "active" marks the agents that the next
    state's value includes, so also one that was truncated. "done" is the same for all agents of
    all groups: it marks where the episode ends or anyone joins or leaves. `NStep` stops there, so
    that everything under "next" is from one moment.

    Args:
        group: The group's name.
        groups: The names of all groups.
        count_inactive: As in `GroupView`.
        marks_ends: Whether to keep the environment's own "done" too, which sequences need.
    """

    def __init__(
        self,
        group: str,
        groups: Iterable[str],
        count_inactive: bool | None = None,
        marks_ends: bool = False,
    ) -> None:
        self.group, self.groups = group, list(groups)
        self.count_inactive, self.marks_ends = count_inactive, marks_ends

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        if self.count_inactive is None:
            remedy = "Use the loss of a bundled recipe, or set inactive_rewards: ignore."
            refuse_uncounted_rewards(batch, self.group, remedy)
        view = group_view(batch, self.group, count_inactive=bool(self.count_inactive))
        following = view.get("next")
        terminated = following.get("terminated")
        if "active" in view and not self.count_inactive:
            following.set("active", ~terminated & (view.get("active") | following.get("active")))
        following.set("done", self._something_ends(batch).unsqueeze(-2).expand_as(terminated))
        following.pop("truncated", None)
        if self.marks_ends:
            view.set(EPISODE_END, batch.get(("next", "done")))
        has_state = isinstance(batch.get("state", None), Tensor)  # Not a group of that name.
        return view.update(batch.select(*_STATE)) if has_state else view

    def _something_ends(self, batch: TensorDictBase) -> Tensor:
        ends: Tensor = batch.get(("next", "done"))
        for group in self.groups:
            active = batch.get((group, "active"), None)
            if active is not None:
                ends = ends | (active != batch.get(("next", group, "active"))).any(-2)
        return ends


def keys_read_by(learner: Learner, group: str) -> list[NestedKey]:
    """The entries of a collected batch that a learner's stages and losses may read."""
    readers: list[Any] = list(learner.stages)
    if learner.stepper is not None:
        readers += [term.loss for term in learner.stepper.terms.values()]
    keys = _TRANSITION + [key for reader in readers for key in getattr(reader, "in_keys", ())]
    if group:
        keys += [_within(group, key) for key in (*keys, *_ABOUT_AGENTS)]
        keys += _STATE if "state" in keys else []
    for term in () if learner.stepper is None else learner.stepper.terms.values():
        if isinstance(term.prepare, OtherActions):
            keys += term.prepare.state_keys()
    return list(dict.fromkeys(keys))


def _within(group: str, key: NestedKey) -> NestedKey:
    if isinstance(key, tuple) and key[0] == "next":
        return ("next", group, *key[1:])
    return unravel_key((group, key))


def join(rows: Mapping[str, TensorDictBase]) -> TensorDictBase:
    """Each group's rows under its name. A single agent's are at the root."""
    if any(own.dim() != 1 for own in rows.values()):
        raise SetupError("an off-policy learner's stages must end in single rows, as NStep gives")
    if "" in rows:
        return rows[""]
    lengths = {len(own) for own in rows.values()}
    if len(lengths) > 1:
        raise SetupError("groups share their buffer, so their stages must give equally many rows")
    joint = TensorDict({}, [lengths.pop()])
    for name, own in rows.items():
        if "state" in own:
            joint.update(own.select(*_STATE))
            own = own.exclude(*_STATE)
        joint.set(name + _SUFFIX if name in _BESIDE_GROUPS else name, own)
    return joint


def as_seen_by(group: str, rows: TensorDictBase, state: JointState | None = None) -> TensorDictBase:
    """Joint rows with one group's entries at the root, and the others' under "other_groups"."""
    if not group:
        return rows
    keys = [key for key, entry in rows.items() if key != "next" and not isinstance(entry, Tensor)]
    groups = {key.removesuffix(_SUFFIX): rows.get(key) for key in keys}
    seen = rows.exclude(*keys).copy().update(groups[group].copy())
    for name, other in groups.items():
        if name != group:
            seen.set((OTHER_GROUPS, name), other.copy())
    if state is not None and "state" not in rows:
        dims = 2 if EPISODE_START in seen else 1
        following = {name: own.get("next") for name, own in groups.items()}
        seen.set("state", state(groups, dims)).set(("next", "state"), state(following, dims))
    return seen
