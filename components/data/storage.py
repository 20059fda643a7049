"""Replay storages: one that samples wide rows faster, and one in temporary files."""

import contextlib
import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

import torch
from filelock import BaseFileLock, FileLock, Timeout
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import LazyMemmapStorage, LazyTensorStorage

from truestep.components import torchrl_internals
from truestep.components.errors import SetupError


class RowStorage(LazyTensorStorage):
    """A `LazyTensorStorage` that copies sampled rows whole; indexing copies number by number."""

    def get(self, index: Any) -> Any:
        if isinstance(index, Tensor) and index.dim() == 1 and index.dtype == torch.int64:
            allocated = torchrl_internals.allocated_rows(self)
            if type(allocated) is TensorDict and self.ndim == 1 and len(index):
                first, last = index.aminmax()
                if int(first) >= 0 and int(last) < len(self):
                    return _rows(allocated, index)
        return super().get(index)


def _rows(value: Any, index: Tensor) -> Any:
    if type(value) is Tensor:
        return value.index_select(0, index.to(value.device))
    if type(value) is not TensorDict:
        return value[index]
    entries = {key: _rows(entry, index) for key, entry in value.items()}
    return torchrl_internals.rows_like(value, entries, len(index))


_IN_USE = "in-use.lock"


class DiskStorage(LazyMemmapStorage):
    """Keeps its rows in a folder of its own under `parent`, which goes when the storage does.

    A process that was killed leaves its folder, and the next storage made there removes it.
    """

    def __init__(self, max_size: int, parent: Path) -> None:
        try:
            parent.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(parent)
            self.folder = Path(tempfile.mkdtemp(prefix="buffer-", dir=parent))
            lock = FileLock(self.folder / _IN_USE, thread_local=False)
            lock.acquire()
            (self.folder / "rows").mkdir()
        except OSError as error:
            raise SetupError(f"buffer_dir: cannot write to {parent}: {error.strerror}") from None
        super().__init__(max_size, scratch_dir=self.folder / "rows")
        self._is_reserved = False
        weakref.finalize(self, _remove, self.folder, lock)

    def set(self, *args: Any, **kwargs: Any) -> Any:
        result = super().set(*args, **kwargs)
        if not self._is_reserved:
            self._reserve_space()
        return result

    def _reserve_space(self) -> None:
        """The files are sparse, and writing to one on a full disk would kill the process."""
        self._is_reserved = True
        if not hasattr(os, "posix_fallocate"):
            return
        try:
            for path in self.folder.rglob("*.memmap"):
                with path.open("r+b") as file:
                    os.posix_fallocate(file.fileno(), 0, max(path.stat().st_size, 1))
        except OSError as error:
            raise SetupError(
                f"buffer_dir: cannot reserve room for the buffer in {self.folder.parent}: "
                f"{error.strerror}"
            ) from None


def _remove_abandoned(parent: Path) -> None:
    # "rows" is made only once the lock is held, so a folder that is just being made is safe.
    for rows in parent.glob("buffer-*/rows"):
        lock = FileLock(rows.parent / _IN_USE, thread_local=False)
        if (rows.parent / _IN_USE).exists():
            with contextlib.suppress(Timeout, OSError):
                lock.acquire(blocking=False)
                _remove(rows.parent, lock)


def _remove(folder: Path, lock: BaseFileLock) -> None:
    shutil.rmtree(folder / "rows", ignore_errors=True)
    lock.release(force=True)
    shutil.rmtree(folder, ignore_errors=True)
