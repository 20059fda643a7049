"""The names of a grid's folders, such as `mappo/navigation,n_agents=3/lr=0.001/seed-0`."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from truestep.pipelines.runs.wording import short_env_name

_MOST_CHARACTERS = 60  # At up to 4 bytes each, they fit a file system's 255.


def folder_name(entries: Sequence[Mapping[str, Any]], seed: object) -> str:
    """A level for each axis. The seed comes last, so that no run ever lies inside another."""
    levels = [_level(entry) for entry in entries if entry.keys() != {"seed"}]
    return "/".join([*levels, _safe(f"seed-{seed}")])


def made_distinct(name: str, identity: object) -> str:
    """For a run whose plain name is that of another."""
    parent, _, seed = name.rpartition("/")
    return f"{parent or 'default'}-{_digest(identity)}/{seed}"


def _level(entry: Mapping[str, Any]) -> str:
    # A label may be changed later, so it names a folder only if nothing else does.
    words = [_word(name, value) for name, value in entry.items() if name not in ("seed", "label")]
    return _safe(",".join(words) or str(entry.get("label") or ""))


def _word(name: str, value: Any) -> str:
    if name == "recipe":
        return Path(str(value)).stem
    if name == "env":
        return short_env_name(str(value))
    return f"{name.removeprefix('env_kwargs.')}={_text(value)}"


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return "-".join(map(_text, value.values()))
    if isinstance(value, list | tuple):
        return "-".join(map(_text, value))
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return str(value)


def _safe(text: str) -> str:
    safe = re.sub(r"[^\w.=,+-]+", "-", text).strip(".-") or "default"
    if len(safe) > _MOST_CHARACTERS:
        return f"{safe[: _MOST_CHARACTERS - 7]}-{_digest(text)}"
    return safe


def _digest(identity: object) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:6]
