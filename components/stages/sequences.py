"""The stages that networks with memory need: the critic's states, and rows that are sequences."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from truestep.components.errors import SetupError
from truestep.components.networks.agent_inputs import ALL_GROUPS
from truestep.components.networks.critic import Critic
from truestep.components.networks.memory import (
    ACTOR_MEMORY,
    CRITIC_MEMORY,
    EPISODE_START,
    cleared,
)
from truestep.components.networks.preprocessor import PADDING

EPISODE_END = ("next", "episode_end")
"""In a group's view of a batch, the environment's own "done". An agent's may come earlier."""

# The flags at the root are always false, and every key costs time in every minibatch.
NOT_LEARNT_FROM = (
    *("done", "terminated", "truncated", EPISODE_END),
    *(("next", key) for key in ("state", ALL_GROUPS, ACTOR_MEMORY, CRITIC_MEMORY)),
)

_STATES = (ACTOR_MEMORY, CRITIC_MEMORY)


def episode_ends(batch: TensorDictBase) -> Tensor:
    """`[envs, steps]` flags for the frames with which the environment's episode ends."""
    ends: Tensor | None = batch.get(EPISODE_END, batch.get(("next", "done"), None))
    if ends is None:
        raise SetupError("the batch has no ('next', 'done'), which says where its episodes end")
    return ends.flatten(2).any(-1)


class CriticMemory:
    """Adds the critic's state before and after each frame of an `[envs, steps]` batch.

    The collector runs only the actor, so this stage carries the critic's state from one batch to
    the next. The state after a frame is stored before it is cleared, so at a time limit the final
    observation is valued with the memory of its own episode.

    Args:
        critic: Has a `memory`.
        chunk_size: The most frames that its encoder sees at once, but at least one step of all
            environments.
    """

    def __init__(self, critic: Critic, chunk_size: int | None = None) -> None:
        self.critic, self._chunk_size = critic, chunk_size
        self._carried: Tensor | None = None

    @torch.no_grad()
    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        critic, memory = self.critic, self.critic.memory
        assert memory is not None
        envs, steps = batch.shape
        state = memory.blank(envs)
        if not envs:
            empty = state.unsqueeze(1).expand(-1, steps, *state.shape[1:])
            return batch.set(CRITIC_MEMORY, empty).set(("next", CRITIC_MEMORY), empty)
        if self._carried is not None:
            state = self._carried.to(state)

        span = max(1, self._chunk_size // envs) if self._chunk_size else steps
        inputs = batch.select(*critic.in_keys, strict=False)
        features = torch.cat([critic.features(chunk) for chunk in inputs.split(span, 1)], 1)
        active, ends = critic.active_in(batch), episode_ends(batch)
        before, after = [], []
        for step in range(steps):
            before.append(state)
            _, state = memory.step(
                features[:, step], state, None if active is None else active[:, step]
            )
            after.append(state)
            state = cleared(state, ends[:, step])
        self._carried = state
        batch.set(CRITIC_MEMORY, torch.stack(before, 1))
        return batch.set(("next", CRITIC_MEMORY), torch.stack(after, 1))

    def forget_open_episodes(self) -> None:
        self._carried = None

    def state_dict(self) -> dict[str, Tensor | None]:
        return {"carried": self._carried}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._carried = state["carried"]


class Sequences:
    """Cuts an `[envs, steps]` batch into rows whose entries are `[rows, length, ...]`.

    Of the networks' states, a row keeps those before its first frame, and "episode_start" says
    where they must be cleared. If `length` does not divide the steps, each environment's last row
    is filled up with copies of its last frame, which `("collector", "mask")` rules out.
    """

    left_out: tuple[Any, ...] = NOT_LEARNT_FROM

    def __init__(self, length: int) -> None:
        self.length = length

    def rows_from(self, steps: int) -> int:
        """How many rows one environment's steps give."""
        return math.ceil(steps / self.length)

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        ends = episode_ends(batch)
        starts = torch.cat([torch.zeros_like(ends[:, :1]), ends[:, :-1]], 1)
        first_states = batch.select(*_STATES, strict=False)[:, :: self.length]
        frames = batch.exclude(*_STATES, *self.left_out)
        frames = self._padded(frames.set(EPISODE_START, starts))
        count = first_states.shape.numel()
        entries = {
            key: value.reshape(count, self.length, *value.shape[2:])
            for key, value in frames.items(True, True)
        }
        entries |= {key: state.flatten(0, 1) for key, state in first_states.items()}
        return TensorDict(entries, [count], device=batch.device)

    def _padded(self, frames: TensorDictBase) -> TensorDictBase:
        envs, steps = frames.shape
        if steps % self.length == 0:
            return frames
        # Real frames, since zeros may be no valid action, or a mask that allows nothing.
        times = torch.arange(self.rows_from(steps) * self.length, device=frames.device)
        frames, real = frames[:, times.clamp_max(steps - 1)], (times < steps).expand(envs, -1)
        mask = frames.get(("collector", "mask"), real)
        frames.set(("collector", "mask"), mask & real.view(*real.shape, *[1] * (mask.dim() - 2)))
        return frames.set(PADDING, ~real)


class StreamedSequences(Sequences):
    """`Sequences` for a replay buffer: steps wait until they fill a row, so none is padded."""

    in_keys = (ACTOR_MEMORY,)
    left_out = tuple(key for key in NOT_LEARNT_FROM if key != ("next", "state"))

    def __init__(self, length: int) -> None:
        super().__init__(length)
        self._pending: list[TensorDictBase] = []

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        self._pending.append(batch)
        steps = sum(part.shape[1] for part in self._pending)
        if steps < self.length:
            return TensorDict({}, [0])
        joined, end = torch.cat(self._pending, 1), steps - steps % self.length
        self._pending = [joined[:, end:].clone()] if end < steps else []
        return super().__call__(joined[:, :end])

    def single(self, rows: TensorDictBase) -> TensorDictBase:
        raise SetupError(
            "demonstrations are single transitions, and memory and td_lambda need more"
        )

    def forget_open_episodes(self) -> None:
        self._pending = []

    def state_dict(self) -> dict[str, Any]:
        return {"pending": [(part.to_dict(), list(part.shape)) for part in self._pending]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._pending = [TensorDict(*part, device="cpu").clone() for part in state["pending"]]
