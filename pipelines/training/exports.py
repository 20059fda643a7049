"""The policies that a pipeline exports."""

from collections.abc import Mapping
from typing import Any

from truestep.components.policies.fixed import FixedPolicy
from truestep.pipelines.exporting.archive import exported_files, foretell_failures
from truestep.pipelines.exporting.deployed import Deployed, deploy
from truestep.pipelines.training.collection import Collection
from truestep.pipelines.training.learner import Learner


class Exports:
    """The learners' present actors, each behind the environment's transforms."""

    def __init__(
        self, learners: Mapping[str, Learner], collector: Any, collection: Collection
    ) -> None:
        self._learners, self._collector, self._collection = learners, collector, collection

    @property
    def has_transforms(self) -> bool:
        """Whether the environments have TorchRL transforms."""
        return self._collection.transforms is not None

    @property
    def groups(self) -> list[str]:
        """All groups but those that a function plays."""
        learners = self._learners.items()
        return [name for name, one in learners if not isinstance(one.actor, FixedPolicy)]

    def deployed(self, group: str = "") -> Deployed:
        """A copy of a group's policy as it is exported: a plain module on raw observations."""
        actor, env = self._learners[group].actor, getattr(self._collector, "env", None)
        spaces = self._collection.groups.get(group)
        return deploy(actor, group, env, spaces, self._collection.transforms)

    def foretell_failures(self) -> None:
        if self.has_transforms:
            foretell_failures(self.groups, self.deployed)

    def files(self) -> dict[str, bytes | None]:
        return exported_files(self.groups, self.deployed)
