"""The replay buffer that all off-policy learners share: its size and its state."""

import shutil
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import LazyMemmapStorage, RandomSampler, TensorStorage

from truestep.components import torchrl_internals
from truestep.components.data.priorities import PrioritySampler
from truestep.components.errors import SetupError
from truestep.components.optim.schedules import Schedule
from truestep.pipelines.settings.loops import OffPolicyLoopSettings
from truestep.pipelines.training.capacity import require_memory

_ROWS_PER_WRITE = 10_000


def require_same_entries(buffer: Any, rows: TensorDictBase) -> None:
    """TorchRL would fill in zeros for an entry that the stored rows lack."""
    if len(buffer):
        stored = set(buffer.storage[0].keys(True, True)) - {"index"}
        added = [key for key in rows.keys(True, True) if key not in stored]
        if added:
            raise SetupError(
                f"new rows have the entry {added[0]!r}, which those in the buffer lack. Begin with "
                "an empty buffer, as a new run with init_from does."
            )


def require_room(storage: Any, config: OffPolicyLoopSettings, row_bytes: int) -> None:
    accumulate = config.accumulate
    minibatches = max(accumulate.extremes()) if isinstance(accumulate, Schedule) else accumulate
    window = int(config.minibatch_size * minibatches)
    require_memory(window * row_bytes, f"accumulate and minibatch_size: {window:,} rows")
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


def give_generator(buffer: Any, seed: int) -> None:
    """Unless the storage is on an accelerator, where a generator on the CPU cannot draw."""
    device = getattr(buffer.storage, "device", None)
    is_on_cpu = device in (None, "auto") or torch.device(device).type == "cpu"
    if is_on_cpu and torchrl_internals.buffer_generator(buffer) is None:
        buffer.set_rng(torch.Generator().manual_seed(seed))


def draws_from_own_generator(buffer: Any) -> bool:
    """Otherwise it may draw from the global generators, which differ between ranks."""
    has_one = torchrl_internals.buffer_generator(buffer) is not None
    return has_one and type(buffer.sampler) in (RandomSampler, PrioritySampler)


def stored_rows(buffer: Any) -> TensorDictBase:
    rows = buffer.storage[: len(buffer)]
    return torch.stack(rows).contiguous() if isinstance(rows, list) else rows


class BufferState:
    """A replay buffer as a stateful part, without pickle and without a second copy of its rows."""

    def __init__(self, buffer: Any) -> None:
        self._buffer, self._generator = buffer, torchrl_internals.buffer_generator(buffer)

    def state_dict(self) -> dict[str, Any]:
        buffer = self._buffer
        rows = stored_rows(buffer).apply(_own_memory_only).to_dict() if len(buffer) else {}
        return {
            "length": len(buffer),
            "rows": rows,
            "sampler": torchrl_internals.sampler_state(buffer.sampler),
            "writer": buffer.writer.state_dict(),
            "generator": None if self._generator is None else self._generator.get_state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        buffer = self._buffer
        buffer.empty()
        rows = TensorDict(state["rows"], [state["length"]])
        for start in range(0, len(rows), _ROWS_PER_WRITE):
            buffer.extend(rows[start : start + _ROWS_PER_WRITE].exclude("index"))
        torchrl_internals.load_sampler_state(buffer.sampler, state["sampler"])
        buffer.writer.load_state_dict(state["writer"])
        if self._generator is not None and state["generator"] is not None:
            self._generator.set_state(state["generator"].clone())


def _own_memory_only(view: Tensor) -> Tensor:
    """The same bytes as a tensor of their own, since torch saves all the storage behind a view."""
    return torch.from_numpy(view.cpu().numpy())
