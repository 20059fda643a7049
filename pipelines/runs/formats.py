"""The number of the format that runs are stored in, and the migrations from earlier ones.

A migration turns what one format stored into what the next would have. Files are migrated as they
are read, and stay on disk as they were written.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from truestep.components.errors import SetupError

FORMAT = 3

Data = dict[str, Any]


def require_known_format(found: object, path: Path) -> None:
    if found not in range(1, FORMAT + 1):
        raise SetupError(
            f"{path} has format {found}, and this release of Truestep reads formats up to "
            f"{FORMAT}. Upgrade Truestep to open it."
        )


def migrate_state(state: Mapping[str, Any]) -> Data:
    """A pipeline's state in today's format. Format 1 did not number its states."""
    migrated, found = dict(state), state.get("format", 1)
    require_known_format(found, Path("the saved state"))
    for number in range(found, FORMAT):
        migrated = _STATE_MIGRATIONS[number](migrated) | {"format": number + 1}
    return migrated


def migrate_record(record: Mapping[str, Any], folder: Any) -> Data:
    """The content of a `RunFolder`'s run.json in today's format."""
    migrated = dict(record)
    require_known_format(record.get("format"), folder.path)
    for number in range(record["format"], FORMAT):
        migrated = _RECORD_MIGRATIONS[number](migrated, folder) | {"format": number + 1}
    return migrated


def _name_the_loop_s_parts(state: Data) -> Data:
    """Format 1 had an entry "loop", whose content depended on the kind of loop.

    The hooks' states stay a list. The stepper names them, since only it knows its hooks.
    """
    shared = state.pop("loop")
    is_off_policy = "buffer" in shared
    ranks = []
    for saved in state["ranks"]:
        own = {"random": saved["random"], "collection": saved["collection"]}
        if is_off_policy and saved["loop"]:
            own["explorer"] = saved["loop"]
        elif not is_off_policy:
            for group, advantages in saved["loop"].items():
                own[f"{group}/advantages" if group else "advantages"] = advantages
        ranks.append(own)
    return state | {"shared": shared | {"edits": {}}, "ranks": ranks}


def _record_the_status(record: Data, folder: Any) -> Data:
    """Format 1 wrote curves.png both when a run finished and when a signal stopped it."""
    status = "running"
    if (folder.path / "curves.png").exists():
        settings, last = folder.stored_settings(), folder.last_row() or {}
        limits = {"frames": settings["total_frames"], "episodes": settings["total_episodes"]}
        reached = any(limit and last.get(key, 0) >= limit for key, limit in limits.items())
        status = "finished" if reached else "stopped"
    exported = [file.stem.partition("-")[2] for file in sorted(folder.path.glob("policy*.pt2"))]
    return record | {"status": status, "implied": {}, "exported": exported}


def _add_spaces_and_measured_priorities(state: Data) -> Data:
    """Format 2 had no spaces, and only the highest priority ever, which new rows were given."""
    buffer = state["shared"].get("buffer", {})
    if set(buffer.get("sampler", ())) == {"rows", "learners"}:
        learners = {
            name: [priorities, priorities * (priorities != highest)]
            for name, (priorities, highest) in buffer["sampler"]["learners"].items()
        }
        buffer = buffer | {"sampler": buffer["sampler"] | {"learners": learners}}
        state["shared"] = state["shared"] | {"buffer": buffer}
    return state | {"spaces": None}


def _add_no_digest(record: Data, folder: Any) -> Data:
    """Format 2 did not record the code of an environment's file."""
    return record | {"env_code": None}


# By the format that they start from.
_STATE_MIGRATIONS: dict[int, Callable[[Data], Data]] = {
    1: _name_the_loop_s_parts,
    2: _add_spaces_and_measured_priorities,
}
_RECORD_MIGRATIONS: dict[int, Callable[[Data, Any], Data]] = {
    1: _record_the_status,
    2: _add_no_digest,
}
