"""How times, folders and returns are put to a person, and writing the files that they name."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from truestep.components.errors import SetupError
from truestep.pipelines.runs.metrics_log import Row


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def duration(seconds: float) -> str:
    """As `45 s`, `12 min` or `3 h 5 min`."""
    if seconds < 99.5:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def shortest(path: Path, quoted: bool = False) -> str:
    """Relative to the working directory if it lies under that, and `quoted` for a shell."""
    text = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return shlex.quote(text) if quoted else text


def short_env_name(env: str) -> str:
    """`Meet` for `path/to/meet.py:Meet`, and `spread_v3` for `package.spread_v3:parallel_env`."""
    place, _, name = env.rpartition(":")
    if place and name in ("Scenario", "Env", "env", "parallel_env", "make"):
        return Path(place).stem if place.endswith(".py") else place.rpartition(".")[2]
    return name


def describe_returns(row: Row) -> str:
    returns = {k: v for k, v in row.items() if k.endswith("/return") and v is not None}
    described = (f"{key.replace('/', ' ')} {value:.4g}" for key, value in sorted(returns.items()))
    return ", ".join(described) or "no return yet"


def require_suffix(file: str | Path, what: str, suffixes: Sequence[str]) -> None:
    if Path(file).suffix.lower() not in suffixes:
        choices = f"{', '.join(suffixes[:-1])} or {suffixes[-1]}"
        raise SetupError(f"the name of {what} must end in {choices}, but is {file}")


def write_output(file: str | Path, content: bytes) -> None:
    path = Path(file).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise SetupError(f"cannot write {file}: {error.strerror}") from None
