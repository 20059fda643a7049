"""What a checkpoint holds: every stateful part of a run, under its name."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from truestep.components.envs.specs import spaces_to_data
from truestep.components.errors import NonFiniteGradientError, SetupError
from truestep.components.optim.gradients import held_by
from truestep.components.state.parts import Stateful, load_parts, save_parts
from truestep.components.state.seeding import RandomStream
from truestep.pipelines.logging.observers import Progress
from truestep.pipelines.runs.formats import FORMAT, migrate_state
from truestep.pipelines.training.collection import Collection
from truestep.pipelines.training.learner import Learner, steppers_of
from truestep.pipelines.training.run import Run


@dataclass
class Parts:
    """A run's stateful parts by name, apart from its learners and its environments.

    Attributes:
        shared: The same on all ranks.
        per_rank: Each rank's own. If the number of ranks changes, all get the first rank's.
        generators: Each rank's own too, but seeded anew if the number of ranks changes.
    """

    shared: dict[str, Stateful] = field(default_factory=dict)
    per_rank: dict[str, Stateful] = field(default_factory=dict)
    generators: dict[str, Stateful] = field(default_factory=dict)

    def __or__(self, other: "Parts") -> "Parts":
        taken = self.names() & other.names()
        if taken:
            raise SetupError(f"the run has a part named {min(taken)!r} already")
        return Parts(
            self.shared | other.shared,
            self.per_rank | other.per_rank,
            self.generators | other.generators,
        )

    def names(self) -> set[str]:
        return {*self.shared, *self.per_rank, *self.generators}


@dataclass
class RunState:
    """Saves and restores a run. Every rank must make the same calls."""

    run: Run
    progress: Progress
    learners: Mapping[str, Learner]
    collection: Collection
    random: RandomStream

    def save(self, parts: Parts) -> dict[str, Any]:
        own = save_parts(parts.per_rank | parts.generators)
        own |= {"random": self.random.state_dict(), "collection": self.collection.state_dict()}
        return {
            "format": FORMAT,
            "settings": self.run.config.to_data(),
            "progress": dataclasses.asdict(self.progress),
            "spaces": self._spaces(),
            "learners": save_parts(self.learners),
            "shared": save_parts(parts.shared),
            # From the host, or every rank would allocate on the other ranks' devices.
            "ranks": self.run.ranks.gather(pytree.tree_map_only(Tensor, Tensor.cpu, own)),
        }

    def _spaces(self) -> dict[str, Any] | None:
        """None if a policy needs more than these to act on the environment's own observations."""
        groups = self.collection.groups
        if self.collection.transforms is not None or not groups:
            return None
        return {name: spaces_to_data(own) for name, own in groups.items()}

    def require_finite(self) -> None:
        """A checkpoint of ruined weights would push out the ones that the run can resume from."""
        for stepper in steppers_of(self.learners).values():
            for optimizer in stepper.optimizers.values():
                moments = [x for own in optimizer.state.values() for x in own.values()]
                tensors = [x for x in [*held_by(optimizer), *moments] if isinstance(x, Tensor)]
                if not all(tensor.to_dense().isfinite().all() for tensor in tensors):
                    raise NonFiniteGradientError(
                        "The weights or the optimizer's state have become NaN or infinite, so no "
                        "checkpoint is written of them. The earlier ones are intact. Lower the "
                        "learning rate, or set max_grad_norm."
                    )

    def restore(self, parts: Parts, state: Mapping[str, Any]) -> None:
        state, ranks = migrate_state(state), self.run.ranks
        if state["learners"].keys() != self.learners.keys():
            saved, here = list(state["learners"]), list(self.learners)
            raise SetupError(f"the saved run has the groups {saved}, but this one has {here}")
        load_parts(self.learners, state["learners"])
        load_parts(parts.shared, state["shared"])
        vars(self.progress).update(state["progress"], ended_early=False)

        same_ranks = len(state["ranks"]) == ranks.size
        own = dict(state["ranks"][ranks.rank if same_ranks else 0])
        random = own.pop("random")
        episodes_resume = self._restore_envs(own.pop("collection"), state["settings"], same_ranks)
        if same_ranks:
            self.random.load_state_dict(random)
            load_parts(parts.per_rank | parts.generators, own)
        else:
            load_parts(parts.per_rank, {k: v for k, v in own.items() if k not in parts.generators})
        if not episodes_resume:
            for part in (parts.shared | parts.per_rank).values():
                if hasattr(part, "forget_open_episodes"):
                    part.forget_open_episodes()

    def restore_policy(self, state: Mapping[str, Any]) -> None:
        state = migrate_state(state)
        for name, learner in self.learners.items():
            if name not in state["learners"]:
                groups = list(state["learners"])
                raise SetupError(f"the run has the groups {groups}, but not {name!r}")
            learner.load_actor(state["learners"][name])
        saved = {name: part for name, part in state["ranks"][0].items() if name == "transforms"}
        load_parts(self.collection.stateful_transforms(), saved)

    def _restore_envs(
        self, saved: Mapping[str, Any], settings: Mapping[str, Any], same_ranks: bool
    ) -> bool:
        present, obstacle = self.run.config.to_data(), None
        if any(settings[name] != present[name] for name in ("env_kwargs", "max_episode_steps")):
            obstacle = "their settings have changed"
            self.progress.best_score = None  # It was earned in another task.
        if not same_ranks:
            obstacle = "the number of ranks has changed"
        seed = self.run.seed("resumed", self.progress.frames, self.run.ranks.rank)
        self.random.load_state_dict(RandomStream(seed).state_dict())
        with self.random.active():
            return self.collection.restore(saved, seed, obstacle)
