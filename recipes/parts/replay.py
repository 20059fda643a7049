"""The replay buffer of an off-policy recipe, from the settings."""

from typing import Any

from torchrl.data import LazyMemmapStorage, LazyTensorStorage

from truestep.components import (
    RowStorage,
    SetupError,
)
from truestep.components.disk_storage import DiskStorage
from truestep.pipelines import Run
from truestep.pipelines.settings.loops import OffPolicyLoopSettings


def make_storage(config: OffPolicyLoopSettings) -> LazyTensorStorage:
    """Room for raw transitions: in memory, or in files that go when the storage does."""
    if config.buffer_dir is None or Run.playing.get():
        return RowStorage(config.buffer_size)
    return DiskStorage(config.buffer_size, config.buffer_dir)


def require_fitting_buffer(config: OffPolicyLoopSettings, buffer: Any) -> None:
    """A user's buffer must not contradict the settings that were chosen for it."""
    if Run.resuming.get():
        return
    storage = buffer.storage
    if "buffer_size" in config.chosen() and config.buffer_size != storage.max_size:
        raise SetupError(
            f"buffer_size is {config.buffer_size:,}, but the buffer holds {storage.max_size:,}"
        )
    if config.buffer_dir is not None and not isinstance(storage, LazyMemmapStorage):
        raise SetupError("buffer_dir is set, but the given buffer is not kept on disk")
