"""Importing a user's environment, scenario or recipe from its file."""

import hashlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from truestep.components.errors import SetupError, suggest


def split_reference(reference: str) -> tuple[Path, str] | None:
    """The file and the name in `path/to/file.py:Name`, or None for anything else."""
    file, _, name = reference.rpartition(":")
    if reference.endswith(".py"):
        raise SetupError(f"{reference!r} needs the name of a class too, as in {reference}:Name")
    return (Path(file).expanduser().resolve(), name) if file.endswith(".py") else None


def user_code_failed(doing: str, error: Exception) -> SetupError:
    """One line, which ends with the place in the code."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    where = "" if isinstance(error, SyntaxError) else f" ({place.filename}, line {place.lineno})"
    return SetupError(f"{doing} raised {type(error).__name__}: {error}{where}")


def load_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise SetupError(f"there is no file {path}")
    # Named after its content, so that a file edited in a notebook session is read again.
    digest = hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]
    name = f"_truestep_{digest}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise SetupError(f"{path} is not a Python file")
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException as error:
            del sys.modules[name]
            if isinstance(error, Exception):
                raise user_code_failed(f"importing {path}", error) from error
            raise
    return sys.modules[name]


def load_object(path: Path, name: str) -> Any:
    module = load_file(path)
    if not hasattr(module, name):
        raise SetupError(f"{path} defines no {name!r}{suggest(name, vars(module))}")
    return getattr(module, name)
