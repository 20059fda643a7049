"""A run's folder: its settings, its origin and its log."""

import contextlib
import itertools
import json
import math
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Literal

from filelock import BaseFileLock, FileLock, Timeout

from truestep.components.errors import CheckpointError, SetupError
from truestep.components.user_code import split_reference
from truestep.pipelines.runs import metrics_log
from truestep.pipelines.runs.fingerprint import code_digest
from truestep.pipelines.runs.formats import FORMAT, migrate_record
from truestep.pipelines.runs.metrics_log import Row as Row
from truestep.pipelines.runs.origin import Origin
from truestep.pipelines.settings.files import read_own_file, to_yaml

Status = Literal["running", "stopped", "finished"]

LOGGED_RUNS = "loggers.json"
_RUN_FILES = ("config.yaml", "metrics.jsonl", "checkpoints", "policy*.pt2", "curves.png")


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Whenever the process dies, `path` is the whole old file or the whole new one."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise _cannot_write(path, error) from error
    finally:
        partial.unlink(missing_ok=True)


def _cannot_write(path: Path, error: OSError) -> CheckpointError:
    return CheckpointError(
        f"cannot write {path}: {error.strerror}. Earlier checkpoints are intact, so the run can be "
        "resumed once that is mended."
    )


def policy_file(group: str) -> str:
    return f"policy-{group}.pt2" if group else "policy.pt2"


def refuse_existing_run(path: Path) -> None:
    found = [file.name for pattern in _RUN_FILES for file in path.expanduser().glob(pattern)]
    if found and not _is_failed_start(path.expanduser()):
        raise SetupError(
            f"run_dir: {path} already holds a run ({found[0]}). Choose another folder, or use "
            "`truestep resume`."
        )


def _is_failed_start(path: Path) -> bool:
    """Whether a run began here and left nothing but its settings."""
    results = ("checkpoints", "policy*.pt2", "curves.png")
    if not (path / "run.json").is_file() or any(any(path.glob(one)) for one in results):
        return False
    log = path / metrics_log.NAME
    return not log.exists() or log.stat().st_size == 0


def new_run_path(*names: object) -> Path:
    stem = re.sub(r"[^\w.-]+", "-", "-".join(map(str, (*names, time.strftime("%Y%m%d-%H%M%S")))))
    for attempt in itertools.count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path


