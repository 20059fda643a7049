"""The actor, the loss and the targets of the recipes that learn action values."""

import warnings
from typing import Any

from torch import nn
from torchrl.objectives import LossModule

from truestep.components import Every, LeanSoftUpdate, SetupError, Spaces, Stepper
from truestep.components.networks.action_values import GreedyActor, ModuleQActor, QActor
from truestep.components.networks.encoder import Network
from truestep.pipelines import Run
from truestep.recipes.parts.networks import make_encoder
from truestep.recipes.parts.own_actor import OwnActor
from truestep.recipes.settings import NetworkSettings
from truestep.recipes.settings.q_learning import QLearningSettings


def make_q_actor(
    run: Run,
    config: NetworkSettings,
    spaces: Spaces,
    actor: OwnActor | None = None,
    encoder: Network | None = None,
) -> GreedyActor:
    """The user's actor, such as TorchRL's `QValueActor`, or else the usual one on an encoder."""
    if actor is None:
        features = make_encoder(run, config, spaces, encoder)
        actor = QActor(features, spaces, share_parameters=config.one_network_per_group)
    elif encoder is not None:
        raise SetupError("actor and encoder were both given, but an actor brings its own encoder")
    module = actor if isinstance(actor, nn.Module) else actor(spaces)
    greedy = module if isinstance(module, GreedyActor) else ModuleQActor(module, spaces)
    greedy.to(run.device)
    return greedy


def q_loss_options(config: QLearningSettings) -> dict[str, Any]:
    """The arguments of `QLoss` and `TeamQLoss`."""
    function = {"huber": "smooth_l1", "squared": "l2"}[config.td_loss]
    return {"gamma": config.gamma, "double": config.double_q, "loss_function": function}


def make_target_update(config: QLearningSettings, loss: LossModule, stepper: Stepper) -> Every:
    """A hook that moves the loss's target networks by `tau`, at every n-th update."""
    with warnings.catch_warnings():
        # TorchRL takes a large tau for a mistake. Here it is how a hard copy is asked for.
        warnings.filterwarnings("ignore", "Found an eps value")
        targets = LeanSoftUpdate(loss, tau=config.tau)
    return Every(config.target_update_every, targets.step, stepper.clocks)
