"""The actor that a bundled recipe makes from its settings, for opening a run's policy."""

from typing import cast

from torch import nn

from truestep.components.envs.spaces import Spaces
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.training.run import Run
from truestep.recipes.parts.off_policy import make_off_policy_actor, make_q_actor
from truestep.recipes.parts.on_policy import make_actor
from truestep.recipes.settings import Settings
from truestep.recipes.settings.off_policy import QLearningSettings, SACSettings
from truestep.recipes.settings.on_policy import OnPolicySettings


def make_usual_actor(run: Run, config: RunSettings, spaces: Spaces) -> nn.Module:
    """A bundled recipe's actor for one group, without anything else that its `build` makes."""
    if isinstance(config, OnPolicySettings):
        return make_actor(run, config, spaces, None)
    if isinstance(config, QLearningSettings):
        return make_q_actor(run, cast(Settings, config), spaces)
    stochastic = isinstance(config, SACSettings)
    return make_off_policy_actor(
        run, cast(Settings, config), spaces, None, None, stochastic=stochastic
    )
