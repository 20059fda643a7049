"""The replay buffer that all off-policy learners share: its layout, its size and its state."""

import shutil
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, unravel_key
from torch import Tensor
from torchrl.data import LazyMemmapStorage, TensorStorage

from truestep.components import torchrl_internals
from truestep.components.errors import SetupError
from truestep.pipelines.capacity import require_memory
from truestep.pipelines.learner import Learner
from truestep.pipelines.settings.loops import OffPolicyLoopSettings

_ROWS_PER_WRITE = 10_000

# A loss need not declare its `in_keys`, so a transition is kept in any case.
_TRANSITION: list[NestedKey] = [
    "observation",
    "action",
    *(("next", key) for key in ("observation", "reward", "done", "terminated")),
]


def keys_read_by(learner: Learner, group: str) -> list[NestedKey]:
    """The entries of a collected batch that a learner's stages and losses may read."""
    readers: list[Any] = list(learner.stages)
    if learner.stepper is not None:
        readers += [term.loss for term in learner.stepper.terms.values()]
    keys = _TRANSITION + [key for reader in readers for key in getattr(reader, "in_keys", ())]
    if group:
        keys += [_within(group, key) for key in (*keys, "active", ("next", "active"))]
    return list(dict.fromkeys(keys))


def _within(group: str, key: NestedKey) -> NestedKey:
    if isinstance(key, tuple) and key[0] == "next":
        return ("next", group, *key[1:])
    return unravel_key((group, key))


def joint_rows(rows: Mapping[str, TensorDictBase]) -> TensorDictBase:
    """Each group's rows under its name. A single agent's are at the root."""
    if "" in rows:
        return rows[""]
    lengths = {len(own) for own in rows.values()}
    if len(lengths) > 1:
        raise SetupError("groups share their buffer, so their stages must give equally many rows")
    return TensorDict(dict(rows), [lengths.pop()])


def as_seen_by(group: str, sample: TensorDictBase) -> TensorDictBase:
    """A sample with one group's entries at the root too. The others stay under their names."""
    return sample.exclude(group).update(sample.get(group)) if group else sample


def require_room(storage: Any, config: OffPolicyLoopSettings, row_bytes: int) -> None:
    require_memory(
        config.minibatch_size * row_bytes, f"minibatch_size: {config.minibatch_size:,} rows"
    )
    # A list grows as it is filled, and has no limit by default.
    rows = storage.max_size if isinstance(storage, TensorStorage) else 0
    what, size = f"buffer_size: {rows:,} transitions", rows * row_bytes
    if not isinstance(storage, LazyMemmapStorage):
        require_memory(
            size, what, "Lower buffer_size, or set buffer_dir to keep the buffer on disk."
        )
    elif config.buffer_dir and size > shutil.disk_usage(config.buffer_dir).free:
        raise SetupError(
            f"{what} need {size / 2**30:,.1f} GiB, more than is free in {config.buffer_dir}"
        )


def stored_rows(buffer: Any) -> TensorDictBase:
    rows = buffer.storage[: len(buffer)]
    return torch.stack(rows).contiguous() if isinstance(rows, list) else rows


class BufferState:
    """A replay buffer as a stateful part, without pickle and without a second copy of its rows."""

    def __init__(self, buffer: Any) -> None:
        generator = torchrl_internals.buffer_generator(buffer)
        assert generator is not None
        self._buffer, self._generator = buffer, generator

    def state_dict(self) -> dict[str, Any]:
        buffer = self._buffer
        rows = stored_rows(buffer).apply(_own_memory_only).to_dict() if len(buffer) else {}
        return {
            "length": len(buffer),
            "rows": rows,
            "sampler": torchrl_internals.sampler_state(buffer.sampler),
            "writer": buffer.writer.state_dict(),
            "generator": self._generator.get_state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        buffer = self._buffer
        buffer.empty()
        rows = TensorDict(state["rows"], [state["length"]])
        for start in range(0, len(rows), _ROWS_PER_WRITE):
            buffer.extend(rows[start : start + _ROWS_PER_WRITE].exclude("index"))
        torchrl_internals.load_sampler_state(buffer.sampler, state["sampler"])
        buffer.writer.load_state_dict(state["writer"])
        self._generator.set_state(state["generator"].clone())


def _own_memory_only(view: Tensor) -> Tensor:
    """The same bytes as a tensor of their own, since torch saves all the storage behind a view."""
    return torch.from_numpy(view.cpu().numpy())
