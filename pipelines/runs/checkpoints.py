"""The checkpoints of a run. Each holds tensors and plain data, and loading it runs no code."""

import errno
import logging
import mmap
import pickle
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from truestep.components.errors import CheckpointError, SetupError
from truestep.pipelines.runs.formats import FORMAT, migrate_state, require_known_format
from truestep.pipelines.runs.run_folder import RunFolder, atomic_write

_PLAIN = (type(None), bool, int, float, str)
# torch's restricted loader knows few types. The others are stored as dicts with one of these keys.
_TAGS = ("__numpy__", "__bytes__", "__set__", "__items__")
# The rows of a replay buffer, today and in format 1. They may be larger than memory.
_LEFT_ON_DISK = {("shared", "buffer", "rows"), ("loop", "buffer", "rows")}


class DamagedCheckpoint(CheckpointError):
    """The file's content is at fault, and not this machine's ability to read it."""


def write_checkpoint(path: Path, state: Mapping[str, Any]) -> None:
    content = {"format": FORMAT, "state": _encode(state, "state")}
    path.parent.mkdir(exist_ok=True)
    with atomic_write(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            # torch reports a full disk as a failure of its archive writer.
            raise error.__context__ or error from None
        file.flush()
        try:
            _load_without_tensors(Path(file.name))
        except (pickle.UnpicklingError, RuntimeError) as error:
            raise CheckpointError(
                f"{path} was not written: it could not be loaded again"
            ) from error


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        # torch.load does not look at the archive's checksums.
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile("a checksum is wrong")
            content = _load_without_tensors(path)
            # Read-only, since the system refuses a writable mapping that is larger than memory.
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except pickle.UnpicklingError as error:
        raise DamagedCheckpoint(
            f"The checkpoint {path} holds more than tensors and data"
        ) from error
    except (zipfile.BadZipFile, EOFError, RuntimeError, ValueError) as error:
        raise DamagedCheckpoint(f"The checkpoint {path} is damaged ({error})") from error
    except OSError as error:
        if error.errno == errno.EINVAL:  # zipfile followed an offset that leads out of the file.
            raise DamagedCheckpoint(f"The checkpoint {path} is damaged ({error})") from error
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    if not isinstance(content, dict) or "format" not in content:
        raise DamagedCheckpoint(f"The file {path} is not a Truestep checkpoint")
    require_known_format(content["format"], path)
    with warnings.catch_warnings(action="ignore"):  # That the mapping is not writable.
        file_bytes = torch.frombuffer(mapping, dtype=torch.uint8)
    return migrate_state(_decode(content["state"], file_bytes, ()))


def _load_without_tensors(path: Path) -> Any:
    """Each tensor comes as its shape and its place in the file."""
    return torch.load(path, map_location="meta", weights_only=True)


def _encode(value: Any, where: str) -> Any:
    if type(value) in (*_PLAIN, torch.Size, torch.device):
        return value
    if isinstance(value, Tensor):
        return value.detach().as_subclass(Tensor).to_dense()
    if isinstance(value, TensorDictBase):
        return _encode(value.to_dict(), where)
    if type(value) is bytes:
        return {"__bytes__": _as_tensor(value)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OVT":
        shape = value.shape if isinstance(value, np.ndarray) else None
        return {"__numpy__": _as_tensor(value.tobytes()), "dtype": value.dtype.str, "shape": shape}
    if isinstance(value, Mapping):
        items = [
            (_encode(k, f"a key of {where}"), _encode(v, f"{where}[{k!r}]"))
            for k, v in value.items()
        ]
        has_plain_keys = all(type(key) in _PLAIN and key not in _TAGS for key in value)
        return dict(items) if has_plain_keys else {"__items__": items}
    if isinstance(value, list | tuple | set | frozenset):
        members = [_encode(item, f"{where}[{i}]") for i, item in enumerate(value)]
        if isinstance(value, set | frozenset):
            return {"__set__": members, "frozen": isinstance(value, frozenset)}
        return tuple(members) if isinstance(value, tuple) else members
    raise CheckpointError(
        f"{where} is a {type(value).__name__}, but a checkpoint can hold only tensors, arrays, "
        "numbers and text, in lists, tuples, sets and dicts"
    )


def _as_tensor(content: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(content, np.uint8).copy())


def _decode(value: Any, file_bytes: Tensor, path: tuple[Any, ...]) -> Any:
    def decoded(inner: Any) -> Any:
        return _decode(inner, file_bytes, path)

    if isinstance(value, Tensor):
        view = _view_in_file(value, file_bytes)
        return view if path[:3] in _LEFT_ON_DISK else view.clone()
    if type(value) in (list, tuple, set):
        return type(value)(map(decoded, value))
    if not isinstance(value, dict):
        return value
    if "__numpy__" in value:
        content, shape = decoded(value["__numpy__"]).numpy().tobytes(), value["shape"]
        dtype = np.dtype(value["dtype"])
        array = np.ndarray(shape or (), dtype, bytearray(content).ljust(dtype.itemsize, b"\0"))
        return array[()] if shape is None else array
    if "__bytes__" in value:
        return decoded(value["__bytes__"]).numpy().tobytes()
    if "__set__" in value:
        return (frozenset if value["frozen"] else set)(decoded(value["__set__"]))
    if "__items__" in value:
        return dict(decoded(value["__items__"]))
    return {key: _decode(item, file_bytes, (*path, key)) for key, item in value.items()}


def _view_in_file(placeholder: Tensor, file_bytes: Tensor) -> Tensor:
    if placeholder.numel() == 0:
        return torch.empty(placeholder.shape, dtype=placeholder.dtype)
    storage: Any = placeholder.untyped_storage()
    start = storage._checkpoint_offset
    values = file_bytes[start : start + storage.nbytes()].view(placeholder.dtype)
    offset = values.storage_offset() + placeholder.storage_offset()
    return values.as_strided(placeholder.shape, placeholder.stride(), offset)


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

    def named(self, name: str) -> Path:
        """The file of an iteration, or with this name or path."""
        own = f"iteration-{int(name):08d}.pt" if name.isdecimal() else name
        for file in (self.path / own, Path(name).expanduser()):
            if file.is_file():
                return file
        kept = ", ".join(file.name for file in sorted(self.path.glob("*.pt"))) or "none"
        raise SetupError(f"{self.path} has no checkpoint {name}. It has: {kept}")

    def save(self, state: Mapping[str, Any], iteration: int, keep: int) -> None:
        write_checkpoint(self.path / f"iteration-{iteration:08d}.pt", state)
        for old in self.numbered()[keep:]:
            old.unlink()

    def save_best(self, state: Mapping[str, Any]) -> None:
        """Without the replay buffer, which the numbered checkpoints have."""
        shared = {name: part for name, part in state["shared"].items() if name != "buffer"}
        write_checkpoint(self.path / BEST, {**state, "shared": shared})

    def latest_good(self) -> tuple[Path, dict[str, Any]] | None:
        """The newest checkpoint that is whole, or None if there has never been one."""
        files = [*self.numbered(), *self.path.glob(BEST)]
        for file in files:
            try:
                return file, read_checkpoint(file)
            except DamagedCheckpoint as error:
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


def choose_checkpoint(
    run: str | Path, best: bool = False, checkpoint: int | str | Path | None = None
) -> tuple[RunFolder, Path | None]:
    """A run's folder, and the file of the checkpoint that is asked for, or None for the latest.

    Args:
        run: The folder, or a checkpoint file in it.
        best: Whether to take the one with the best evaluation.
        checkpoint: An iteration, or a file by its path or its name.
    """
    path = Path(run).expanduser()
    if best + (checkpoint is not None) + path.is_file() > 1:
        raise SetupError(
            "choose a checkpoint in one way only: as the best, or by its file or number"
        )
    if path.is_file():
        if path.suffix != ".pt":
            raise SetupError(f"{path} is neither a run's folder nor a checkpoint file")
        return RunFolder(path.absolute().parent.parent), path
    folder = RunFolder(path)
    folder.origin()  # Says so if it is no run's.
    checkpoints = Checkpoints(path)
    if best and not (checkpoints.path / BEST).exists():
        raise SetupError(f"{path} has no best checkpoint, because it was never evaluated")
    if best or checkpoint is not None:
        return folder, checkpoints.named(BEST if best else str(checkpoint))
    return folder, None
