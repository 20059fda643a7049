"""Everything that learns for one agent group."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensordict import TensorDictBase
from torch import nn

from truestep.components.errors import SetupError
from truestep.components.networks.preprocessor import Preprocessor
from truestep.components.optim.ranks import Ranks
from truestep.components.optim.stepper import Stepper
from truestep.components.stages.advantages import Advantages
from truestep.components.state.parts import (
    Stateful,
    default_name,
    load_parts,
    save_parts,
    unused_name,
)
from truestep.pipelines.stages import GroupView, Stage


@dataclass(kw_only=True)
class Learner:
    """The networks, stages, buffer and stepper of one agent group, or of a single agent.

    Attributes:
        actor: The policy that is evaluated and exported.
        critic: Saved with the actor. Its normalisers are kept up to date, like the actor's.
        stages: Applied in order to each collected `[envs, steps]` batch, to give the rows that
            the buffer stores. Give all of them. If there are none, the loop puts in its usual
            ones.
        advantage: The stage that adds advantages and value targets. On-policy only.
        buffer: Any TorchRL replay buffer. Off-policy learners all have the same one. On-policy,
            None gives one that holds a batch and draws without replacement.
        stepper: None freezes the group: it acts and does not learn.
        minibatch_size: Rows per minibatch, over all ranks.
        epochs: Passes over each collected batch. On-policy only.
        init_from: A run or a checkpoint to take this group's weights from.
    """

    actor: nn.Module
    critic: nn.Module | None = None
    stages: list[Stage] = field(default_factory=list)
    advantage: Stage | None = None
    buffer: Any = None
    stepper: Stepper | None = None
    minibatch_size: int = 256
    epochs: int = 1
    init_from: Path | None = None

    def __post_init__(self) -> None:
        self.stages = list(self.stages)
        estimators = [stage for stage in self.stages if isinstance(stage, Advantages)]
        if self.advantage is None and estimators:
            self.advantage = estimators[0]
        if self.stages and self.advantage is not None and self.advantage not in self.stages:
            raise SetupError("stages must list all of a learner's stages, its advantage included")
        self._first_advantage = self.advantage

    def stages_to_run(self) -> list[Stage]:
        """The stages. If `advantage` has been assigned to, that takes the first one's place."""
        stages = [self.advantage if s is self._first_advantage else s for s in self.stages]
        return [stage for stage in stages if stage is not None]

    def named_stages(self) -> dict[str, Stage]:
        """The stages by their `name`, or else by that of their class. State is saved under it."""
        named: dict[str, Stage] = {}
        for stage in self.stages_to_run():
            name = str(getattr(stage, "name", None) or default_name(stage))
            if stage is self.advantage:
                name = "advantages"
            if name in named and hasattr(stage, "state_dict"):
                raise SetupError(f"two stages with state are called {name!r}: give one a `name`")
            named[unused_name(name, named)] = stage
        return named

    def preprocessors(self) -> list[Preprocessor]:
        """Those of the actor, the critic and the stages' networks, each once."""
        of_stages = [network for stage in self.stages for network in getattr(stage, "networks", ())]
        modules = (m for one in (*self._networks().values(), *of_stages) for m in one.modules())
        return [module for module in dict.fromkeys(modules) if isinstance(module, Preprocessor)]

    def update_normalizers(self, rows: TensorDictBase, ranks: Ranks | None = None) -> None:
        for preprocessor in self.preprocessors():
            preprocessor.update(rows, ranks)

    def _networks(self) -> dict[str, nn.Module]:
        if self.critic is None:
            return {"actor": self.actor}
        return {"actor": self.actor, "critic": self.critic}

    def state_dict(self) -> dict[str, Any]:
        """A copy of the networks and the stepper. The loop saves the stages and the buffer."""
        state = copy.deepcopy(save_parts(self._networks()))
        if self.stepper is not None:
            state["stepper"] = self.stepper.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        parts: dict[str, Stateful] = dict(self._networks())
        if self.stepper is not None:
            parts["stepper"] = self.stepper
        load_parts(parts, state)

    def load_actor(self, state: Mapping[str, Any]) -> None:
        load_parts({"actor": self.actor}, {"actor": state["actor"]})


def steppers_of(learners: Mapping[str, Learner]) -> dict[str, Stepper]:
    """The steppers of the groups that learn, by group."""
    return {name: one.stepper for name, one in learners.items() if one.stepper is not None}


def counting_inactive(learners: Mapping[str, Learner]) -> list[str]:
    """The groups whose returns include what their agents are paid while inactive."""
    return [
        name
        for name, learner in learners.items()
        if any(isinstance(stage, GroupView) and stage.count_inactive for stage in learner.stages)
    ]
