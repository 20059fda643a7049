"""The checkpoints of a run: which to keep, and which to go on from."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from truestep.components.errors import CheckpointError, SetupError
from truestep.pipelines.runs.checkpoint_file import (
    DamagedCheckpoint,
    read_checkpoint,
    write_checkpoint,
)
from truestep.pipelines.runs.run_folder import RunFolder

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
