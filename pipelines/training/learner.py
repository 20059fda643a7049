"""Everything that learns for one agent group."""

import copy
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, cast

from tensordict import TensorDictBase
from torch import nn
from torchrl.data import ReplayBuffer, SamplerWithoutReplacement
from torchrl.objectives.value import VTrace

from truestep.components.data.storage import RowStorage
from truestep.components.envs.spaces import Spaces
from truestep.components.errors import SetupError
from truestep.components.networks.preprocessor import Preprocessor
from truestep.components.notices import notice
from truestep.components.optim.stepper import Stepper
from truestep.components.ranks import Ranks
from truestep.components.stages.advantages import Advantages
from truestep.components.stages.sequences import Sequences
from truestep.components.state.parts import (
    Stateful,
    default_name,
    load_parts,
    save_parts,
    unused_name,
    with_state,
)
from truestep.pipelines.capacity import require_memory, transition_bytes
from truestep.pipelines.groups import pixel_ranges, prefixed
from truestep.pipelines.stages import GroupView, Stage, flatten_time, through
from truestep.pipelines.training.run import Run

Metrics = dict[str, float]


class Experience(Protocol):
    """What off-policy learners share: a `Replay`."""

    def take(self, batch: TensorDictBase) -> int:
        """Store the batch unless it has been stored, and say how many updates it has earned."""

    def sample(self, learner: "Learner") -> TensorDictBase: ...


@dataclass(kw_only=True, eq=False)
class Learner:
    """The networks, stages, buffer and stepper of one agent group, or of a single agent.

    Attributes:
        actor: The policy that is evaluated and exported.
        critic: Saved with the actor. Its normalisers are kept up to date, like the actor's.
        stages: Applied in order to each collected `[envs, steps]` batch, to give the rows that
            the buffer stores. Give all of them. If there are none, the pipeline puts in the usual
            ones.
        buffer: Any TorchRL replay buffer. Off-policy learners all have the same one. On-policy,
            None gives one that holds a batch and draws without replacement.
        stepper: None freezes the group: it acts and does not learn.
        minibatch_size: Rows per minibatch, over all ranks.
        epochs: Passes over each collected batch. On-policy only.
        init_from: A run or a checkpoint to take this group's weights from.
        trained_by: Off-policy, the group whose stepper also trains this one, as a team's does.
        replay: Off-policy, the pipeline sets it.
    """

    actor: nn.Module
    critic: nn.Module | None = None
    stages: list[Stage] = field(default_factory=list)
    buffer: Any = None
    stepper: Stepper | None = None
    minibatch_size: int = 256
    epochs: int = 1
    init_from: Path | None = None
    trained_by: str | None = None
    replay: Experience | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.stages = list(self.stages)

    @property
    def learns(self) -> bool:
        return self.stepper is not None or self.trained_by is not None

    def learn(self, batch: TensorDictBase) -> Iterable[Metrics]:
        """Learn from a collected `[envs, steps]` batch, and give each update's metrics.

        Off-policy, each update is made as its metrics are asked for, so that the groups which share
        a buffer can take turns.
        """
        if self.stepper is None:
            return []
        if self.replay is not None:
            return self._from_replay(self.stepper, self.replay, self.replay.take(batch))
        rows = through(self.stages, batch)
        reports = self.train_on(rows)
        # Only now, so that the updates saw observations as the collecting policy did.
        self.update_normalizers(rows, self.stepper.ranks)
        return reports

    def _from_replay(self, stepper: Stepper, replay: Experience, updates: int) -> Iterator[Metrics]:
        for _ in range(updates):
            metrics = stepper.step(replay.sample(self))
            while stepper.window:
                metrics = stepper.step(replay.sample(self))
            yield metrics or {}

    def train_on(self, rows: TensorDictBase) -> list[Metrics]:
        """On-policy: pass over the rows `epochs` times, in shuffled minibatches."""
        stepper = cast(Stepper, self.stepper)
        sizes = _minibatch_sizes(len(rows), self.minibatch_size, stepper.ranks)
        if len(rows):
            self.buffer.extend(rows)
        if len(self.buffer) != len(rows):
            raise SetupError(
                f"the buffer holds {len(self.buffer):,} rows, but the batch has {len(rows):,}: "
                "an on-policy buffer must start empty and have room for a whole batch"
            )
        reports, stepper.stop_requested = [], False
        for _ in range(self.epochs):
            shuffled = self.buffer.sample(len(rows)).to(rows.device) if len(rows) else rows
            reports += stepper.step_through(shuffled, sizes)
            if stepper.stop_requested:
                break
        self.buffer.empty()
        return reports

    def named_stages(self) -> dict[str, Stage]:
        """The stages by their `name`, or else by that of their class. State is saved under it."""
        named: dict[str, Stage] = {}
        for stage in self.stages:
            name = str(getattr(stage, "name", None) or default_name(stage))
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
        """A copy of the networks and the stepper. The pipeline saves the stages and the buffer."""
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


