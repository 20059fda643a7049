"""Writing a file that the user has named."""

from collections.abc import Sequence
from pathlib import Path

from truestep.components.errors import SetupError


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
