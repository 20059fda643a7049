"""The two training loops, and what surrounds a run."""

from typing import TYPE_CHECKING

from truestep.components.lazy import lazy_exports

if TYPE_CHECKING:
    from truestep.pipelines.launch import main
    from truestep.pipelines.learner import Learner
    from truestep.pipelines.off_policy import OffPolicyPipeline
    from truestep.pipelines.on_policy import OnPolicyPipeline
    from truestep.pipelines.origin import recipe
    from truestep.pipelines.pipeline import Pipeline
    from truestep.pipelines.run import Run
    from truestep.pipelines.saved_runs import evaluate, resume
    from truestep.pipelines.trials import trainable
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "launch": "main",
            "learner": "Learner",
            "off_policy": "OffPolicyPipeline",
            "on_policy": "OnPolicyPipeline",
            "origin": "recipe",
            "pipeline": "Pipeline",
            "run": "Run",
            "saved_runs": "evaluate resume",
            "trials": "trainable",
        },
    )

__all__ = [
    "Learner",
    "OffPolicyPipeline",
    "OnPolicyPipeline",
    "Pipeline",
    "Run",
    "evaluate",
    "main",
    "recipe",
    "resume",
    "trainable",
]
