"""TorchRL's two SAC losses, for agents that may be inactive and actions that may be masked."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.objectives import DiscreteSACLoss, SACLoss

from truestep.components.errors import SetupError
from truestep.components.losses.off_policy import (
    LossAround,
    unmask_if_inactive_count,
    weighted_mean,
)
from truestep.components.networks.off_policy import OffPolicyActor
from truestep.components.networks.q_value import QValue

# BenchMARL's share of a uniform policy's entropy. TorchRL's 0.98 keeps the policy almost random.
_SHARE_OF_UNIFORM = 0.2


def target_entropy_of(actor: OffPolicyActor, chosen: float | None = None) -> float:
    """One agent's: by default minus the size of its action, or a fifth of a uniform choice's."""
    layout = actor.layout
    if layout.continuous:
        return float(-layout.continuous if chosen is None else chosen)
    uniform = math.log(layout.choices[0])
    if chosen is not None and not 0 < chosen < uniform:
        raise SetupError(
            f"target_entropy: among {layout.choices[0]} choices it must lie between 0 and "
            f"{uniform:.3f}, but got {chosen}"
        )
    return chosen or _SHARE_OF_UNIFORM * uniform


def make_sac_loss(
    actor: OffPolicyActor,
    q_values: Sequence[QValue],
    gamma: float,
    *,
    initial_alpha: float = 1.0,
    target_entropy: float | None = None,
) -> SACLoss | DiscreteSACLoss:
    """TorchRL's `SACLoss`, or for a `CategoricalActor` its `DiscreteSACLoss`.

    A `DiscreteSACLoss`, or the loss of a group, must be called through `MaskedSACLoss`.
    """
    kind = (
        SACLoss if actor.layout.continuous else partial(DiscreteSACLoss, action_space="categorical")
    )
    loss = kind(
        actor,
        list(q_values),
        num_qvalue_nets=len(q_values),
        loss_function="l2",
        alpha_init=initial_alpha,
        target_entropy=target_entropy_of(actor, target_entropy),
    )
    loss.make_value_estimator(gamma=gamma)
    return loss


class MaskedSACLoss(LossAround):
    """A `SACLoss` or a `DiscreteSACLoss`, whose temperature and entropy obey masks.

    The reported entropy leaves out inactive agents. Where only some actions are allowed, the target
    entropy shrinks as a uniform choice's does, since it could not be reached otherwise. With
    discrete actions and a centralised critic, the teammates' actions are drawn from "noise".
    """

    def __init__(self, loss: SACLoss | DiscreteSACLoss) -> None:
        unmask_if_inactive_count(loss, loss.qvalue_network)
        if isinstance(loss, DiscreteSACLoss):
            loss.set_keys(action="action_index")  # A Discrete space need not start at 0.
        super().__init__(loss)
        self.sac: Any = loss
        # SACLoss makes this buffer when it is first read, and a saved state must find it there.
        _ = loss.target_entropy

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        sac = self.sac
        if isinstance(sac, DiscreteSACLoss):
            loss_qvalue, errors = sac.qvalue_loss(self._for_the_critics(tensordict))
            loss_actor, drawn = sac.actor_loss(self._with_fresh_teammates(tensordict))
        else:
            loss_qvalue, errors = sac.qvalue_v2_loss(tensordict)
            loss_actor, drawn = sac.actor_loss(tensordict)
        tensordict.set(self.tensor_keys.priority, errors["td_error"])
        entropy = -drawn["log_prob"]
        target = self._target_entropy(tensordict)
        if (active := tensordict.get("active", None)) is not None:
            target = target * active[..., 0]
        excess = weighted_mean(sac, entropy - target, tensordict)
        return TensorDict(
            loss_actor=loss_actor,
            loss_qvalue=loss_qvalue,
            loss_alpha=sac.log_alpha * excess,
            alpha=sac.log_alpha.detach().exp(),
            entropy=weighted_mean(sac, entropy, tensordict),
        )

    def _for_the_critics(self, batch: TensorDictBase) -> TensorDictBase:
        index = self.sac.actor_network.layout.indices_of(batch.get("action"))
        following = self._with_fresh_teammates(batch.get("next"))
        return batch.copy().set("action_index", index).set("next", following)

    def _with_fresh_teammates(self, batch: TensorDictBase) -> TensorDictBase:
        if self.sac.qvalue_network.context is None:
            return batch
        return batch.copy().set("action", self.sac.actor_network.draw(batch, batch.get("noise")))

    def _target_entropy(self, batch: TensorDictBase) -> Tensor:
        target: Tensor = self.sac.target_entropy
        if not (isinstance(self.sac, DiscreteSACLoss) and self.sac.actor_network.spaces.masked):
            return target
        mask = batch.get("action_mask")
        allowed: Tensor = mask.sum(-1).clamp_min(1).to(target.dtype)
        return target * allowed.log() / math.log(max(mask.shape[-1], 2))
