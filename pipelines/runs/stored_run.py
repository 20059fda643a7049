"""What is known about stored runs without opening their logs or checkpoints."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from truestep.pipelines.runs.origin import Origin
from truestep.pipelines.runs.run_folder import RunFolder, Status

INCIDENTAL = frozenset(
    {
        "label",
        "check_scenario",
        "loggers",
        "device",
        "threads",
        "compile",
        "env_workers",
        "buffer_dir",
        "checkpoint_every",
        "keep_checkpoints",
    }
)
"""The settings that say how a run is carried out, and not what it learns."""


@dataclass(frozen=True)
class StoredRun:
    """
    Attributes:
        path: Absolute.
        predated: The settings that were added after the run began.
        defaulted: The added settings that it has left at their default.
        env_code: A digest of its environment's file, if it has one and recorded that.
    """

    path: Path
    origin: Origin
    status: Status
    settings: dict[str, Any]
    predated: list[str]
    defaulted: list[str]
    env_code: str | None = None

    @classmethod
    def read(cls, path: str | Path) -> Self:
        folder = RunFolder(path)
        implied = folder.implied_settings("earlier"), folder.implied_settings("default")
        return cls(
            folder.path.resolve(),
            folder.origin(),
            folder.status(),
            folder.settings(),
            *implied,
            folder.env_code(),
        )


def runs_under(folder: str | Path) -> list[StoredRun]:
    """The runs in or under a folder, in the order of their paths."""
    return [StoredRun.read(path) for path in run_paths_under(folder)]


def run_paths_under(folder: str | Path) -> list[Path]:
    records = sorted(Path(folder).expanduser().rglob("run.json"), key=_with_numbers_in_order)
    # A run that was killed in its first moment has a record and nothing else.
    return [r.parent for r in records if r.with_name("config.yaml").exists()]


def _with_numbers_in_order(path: Path) -> list[str | float]:
    """So that `n_agents=3` comes before `n_agents=10`."""
    pieces = re.split(r"(\d+(?:\.\d+)?(?:e-\d+)?)", path.as_posix(), flags=re.ASCII)
    return [float(piece) if index % 2 else piece for index, piece in enumerate(pieces)]
