"""Independent random streams from one seed."""

import hashlib
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torchrl.checkpoint import GlobalRNGState


def derive_seed(seed: int, *purpose: object) -> int:
    """A seed for one purpose. Neighbouring seeds share no stream, as they would with `seed + i`."""
    digest = hashlib.sha256(repr((seed, *purpose)).encode()).digest()
    return int.from_bytes(digest[:4], "little") >> 1


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contextmanager
def torch_stream(seed: int, device: torch.device) -> Iterator[None]:
    """Inside, torch draws from `seed` on the CPU and a GPU. Afterwards, as if it had not."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield


class RandomStream:
    """A private state for the global generators of torch, NumPy and Python.

    Networks and users' environments draw from the global generators. Inside `active()` they draw
    from this stream, and whatever else the process does in between cannot disturb it.
    """

    def __init__(self, seed: int) -> None:
        self._globals = GlobalRNGState()
        self._state: dict[str, Any] = self._globals.state_dict()
        with self.active():
            seed_everything(seed)

    @contextmanager
    def active(self) -> Iterator[None]:
        outside = self._globals.state_dict()
        self._globals.load_state_dict(self._state)
        try:
            yield
        finally:
            self._state = self._globals.state_dict()
            self._globals.load_state_dict(outside)

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # A run may move between machines with different numbers of GPUs, or with none.
        loaded = {}
        for name, own in self._state.items():
            saved = state.get(name, own)
            is_per_device = isinstance(own, list)
            loaded[name] = [*saved, *own[len(saved) :]][: len(own)] if is_per_device else saved
        self._state = loaded
