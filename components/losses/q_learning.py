"""The losses of Q-learning: for each agent by itself, and for a team through a mixer."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictParams, TensorDictSequential
from torch import Tensor, nn
from torchrl.objectives import DQNLoss, LossModule
from torchrl.objectives.utils import distance_loss

from truestep.components.envs.spaces import Tree
from truestep.components.losses.other_groups import OTHER_GROUPS
from truestep.components.networks.action_values import GreedyActor, TeamMixer


class QLoss(DQNLoss):
    """TorchRL's `DQNLoss` for a `GreedyActor`, whose actions need not be numbered from 0.

    Args:
        actor: With a group's actor, each agent learns from its own reward.
        gamma: The discount.
        double: Whether the actor chooses the next action, which the target network then values.
        loss_function: TorchRL's name for it. "l2" is the squared error, and "smooth_l1" Huber's.
        count_inactive: Whether returns go on while an agent is inactive, so that it has a value.
    """

    def __init__(
        self,
        actor: GreedyActor,
        *,
        gamma: float,
        double: bool = True,
        loss_function: str = "l2",
        count_inactive: bool = False,
    ) -> None:
        counts = count_inactive and actor.spaces.marks_active
        super().__init__(
            _WithInactiveValues(actor) if counts else actor,
            action_space="categorical",
            double_dqn=double,
            loss_function=loss_function,
        )
        self.loss_mask_key = None if counts else "auto"
        self.set_keys(action="action_index")
        self.make_value_estimator(gamma=gamma)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        index = self.value_network.layout.indices_of(tensordict.get("action"))
        return super().forward(tensordict.set("action_index", index))


class TeamQLoss(LossModule):
    """The loss of QMIX (Rashid et al., 2018) and VDN (Sunehag et al., 2018).

    It stands in for TorchRL's `QMixerLoss`, which has no masks and no double Q. The team's reward
    is the mean of its agents' rewards, and ends when all of them have terminated. A frame counts
    once for each active agent, as in every other loss. Rows are transitions or `Sequences`.

    Args:
        actor: The group's.
        mixer: Makes the team's value from the agents'.
        teammates: The actors of the team's other groups, by their names under "other_groups". With
            None for an actor, only that group's rewards count.
        td_lambda: Along a sequence, targets are Peng's lambda-returns (Peng and Williams, 1996).
        gamma: The discount.
        double: Whether the actor chooses the next actions, which the target networks then value.
        loss_function: TorchRL's name for it. "l2" is the squared error, and "smooth_l1" Huber's.
        count_inactive: Whether returns go on while an agent is inactive, so that it has a value.
    """

    @dataclass
    class _AcceptedKeys:
        priority: NestedKey = "td_error"
        priority_weight: NestedKey = "priority_weight"

    default_keys = _AcceptedKeys
    use_prioritized_weights = "auto"
    reduction = "mean"
    out_keys = ("loss", "pred_value")

    network: TensorDictSequential
    network_params: TensorDictParams
    target_network_params: TensorDictParams

    def __init__(
        self,
        actor: GreedyActor,
        mixer: TeamMixer | None,
        *,
        gamma: float,
        double: bool = True,
        loss_function: str = "l2",
        count_inactive: bool = False,
        teammates: Mapping[str, GreedyActor | None] | None = None,
        td_lambda: float | None = None,
    ) -> None:
        super().__init__()
        self._counts = count_inactive and actor.spaces.marks_active
        self.loss_mask_key = None if self._counts or teammates else "auto"
        self._rewarded = list(teammates or {})
        others = {name: one for name, one in (teammates or {}).items() if one is not None}
        self._valued, self._is_mixed = list(others), mixer is not None
        own, *rest = (
            _WithInactiveValues(x) if self._counts else x for x in (actor, *others.values())
        )
        network = TensorDictSequential(own, *([] if mixer is None else [mixer]), *rest)
        self.convert_to_functional(network, "network", create_target_params=True)
        self.gamma, self.double_q, self.loss_function = gamma, double, loss_function
        self.td_lambda = td_lambda
        self.in_keys = ["action", *network.in_keys, *(("next", key) for key in network.in_keys)]

    def _members(self, batch: TensorDictBase) -> list[tuple[GreedyActor, TensorDictBase]]:
        """The actor and the entries of each group that has a value."""
        actors = [module for module in self.network.module if isinstance(module, GreedyActor)]
        return list(zip(actors, _groups_in(batch, self._valued), strict=True))

    def _mixed(self, values: list[Tensor], groups: list[TensorDictBase]) -> Tensor:
        if not self._is_mixed:
            return values[0]
        if not self._counts and "active" in groups[0]:
            values = [
                x.where(own.get("active"), 0.0) for x, own in zip(values, groups, strict=True)
            ]
        mixed: Tensor = self.network.module[1].mix(
            _side_by_side(values), groups[0], inactive_too=True
        )
        return mixed

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        members = self._members(tensordict)
        values = [
            actor.action_values(own).gather(-1, actor.layout.indices_of(own.get("action")))
            for actor, own in members
        ]
        predicted, target = (
            value.expand(values[0].shape[:-1]) if self._is_mixed else value[..., 0]
            for value in (
                self._mixed(values, [own for _, own in members]),
                self._target(tensordict),
            )
        )
        tensordict.set(self.tensor_keys.priority, (predicted.detach() - target).square())
        weights = self._maybe_get_priority_weight(tensordict)
        errors = distance_loss(predicted, target, self.loss_function)
        return TensorDict(
            loss=self._reduce_loss(errors, tensordict, weights=weights),
            pred_value=self._reduce_loss(predicted.detach(), tensordict, weights=weights),
        )

    @torch.no_grad()
    def _target(self, batch: TensorDictBase) -> Tensor:
        following = [own.get("next") for own in _groups_in(batch, self._rewarded)]
        reward = _side_by_side([own.get("reward") for own in following])
        has_ended = _side_by_side([own.get("terminated") for own in following])
        if self._is_mixed:
            reward, has_ended = reward.mean(-2), has_ended.all(-2)
        future = self._next_value(batch).where(~has_ended, 0.0)
        if self.td_lambda:
            done = following[0].get("done")  # The same for all agents of all groups.
            is_cut = has_ended | (done.any(-2) if self._is_mixed else done)
            return lambda_returns(reward, future, is_cut, self.gamma, self.td_lambda)
        steps = batch.get("steps_to_next_obs", None)
        if steps is None:
            return reward + self.gamma * future
        discount: Tensor = self.gamma ** (steps[..., 0, :] if self._is_mixed else steps).to(
            future.dtype
        )
        return reward + discount * future

    def _next_value(self, batch: TensorDictBase) -> Tensor:
        members = self._members(batch)

        def choices() -> list[tuple[Tensor, Tensor]]:
            return [
                one.valued_choice(one.next_action_values(own), own.get("next"))
                for one, own in members
            ]

        online = choices() if self.double_q else None
        with self.target_network_params.to_module(self.network, preserve_module_state=False):
            valued = choices()
            pairs = zip(valued, online or valued, strict=True)
            values = [of_target.gather(-1, index) for (of_target, _), (_, index) in pairs]
            return self._mixed(values, [own.get("next") for _, own in members])


class SequenceQLoss(TeamQLoss):
    """`QLoss` for rows that are `Sequences`, as memory and `td_lambda` need. See `TeamQLoss`."""

    def __init__(self, actor: GreedyActor, **options: Any) -> None:
        super().__init__(actor, None, **options)


def lambda_returns(
    reward: Tensor, future: Tensor, is_cut: Tensor, gamma: float, lmbda: float
) -> Tensor:
    """Of `[rows, steps, ...]`. Where a trace `is_cut`, and at its end, `future` is all there is."""
    returns, later = [], future[:, -1]
    for step in reversed(range(reward.shape[1])):
        value = future[:, step]
        later = reward[:, step] + gamma * value.where(is_cut[:, step], value.lerp(later, lmbda))
        returns.append(later)
    return torch.stack(returns[::-1], 1)


def _side_by_side(groups: list[Tensor]) -> Tensor:
    return groups[0] if len(groups) == 1 else torch.cat(groups, -2)


def _groups_in(batch: TensorDictBase, others: Iterable[str]) -> list[TensorDictBase]:
    return [batch, *(batch.get((OTHER_GROUPS, name)) for name in others)]


class _WithInactiveValues(GreedyActor):
    """Gives an inactive agent one value for all actions, by a layer that acting has no use for."""

    def __init__(self, actor: GreedyActor) -> None:
        super().__init__(actor.spaces)
        self.actor, self.head = actor, nn.Linear(actor.choices, 1)
        self.in_keys = list(dict.fromkeys([*actor.in_keys, "active"]))
        self.to(actor.layout.center.device)

    def action_values(self, inputs: Tree) -> Tensor:
        return self._where_inactive(self.actor.action_values(inputs), inputs)

    def next_action_values(self, batch: TensorDictBase) -> Tensor:
        return self._where_inactive(self.actor.next_action_values(batch), batch.get("next"))

    def _where_inactive(self, values: Tensor, inputs: Tree) -> Tensor:
        return values.where(inputs["active"], self.head(values))