class RunFolder:
    """Reads a run's folder, and after `claim` writes to it."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self._lock: BaseFileLock | None = None

    def settings(self) -> dict[str, Any]:
        """The run's settings, with its environment's file and its players where they are now."""
        record, settings = self._record(), self.stored_settings()

        def relocated(name: Any) -> Any:
            if isinstance(name, list):
                return list(map(relocated, name))
            if reference := split_reference(str(name)):
                return f"{self._relocated(reference[0], record)}:{reference[1]}"
            return (
                str(self._relocated(Path(name), record)) if Path(str(name)).is_absolute() else name
            )

        for own in (settings, *settings.get("groups", {}).values()):
            own |= {key: relocated(own[key]) for key in own.keys() & {"env", "played_by"}}
        return settings

    def stored_settings(self) -> dict[str, Any]:
        return read_own_file(self.path / "config.yaml")

    def implied_settings(self, source: Literal["earlier", "default"]) -> list[str]:
        """The added settings that the run is older than, or that it has left at their default."""
        return [name for name, found in self._record()["implied"].items() if found == source]

    def status(self) -> Status:
        """A run that was killed or has failed is still "running"."""
        status: Status = self._record()["status"]
        return status

    def env_code(self) -> str | None:
        """A digest of the environment's file, if it has one."""
        code: str | None = self._record()["env_code"]
        return code

    def origin(self) -> Origin:
        record = self._record()
        recipe = record["recipe"]
        if recipe and recipe.endswith(".py"):
            recipe = str(self._relocated(Path(recipe), record))
        return Origin(recipe, tuple(record["swapped"]), record.get("fingerprints", {}))

    def _record(self) -> dict[str, Any]:
        for name in ("run.json", "config.yaml"):
            if not (self.path / name).is_file():
                inside = sorted(str(file.parent) for file in self.path.glob("*/run.json"))
                hint = f". Name one of the runs in it: {', '.join(inside)}" if inside else ""
                raise SetupError(f"{self.path} is not a run's folder: it has no {name}{hint}")
        return migrate_record(read_own_file(self.path / "run.json"), self)

    def _relocated(self, file: Path, record: Mapping[str, Any]) -> Path:
        """Where a file is now, if it has been moved or copied together with the run."""
        moved = (self.path / os.path.relpath(file, record["folder"])).resolve()
        return moved if moved.exists() else file

    def each_row(self) -> Iterator[Row]:
        """The log's whole rows. A killed run or a power cut may leave part of one."""
        return metrics_log.each_row(self.path / metrics_log.NAME)

    def rows(self) -> list[Row]:
        return list(self.each_row())

    def last_row(self) -> Row | None:
        return metrics_log.last_row(self.path / metrics_log.NAME)

    def claim(self) -> None:
        """Become the folder's only writer, until `close` or the end of the process."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.path = self.path.resolve()  # The working directory may change during a run.
            self._lock = FileLock(self.path / ".lock", thread_local=False)
            self._lock.acquire(blocking=False)
            for left_by_a_kill in [
                *self.path.glob(".*.partial"),
                *self.path.glob("checkpoints/.*.partial"),
            ]:
                left_by_a_kill.unlink()
        except Timeout:
            raise SetupError(f"another process is writing to {self.path}") from None
        except OSError as error:
            raise SetupError(f"run_dir: cannot write to {self.path}: {error.strerror}") from None

    def discard_failed_start(self) -> None:
        if _is_failed_start(self.path):
            for name in ("config.yaml", metrics_log.NAME, LOGGED_RUNS, "run.json"):
                (self.path / name).unlink(missing_ok=True)

    def begin(
        self,
        origin: Origin,
        settings: Mapping[str, Any],
        iterations: int,
        frames: int,
        implied: Mapping[str, str] | None = None,
    ) -> None:
        """Record what runs, and drop the rows that a resumed run is about to write again."""
        changes, code = [], code_digest(settings)
        if (self.path / "config.yaml").exists():
            earlier, before = self._record(), self.settings()
            changes = earlier["changes"]
            if (
                iterations
                and code
                and earlier["env_code"]
                and not earlier["env_code"].endswith(code)
            ):
                code = f"{earlier['env_code']}+{code}"  # It has trained on both.
            elif iterations:
                code = earlier["env_code"] or code
            if earlier["folder"] != str(self.path):  # A copy must not log into the original's runs.
                (self.path / LOGGED_RUNS).unlink(missing_ok=True)
            if replaced := {k: v for k, v in before.items() if settings.get(k) != v}:
                changes.append({"frames": frames, "before": to_yaml(replaced)})
        record = {
            "format": FORMAT,
            "status": "running",
            "recipe": origin.recipe,
            "swapped": origin.swapped,
            "fingerprints": origin.fingerprints,
            "env_code": code,
            "folder": str(self.path),
            "changes": changes,
            "implied": implied or {},
        }
        self._write_record(record)
        self.write("config.yaml", to_yaml(settings).encode())
        metrics_log.cut_back(self.path / metrics_log.NAME, iterations)

    def set_status(self, status: Status, exported_groups: Sequence[str] = ()) -> None:
        self._write_record(self._record() | {"status": status, "exported": exported_groups})

    def exported_groups(self) -> list[str]:
        """Those whose policy files the run wrote when it ended, if it could write them all."""
        return list(self._record().get("exported", ()))

    def _write_record(self, record: Mapping[str, Any]) -> None:
        self.write("run.json", json.dumps(record, indent=2, ensure_ascii=False).encode() + b"\n")

    def write(self, name: str, content: bytes) -> None:
        with atomic_write(self.path / name) as file:
            file.write(content)

    def log(self, row: Row, durable: bool) -> None:
        finite = {k: v if v is None or math.isfinite(v) else None for k, v in row.items()}
        path = self.path / metrics_log.NAME
        try:
            with path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(finite) + "\n")
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            raise _cannot_write(path, error) from error

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release(force=True)
