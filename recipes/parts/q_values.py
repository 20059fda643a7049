"""Q networks, from the settings."""

from typing import Any

from torch import nn

from truestep.components import (
    QValue,
    SetupError,
)
from truestep.components.networks.encoder import Network, default_network
from truestep.components.optim.copied_networks import refuse_shared_parameters
from truestep.pipelines import Run
from truestep.recipes.parts.networks import make_preprocessor, needs_head
from truestep.recipes.settings import (
    NetworkSettings,
)


def make_q_values(
    run: Run, config: NetworkSettings, actor: Any, network: Network | None, count: int
) -> list[QValue]:
    """Separately initialised Q networks: given only one, TorchRL would draw new weights for it."""
    if count > 1 and isinstance(network, nn.Module):
        raise SetupError("critic: pass a function that makes the network, since there are several")
    preprocessor = make_preprocessor(run, config, actor.spaces, "critic")
    head = needs_head(config, network)
    network = network or default_network(config.hidden_sizes, config.activation)
    q_values = [
        QValue(preprocessor, actor.layout, network, always_head=head, copy_network=False)
        for _ in range(count)
    ]
    refuse_shared_parameters(actor, q_values)
    return [q_value.to(run.device) for q_value in q_values]
