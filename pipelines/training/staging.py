"""Running the learners' stages, and finding those that have state."""

from collections.abc import Mapping

from tensordict import TensorDictBase

from truestep.components.errors import SetupError
from truestep.components.state.parts import Stateful, with_state
from truestep.pipelines.groups import prefixed
from truestep.pipelines.training.learner import Learner
from truestep.pipelines.training.tally import Tally


def through_stages(
    learner: Learner, group: str, batch: TensorDictBase, tally: Tally
) -> TensorDictBase:
    frames, batch = batch.shape.numel(), batch.copy()
    for stage in learner.stages_to_run():
        batch = stage(batch)
        if not isinstance(batch, TensorDictBase):
            raise SetupError(f"the stage {stage!r} must return the batch, not {batch!r:.60}")
        tally.add_stage_metrics(group, getattr(stage, "metrics", {}), frames)
    return batch


def stateful_stages(learners: Mapping[str, Learner]) -> dict[str, Stateful]:
    return {
        prefixed(group, name): stage
        for group, learner in learners.items()
        for name, stage in with_state(learner.named_stages()).items()
    }
