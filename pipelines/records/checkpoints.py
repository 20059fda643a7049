"""Checkpoint files. They hold tensors and plain data, and loading one runs no code from it."""

import logging
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from truestep.components.errors import CheckpointError, SetupError
from truestep.pipelines.records.formats import FORMAT, migrate_state, require_known_format
from truestep.pipelines.records.run_folder import atomic_write

_logger = logging.getLogger("truestep")

BEST = "best.pt"


class Checkpoints:
    """The folder `checkpoints/` of a run: `iteration-N.pt` for the latest few, and `best.pt`."""

    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / "checkpoints"

    def numbered(self) -> list[Path]:
        """Newest first."""
        files = self.path.glob("iteration-*[0-9].pt")
        return sorted(files, key=lambda file: -int(file.stem.rpartition("-")[2]))

    def save(self, state: Mapping[str, Any], iteration: int, keep: int) -> None:
        write_checkpoint(self.path / f"iteration-{iteration:08d}.pt", state)
        for old in self.numbered()[keep:]:
            old.unlink()

    def save_best(self, state: Mapping[str, Any]) -> None:
        write_checkpoint(self.path / BEST, state)

    def latest_good(self) -> tuple[Path, dict[str, Any]] | None:
        """The newest checkpoint that is whole, or None if there has never been one."""
        files = [*self.numbered(), *self.path.glob(BEST)]
        for file in files:
            try:
                return file, read_checkpoint(file)
            except CheckpointError as error:
                _logger.warning(f"{error}; looking for an earlier one.")
        if files:
            raise CheckpointError(f"every checkpoint in {self.path} is damaged")
        return None

    def set_aside_after(self, iteration: int) -> None:
        """Rename the damaged checkpoints that a resumed run has gone back behind."""
        for file in self.numbered():
            if int(file.stem.rpartition("-")[2]) > iteration:
                file.replace(file.with_suffix(".damaged"))


def find_checkpoint(path: Path) -> dict[str, Any]:
    """A checkpoint file, or the latest of a run's folder."""
    if path.is_file():
        return read_checkpoint(path)
    latest = Checkpoints(path).latest_good()
    if latest is None:
        raise SetupError(f"{path} is neither a checkpoint nor a run that has one")
    return latest[1]


def write_checkpoint(path: Path, state: Mapping[str, Any]) -> None:
    content = {"format": FORMAT, "state": _encode(state, "state")}
    path.parent.mkdir(exist_ok=True)
    with atomic_write(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            # torch reports a full disk as a failure of its archive writer.
            raise error.__context__ or error from None


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        # torch.load does not look at the archive's checksums.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile("a checksum is wrong")
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(f"The checkpoint {path} holds more than tensors and data") from error
    except (zipfile.BadZipFile, EOFError, OSError, RuntimeError, ValueError) as error:
        raise CheckpointError(f"The checkpoint {path} is damaged ({error})") from error
    if not isinstance(content, dict) or "format" not in content:
        raise CheckpointError(f"The file {path} is not a Truestep checkpoint")
    require_known_format(content["format"], path)
    return migrate_state(_decode(content["state"]))


def _encode(value: Any, where: str) -> Any:
    """NumPy's values as tagged tensors, since the restricted loader knows only torch's."""
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        content = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        shape = value.shape if isinstance(value, np.ndarray) else None
        return {"__numpy__": content, "dtype": value.dtype.str, "shape": shape}
    if isinstance(value, torch.Tensor):
        return value.detach().as_subclass(torch.Tensor)
    if isinstance(value, TensorDictBase):
        return _encode(value.to_dict(), where)
    if isinstance(value, Mapping):
        return {key: _encode(item, f"{where}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list | tuple | set) and not isinstance(value, torch.Size):
        kind = next(kind for kind in (list, tuple, set) if isinstance(value, kind))
        return kind(_encode(item, f"{where}[{i}]") for i, item in enumerate(value))
    if value is None or type(value) in (bool, int, float, str, bytes, torch.Size, torch.device):
        return value
    raise CheckpointError(
        f"{where} is a {type(value).__name__}, but a checkpoint can hold only tensors, arrays, "
        "numbers and text, in lists, tuples, sets and dicts"
    )


def _decode(value: Any) -> Any:
    if isinstance(value, dict) and "__numpy__" in value:
        array = np.frombuffer(value["__numpy__"].numpy().tobytes(), value["dtype"]).copy()
        return array[0] if value["shape"] is None else array.reshape(value["shape"])
    if isinstance(value, dict):
        return {key: _decode(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(_decode, value))
    return value
