"""Learning the values of inactive agents, whose later rewards count."""

from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from truestep.components.networks.preprocessor import PADDING


class InactiveValueLoss(nn.Module):
    """The critic's squared error on the elements that `("collector", "mask")` rules out.

    Other losses skip those. But where an inactive agent is still rewarded, returns bootstrap from
    its value, so that has to be learnt. Use it as `Term(loss, count=loss.count)`.
    """

    def __init__(self, critic: nn.Module) -> None:
        super().__init__()
        self.critic = critic

    def count(self, batch: TensorDictBase) -> float | Tensor:
        """How many elements are inactive."""
        return _inactive(batch).sum() if ("collector", "mask") in batch else 0

    def forward(self, batch: TensorDictBase) -> TensorDict:
        inactive = _inactive(batch)
        errors = (self.critic(batch).get("state_value") - batch.get("value_target"))[..., 0]
        return TensorDict(loss=errors.where(inactive, 0.0).square().sum() / inactive.sum())


def _inactive(batch: TensorDictBase) -> Tensor:
    # The mask may rule out more, such as the agents whose turn it is not.
    inactive: Tensor = ~(
        batch["active"][..., 0] if "active" in batch else batch["collector", "mask"]
    )
    padding = batch.get(PADDING, None)
    if padding is not None:
        inactive &= ~padding.view(*padding.shape, *[1] * (inactive.dim() - 2))
    return inactive
