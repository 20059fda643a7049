"""Predicting where an action leads, in the features of inverse dynamics."""

from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from truestep.components.errors import SetupError
from truestep.components.losses.inverse_dynamics import InverseDynamicsLoss
from truestep.components.torchrl_internals import reduce_like

_HIDDEN_SIZE = 64


class ICMLoss(InverseDynamicsLoss):
    """Inverse dynamics, and a model that predicts the successor's features (Pathak et al., 2017).

    "loss_forward_dynamics" is that model's mean squared error. It does not train the encoder,
    which could lower it by making all observations alike. The arguments are those of
    `InverseDynamicsLoss`, but the size of the features must be known.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if self.feature_size is None:
            raise SetupError("ICMLoss needs feature_size, since the encoder has no out_features")
        actions = self.layout.continuous + sum(self.layout.choices)
        self.model = nn.Sequential(
            nn.Linear(self.feature_size + actions, _HIDDEN_SIZE),
            nn.ReLU(),
            nn.Linear(_HIDDEN_SIZE, self.feature_size),
        ).to(next(self.head.parameters()))

    @property
    def out_keys(self) -> list[NestedKey]:
        return [*super().out_keys, "loss_forward_dynamics"]

    def errors(self, tensordict: TensorDictBase, before: Tensor, after: Tensor) -> Tensor:
        """The model's mean squared error on each transition, given its `features`."""
        action, layout = self._action_in(tensordict, before), self.layout
        inputs = [before.detach()]
        if layout.continuous:
            inputs.append(layout.values_of(action))
        if layout.choices:
            indices = layout.indices_of(action).split(1, -1)
            for index, size in zip(indices, layout.choices, strict=True):
                inputs.append(index == torch.arange(size, device=index.device))
        change = self.model(torch.cat([part.to(before.dtype) for part in inputs], -1))
        errors: Tensor = (change - (after - before).detach()).square().mean(-1)
        return errors

    def _outputs(
        self, tensordict: TensorDictBase, before: Tensor, after: Tensor
    ) -> dict[str, Tensor]:
        outputs = super()._outputs(tensordict, before, after)
        error = reduce_like(self, self.errors(tensordict, before, after), tensordict)
        return outputs | {"loss_forward_dynamics": error}
