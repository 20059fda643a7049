"""From the values of a group's agents to the value of the team."""

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from truestep.components.networks.preprocessor import Preprocessor


class TeamMixer(TensorDictModuleBase):
    """Reads each agent's "chosen_action_value" and writes "team_value".

    An inactive agent's value is replaced by 0, so it adds nothing and learns nothing.

    Args:
        network: Maps `[..., agents, 1]` values to `[..., 1]`, as TorchRL's `QMixer` and `VDNMixer`
            do. It must not fall when a value rises, or the agents' best actions are not the team's.
        preprocessor: Reads "state", which the network then gets as its second argument.
    """

    def __init__(self, network: nn.Module, preprocessor: Preprocessor | None = None) -> None:
        super().__init__()
        self.network, self.preprocessor = network, preprocessor
        self.in_keys = ["chosen_action_value", *([] if preprocessor is None else ["state"])]
        self.out_keys = ["team_value"]

    def mix(self, values: Tensor, batch: TensorDictBase) -> Tensor:
        """The team's value in the frames of `batch`, given each agent's."""
        active = batch.get("active", None)
        inputs = [values if active is None else torch.where(active, values, 0.0)]
        if self.preprocessor is not None:
            inputs.append(self.preprocessor(batch.get("state")).contiguous())
        mixed: Tensor = self.network(*inputs)
        return mixed

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.set(
            "team_value", self.mix(tensordict.get("chosen_action_value"), tensordict)
        )
