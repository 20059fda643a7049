"""The two pipelines that recipes end in. They differ in what they give their learners."""

from collections.abc import Mapping
from typing import Any

from tensordict import TensorDictBase

from truestep.pipelines.groups import by_name
from truestep.pipelines.settings.loops import OffPolicyLoopSettings
from truestep.pipelines.training.learner import Learner
from truestep.pipelines.training.pipeline import Pipeline
from truestep.pipelines.training.replay import Exploring, Replay
from truestep.pipelines.training.run import Run


class OnPolicyPipeline(Pipeline):
    """Each learner learns from the rows that its stages make of a batch, and only from those.

    A learner without stages gets its group's view, and `flatten_time`.
    """

    def __init__(self, run: Run, collector: Any, learners: Learner | Mapping[str, Learner]) -> None:
        super().__init__(run, collector, learners)


class OffPolicyPipeline(Pipeline):
    """The learners share a replay buffer, and update at a fixed ratio to the frames collected.

    A learner without stages gets its group's `ReplayView`, and then `NStep`. The buffer stores each
    group's rows under its name, and a loss finds its own group's at the root. If the loss has
    "state" among its `in_keys`, it also gets the environment's state, or all agents' observations.

    Args:
        run: Its settings give the replay ratio, the warm-up and the n-step returns.
        collector: Any TorchRL collector. With one step per batch, the policy is never stale.
        learner: One, or one for each agent group by its name, all with the same buffer. With
            several ranks, the steppers must have `replicated=True`.
        explorer: The collector's policy, or each group's, if it should act at random during the
            warm-up. A frozen group never does.
    """

    config: OffPolicyLoopSettings

    def __init__(
        self,
        run: Run,
        collector: Any,
        learner: Learner | Mapping[str, Learner],
        explorer: Exploring | Mapping[str, Exploring] | None = None,
    ) -> None:
        explorers = {} if explorer is None else by_name(explorer)
        self._replay = Replay(run, by_name(learner), explorers)
        super().__init__(run, collector, learner, [self._replay])

    def add_demonstrations(self, transitions: TensorDictBase) -> None:
        """Put a single agent's transitions in the buffer. Every rank must add the same ones.

        They need "observation", "action" (in the environment's units), and "observation",
        "reward" and "terminated" under "next". With masks, each observation needs its mask.
        """
        self._replay.add_demonstrations(transitions)
