"""A replay buffer's state, without pickle and without a second copy of its rows."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

_ROWS_PER_WRITE = 10_000
# C++ objects in the state of TorchRL's prioritised samplers. Each one's own state is an array.
_TREES = ("_sum_tree", "_min_tree")


def stored_rows(buffer: Any) -> TensorDictBase:
    rows = buffer.storage[: len(buffer)]
    return torch.stack(rows).contiguous() if isinstance(rows, list) else rows


def save_buffer_state(buffer: Any) -> dict[str, Any]:
    rows = stored_rows(buffer).apply(_own_memory_only).to_dict() if len(buffer) else {}
    return {
        "length": len(buffer),
        "rows": rows,
        "sampler": _sampler_state(buffer.sampler),
        "writer": buffer.writer.state_dict(),
        "generator": buffer._rng.get_state(),
    }


def _own_memory_only(view: Tensor) -> Tensor:
    """The same bytes as a tensor of their own, since torch saves all the storage behind a view."""
    return torch.from_numpy(view.cpu().numpy())


def load_buffer_state(buffer: Any, state: Mapping[str, Any]) -> None:
    buffer.empty()
    rows = TensorDict(state["rows"], [state["length"]])
    for start in range(0, len(rows), _ROWS_PER_WRITE):
        buffer.extend(rows[start : start + _ROWS_PER_WRITE].exclude("index"))
    _load_sampler(buffer.sampler, state["sampler"])
    buffer.writer.load_state_dict(state["writer"])
    buffer._rng.set_state(state["generator"].clone())


def _sampler_state(sampler: Any) -> dict[str, Any]:
    state: dict[str, Any] = sampler.state_dict()
    return state | {name: state[name].__getstate__() for name in _TREES if name in state}


def _load_sampler(sampler: Any, saved: Mapping[str, Any]) -> None:
    state = dict(saved)
    for name in state.keys() & _TREES:
        kind: Any = type(getattr(sampler, name))
        state[name] = kind.__new__(kind)
        state[name].__setstate__(saved[name])
    sampler.load_state_dict(state)
