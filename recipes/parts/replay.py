"""The replay buffer of an off-policy recipe, from the settings."""

from typing import Any

from torchrl.data import LazyMemmapStorage, LazyTensorStorage, ReplayBuffer, TensorDictReplayBuffer

from truestep.components import RowStorage, SetupError
from truestep.components.data.disk_storage import DiskStorage
from truestep.components.data.priorities import PrioritySampler
from truestep.pipelines import Run
from truestep.pipelines.settings.loops import OffPolicyLoopSettings


def make_buffer(
    config: OffPolicyLoopSettings, given: ReplayBuffer | None = None, *, squared_errors: bool = True
) -> ReplayBuffer:
    """The replay buffer that the settings describe, or the user's if it agrees with them.

    `squared_errors` says what the loss writes to "td_error". Of TorchRL's losses, SAC's write
    absolute values and the others squares.
    """
    if given is not None:
        require_fitting_buffer(config, given)
        return given
    storage = make_storage(config)
    if not config.prioritized_replay:
        return TensorDictReplayBuffer(storage=storage)
    sampler = PrioritySampler(
        config.buffer_size,
        alpha=config.priority_exponent,
        beta=config.importance_exponent,
        squared_errors=squared_errors,
    )
    return TensorDictReplayBuffer(storage=storage, sampler=sampler)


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
    if "prioritized_replay" in config.chosen():
        raise SetupError(
            "prioritized_replay is set, but the given buffer brings its own sampler. Leave the "
            "setting out, and make the buffer with sampler=PrioritySampler(max_size)."
        )
