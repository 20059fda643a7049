"""A TorchRL environment that can also be stepped without building TensorDicts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl import data
from torchrl.envs import EnvBase

from truestep.components.envs.info import FinalInfo
from truestep.components.envs.spaces import Spaces, Tree
from truestep.components.envs.specs import action_spec, observation_specs
from truestep.components.errors import SetupError

DONE_KEYS = ("done", "terminated", "truncated")


class BatchedEnv(EnvBase):
    """A batch of environments whose finished members are reset only when asked.

    `advance` and `restart` work on nested dicts of tensors, for `LeanCollector`. TorchRL's `step`
    and `reset` are thin layers over them.

    Attributes:
        groups: The spaces of each agent group. A single-agent environment has the one group "",
            whose keys are at the root.
        time_limit: The most steps in an episode, if that is known.
        classes: Those of the simulators in this process, whose variables a checkpoint saves.
        unrestored: What the last `restore_simulators` could not reach, although it went on.
    """

    def __init__(
        self,
        groups: Mapping[str, Spaces],
        num_envs: int,
        device: torch.device | str,
        time_limit: int | None,
        marks_active: bool = False,
    ) -> None:
        super().__init__(device=device, batch_size=[num_envs])
        if marks_active:
            groups = {name: replace(agent, marks_active=True) for name, agent in groups.items()}
        self.groups, self.time_limit = dict(groups), time_limit
        self.classes: list[type] = []
        self._gives_state = True
        self._final_info = FinalInfo()
        self.unrestored: list[str] = []
        observations, actions, rewards = (data.Composite(shape=(num_envs,)) for _ in range(3))
        for name, agent in groups.items():
            batch = (num_envs, *agent.agent_shape)
            seen = observation_specs(agent, batch)
            if marks_active:
                seen["active"] = data.Binary(1, (*batch, 1), dtype=torch.bool)
            for spec, entries in (
                (observations, seen),
                (actions, {"action": action_spec(agent, batch)}),
                (rewards, {"reward": data.Unbounded((*batch, 1))}),
            ):
                spec.update({name: data.Composite(entries, shape=batch)} if name else entries)
        flags = {key: data.Categorical(2, (num_envs, 1), dtype=torch.bool) for key in DONE_KEYS}
        self.observation_spec = observations
        self.full_action_spec = actions
        self.full_reward_spec = rewards
        self.full_done_spec = data.Composite(flags, shape=(num_envs,))
        self.is_closed = False

    @property
    def spaces(self) -> Spaces:
        """Those of a single-agent environment."""
        return self.groups[""]

    @property
    def steps_arrays(self) -> bool:
        """Whether `advance_arrays` and `restart_arrays` do the same as those two, in NumPy."""
        return False

    def advance(self, actions: Tree) -> dict[str, Any]:
        """Step every environment, and return what TorchRL keeps under "next"."""
        raise NotImplementedError

    def restart(self, finished: Tensor | None = None) -> dict[str, Any]:
        """Reset the finished environments, or all, and return everyone's observations."""
        raise NotImplementedError

    def pop_info(self) -> dict[str, tuple[float, float]]:
        """The sum and the count of each numeric info entry since the last call, by metric key.

        An entry that cannot be logged has the count 0.
        """
        raise NotImplementedError

    def pop_final_info(self) -> FinalInfo:
        """That of the episodes which have ended since the last call."""
        return self._final_info.pop()

    def give_state(self, is_read: bool) -> None:
        """Say whether anything reads "state". If not, `advance` and `restart` leave it out."""
        self._gives_state = is_read

    def set_attributes(self, values: Mapping[str, float]) -> None:
        """Set numbers in every simulator, by paths such as "world.agents.0.mass"."""
        raise SetupError(f"the attributes of a {type(self).__name__} cannot be set")

    def frame(self) -> np.ndarray[Any, Any]:
        """An RGB picture of the first environment."""
        raise NotImplementedError

    def save_simulators(self) -> Any:
        raise NotImplementedError

    def restore_simulators(self, state: Any) -> dict[str, Any]:
        """Return to a saved state and give its observations, or raise `NotRestored`."""
        raise NotImplementedError

    def as_tensordict(self, tree: Mapping[str, Any], batch: tuple[int, ...]) -> TensorDictBase:
        """Nested tensors as a TensorDict in which each group's batch includes its agents."""
        entries = {}
        for key, value in tree.items():
            if isinstance(value, Mapping) and key == "next":
                value = self.as_tensordict(value, batch)
            elif isinstance(value, Mapping) and key in self.groups:
                value = TensorDict(value, (*batch, *self.groups[key].agent_shape))
            entries[key] = value
        return TensorDict(entries, batch, device=self.device)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self.as_tensordict(self.advance(tensordict), self.batch_size)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        finished = None if tensordict is None else tensordict.get("_reset", None)
        observations = self.restart(None if finished is None else finished.reshape(-1))
        return self.as_tensordict(observations, self.batch_size)


class NotRestored(Exception):
    """The simulators could not be returned to a saved state. The message says why."""
