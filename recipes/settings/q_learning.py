"""The settings of the recipes that learn action values."""

from typing import Literal

from pydantic import PositiveInt

from truestep.components.optim.schedules import Linear
from truestep.pipelines.settings.fields import ScheduledFraction
from truestep.recipes.settings.off_policy import TargetSettings


class QLearningSettings(TargetSettings):
    """What DQN and the value-mixing recipes share."""

    group_settings = frozenset({"epsilon", "double_q", "td_loss", "target_update_every"})

    epsilon: ScheduledFraction = Linear(start=1.0, end=0.05, duration=10_000)
    """The chance of a random action while collecting: a number or a schedule."""
    double_q: bool = True
    """The trained network chooses the next action, and the target network values it."""
    td_loss: Literal["huber", "squared"] = "huber"
    """The loss on each TD error."""
    target_update_every: PositiveInt = 1
    """Updates between moves of the target network. With tau: 1, each move is a hard copy."""
