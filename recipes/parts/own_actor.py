"""A user's TorchRL actor in an on-policy recipe."""

import logging
from collections.abc import Callable
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn

from truestep.components import SetupError, Spaces
from truestep.components.policies import module_inputs, torchrl_actor
from truestep.components.state.seeding import RandomStream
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
        module_inputs.require_some_input(module, spaces)
        example = module_inputs.example_inputs(spaces).to(run.device)
        try:
            with RandomStream(run.seed("lazy layers")).active():
                _make_ready(module, example, has_bonus=config.entropy_coeff != 0)
        except KeyError as error:
            if module_inputs.names_read(module) <= set(example.keys()):
                raise
            raise module_inputs.not_given(module, spaces, example.keys()) from error
    return module


def _make_ready(actor: nn.Module, example: TensorDictBase, has_bonus: bool) -> None:
    torchrl_actor.make_ready(actor, example)
    if has_bonus and not torchrl_actor.has_exact_entropy(actor, example):
        _logger.warning(
            "The actor's distribution has no entropy(), so TorchRL estimates it from draws, and "
            "the entropy bonus depends on how the rows are split."
        )
