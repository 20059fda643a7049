"""The settings of the exploration bonus."""

from typing import ClassVar, Literal

from truestep.components.errors import SetupError
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.settings.fields import Scheduled


class CuriositySettings(RunSettings):
    """For a bonus that rewards an agent for what is new to it."""

    fixed_settings = frozenset({"curiosity"})
    group_settings = frozenset({"curiosity", "curiosity_weight", "curiosity_lr"})
    earlier_values: ClassVar = {"curiosity": None, "curiosity_weight": 0.01, "curiosity_lr": 1e-3}

    curiosity: Literal["e3b", "icm"] | None = None
    """Reward what is new in this episode (e3b), or what the agent cannot yet predict (icm)."""
    curiosity_weight: Scheduled = 0.01
    """The spread of that bonus per step, in the units of the reward: a number or a schedule."""
    curiosity_lr: Scheduled = 1e-3
    """The learning rate of curiosity's networks. With 0, its features stay random."""

    def account_for(self, reads: set[str]) -> None:
        if "curiosity" in self.chosen() and "curiosity" not in reads:
            raise SetupError(
                "curiosity is set, but no learner of this recipe takes it. A recipe of your own "
                "needs parts.add_curiosity(run, config, spaces, learner)."
            )
        super().account_for(reads)
