"""A user's TorchRL actor in an on-policy recipe."""

import logging
from collections.abc import Callable
from typing import Any

from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.data import Composite

from truestep.components import SetupError, Spaces
from truestep.components.envs.specs import observation_specs
from truestep.components.networks import torchrl_actor
from truestep.components.seeding import RandomStream
from truestep.pipelines import Run
from truestep.recipes.settings import OnPolicySettings

_logger = logging.getLogger("truestep")

OwnActor = nn.Module | Callable[[Spaces], nn.Module]
"""A TorchRL actor, or a function that makes one from an agent's spaces."""


def make_own_actor(
    run: Run, config: OnPolicySettings, spaces: Spaces, actor: OwnActor, learns: bool = True
) -> nn.Module:
    """The user's actor on the run's device, with its lazy layers sized and its `spaces` set."""
    made: Any = actor if isinstance(actor, nn.Module) else actor(spaces)
    if not isinstance(made, TensorDictModuleBase) and not hasattr(made, "in_keys"):
        raise SetupError(
            f"actor must be a TensorDict module, such as a ProbabilisticActor, but is a "
            f"{type(made).__name__}. A plain network goes in as encoder=."
        )
    module: nn.Module = made.to(run.device)
    if not hasattr(made, "spaces"):
        made.spaces = spaces
    if learns and config.behavior_version > 1:
        batch = (2, *spaces.agent_shape)
        example = Composite(observation_specs(spaces, batch), shape=batch).one().to(run.device)
        with RandomStream(run.seed("lazy layers")).active():
            torchrl_actor.make_ready(module, example)
            if config.entropy_coeff != 0 and not torchrl_actor.has_exact_entropy(module, example):
                _logger.warning(
                    "The actor's distribution has no entropy(), so TorchRL estimates it from "
                    "draws, and the entropy bonus depends on how the rows are split."
                )
    return module