def stateful_stages(learners: Mapping[str, Learner]) -> dict[str, Stateful]:
    return {
        prefixed(group, name): stage
        for group, learner in learners.items()
        for name, stage in with_state(learner.named_stages()).items()
    }


def counting_inactive(learners: Mapping[str, Learner]) -> list[str]:
    """The groups whose returns include the rewards that their agents get while inactive."""
    return [
        name
        for name, learner in learners.items()
        if all(getattr(stage, "count_inactive", None) is not False for stage in learner.stages)
    ]


def _minibatch_sizes(rows: int, minibatch_size: int, ranks: Ranks) -> list[int]:
    """This rank's part of each minibatch. Every rank gets as many parts, some perhaps empty."""
    counts = ranks.gather(rows)
    total = sum(counts)
    ends = [*range(minibatch_size, total, minibatch_size), total]
    taken = [_apportion(end, counts)[ranks.rank] for end in ends]
    return [after - earlier for earlier, after in itertools.pairwise([0, *taken])]


def _apportion(rows: int, counts: list[int]) -> list[int]:
    """Split `rows` in proportion to `counts`, exactly, and so that no share shrinks as it grows."""
    shares, remaining = [], sum(counts)
    for count in counts:
        shares.append(rows * count // remaining if count else 0)
        rows, remaining = rows - shares[-1], remaining - count
    return shares


def complete_on_policy(
    run: Run, group: str, learner: Learner, spaces: Mapping[str, Spaces]
) -> None:
    """Give an on-policy learner the usual stages and buffer, where it has none."""
    frames = run.local_frames(run.config.iteration_frames)
    # The collected batch, the buffer, and an epoch's shuffled sample of it.
    size = 3 * frames * transition_bytes(spaces.values())
    require_memory(size, f"frames_per_batch: {frames:,} frames")
    if not learner.stages:
        view = GroupView.for_critic(learner.critic, group, spaces, pixels=pixel_ranges(spaces))
        learner.stages = [view, flatten_time] if group else [flatten_time]
    for place, stage in enumerate(learner.stages):
        if isinstance(stage, VTrace):  # By itself, it compares the probabilities of other actions.
            critic: Any = stage.value_network or learner.critic
            learner.stages[place] = Advantages(critic, stage, standardize="none", ranks=run.ranks)
    if learner.buffer is None:
        storage = RowStorage(frames, device=run.device)
        learner.buffer = ReplayBuffer(storage=storage, sampler=SamplerWithoutReplacement())
    envs, rows, last = run.config.num_envs, run.config.iteration_frames, learner.stages[-1]
    rows = envs * last.rows_from(rows // envs) if isinstance(last, Sequences) else rows
    minibatches = math.ceil(rows / learner.minibatch_size)
    accumulate = learner.stepper and learner.stepper.accumulate
    if isinstance(accumulate, int) and accumulate > minibatches:
        notice(
            f"accumulate is {accumulate}, but an epoch has only {minibatches} minibatches and ends "
            "with an update. For larger updates, raise frames_per_batch."
        )
