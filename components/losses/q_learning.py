"""The losses of Q-learning: for each agent by itself, and for a team through a mixer."""

from dataclasses import dataclass

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictParams, TensorDictSequential
from torch import Tensor, nn
from torchrl.objectives import DQNLoss, LossModule
from torchrl.objectives.utils import distance_loss

from truestep.components.envs.spaces import Tree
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
    once for each active agent, as in every other loss.

    Args:
        actor: The group's.
        mixer: Makes the team's value from the agents'.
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
        mixer: TeamMixer,
        *,
        gamma: float,
        double: bool = True,
        loss_function: str = "l2",
        count_inactive: bool = False,
    ) -> None:
        super().__init__()
        self._counts = count_inactive and actor.spaces.marks_active
        self.loss_mask_key = None if self._counts else "auto"
        network = TensorDictSequential(_WithInactiveValues(actor) if self._counts else actor, mixer)
        self.convert_to_functional(network, "network", create_target_params=True)
        self.gamma, self.double_q, self.loss_function = gamma, double, loss_function
        self.in_keys = ["action", *network.in_keys, *(("next", key) for key in network.in_keys)]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        actor, mixer = self.network
        taken = actor.layout.indices_of(tensordict.get("action"))
        values = actor.action_values(tensordict).gather(-1, taken)
        predicted = mixer.mix(values, tensordict, self._counts).expand(values.shape[:-1])
        target = self._target(tensordict).expand_as(predicted)

        tensordict.set(self.tensor_keys.priority, (predicted.detach() - target).square())
        weights = self._maybe_get_priority_weight(tensordict)
        errors = distance_loss(predicted, target, self.loss_function)
        return TensorDict(
            loss=self._reduce_loss(errors, tensordict, weights=weights),
            pred_value=self._reduce_loss(predicted.detach(), tensordict, weights=weights),
        )

    @torch.no_grad()
    def _target(self, batch: TensorDictBase) -> Tensor:
        actor, mixer = self.network
        following = batch.get("next")
        chosen = actor(following.copy()).get("action_index") if self.double_q else None
        with self.target_network_params.to_module(self.network, preserve_module_state=False):
            valued = actor(following.copy())
            index = valued.get("action_index") if chosen is None else chosen
            future = mixer.mix(
                valued.get("action_value").gather(-1, index), following, self._counts
            )

        steps = batch.get("steps_to_next_obs", None)
        discount = self.gamma if steps is None else self.gamma ** steps[..., 0, :].to(future.dtype)
        has_ended = following.get("terminated").all(-2)
        target: Tensor = following.get("reward").mean(-2) + discount * future.where(~has_ended, 0.0)
        return target


class _WithInactiveValues(GreedyActor):
    """Gives an inactive agent one value for all actions, by a layer that acting has no use for."""

    def __init__(self, actor: GreedyActor) -> None:
        super().__init__(actor.spaces)
        self.actor, self.head = actor, nn.Linear(actor.choices, 1)
        self.in_keys = list(dict.fromkeys([*actor.in_keys, "active"]))
        self.to(actor.layout.center.device)

    def action_values(self, inputs: Tree) -> Tensor:
        values = self.actor.action_values(inputs)
        return values.where(inputs["active"], self.head(values))
