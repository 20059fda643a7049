"""The settings that the off-policy recipes share."""

from pydantic import Field

from truestep.pipelines.settings.loops import (
    OffPolicyLoopSettings,
)
from truestep.recipes.settings.shared import GymnasiumSettings


class OffPolicySettings(OffPolicyLoopSettings, GymnasiumSettings):
    """For a single agent that learns with target networks, in a Gymnasium environment."""

    tau: float = Field(default=0.005, gt=0, le=1)
    """How far the target networks move at each of their updates."""
