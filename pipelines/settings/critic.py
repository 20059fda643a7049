"""The settings of a recipe that has a critic."""

from typing import ClassVar, Self

from truestep.components.errors import SetupError
from truestep.pipelines.settings.fields import Scheduled
from truestep.pipelines.settings.loops import LearningSettings


class CriticSettings(LearningSettings):
    """Lets the critic learn at a rate of its own."""

    group_settings = frozenset({"critic_lr"})
    earlier_values: ClassVar = {"critic_lr": None}

    critic_lr: Scheduled | None = None
    """The critic's learning rate: a number or a schedule. By default lr."""

    def require_same_parts_as(self, saved: Self) -> None:
        super().require_same_parts_as(saved)
        if (saved.critic_lr is None) != (self.critic_lr is None):
            raise SetupError(
                "critic_lr: a resumed run can change it, but cannot gain or lose it. Start a new "
                "run with init_from."
            )
