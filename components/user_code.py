"""Importing what a setting names as `package.module:name` or `path/to/file.py:Name`."""

import hashlib
import importlib
import importlib.util
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from truestep.components.errors import SetupError, missing_extra, suggest

_GENERAL_LIBRARIES = sys.stdlib_module_names | {
    *("imageio", "matplotlib", "numpy", "pandas", "pip", "psutil", "ray", "ruamel", "scipy"),
    *("setuptools", "tensordict", "torch", "truestep", "yaml"),
}
_LOADED: dict[str, Path] = {}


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
        _LOADED[name] = path
    return sys.modules[name]


class WithUsersFiles:
    """A function for another process, which first loads the files that `load_file` loaded here."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function

    def __call__(self) -> Any:
        return self._function()

    def __reduce__(self) -> tuple[Any, ...]:
        pickled = cloudpickle.dumps(self._function)
        paths = [path for name, path in _LOADED.items() if name.encode() in pickled]
        return _with_users_files, (paths, pickled)


def _with_users_files(paths: list[Path], pickled: bytes) -> WithUsersFiles:
    for path in paths:
        load_file(path)
    return WithUsersFiles(cloudpickle.loads(pickled))


def load_object(path: Path, name: str) -> Any:
    module = load_file(path)
    if not hasattr(module, name):
        raise SetupError(f"{path} defines no {name!r}{suggest(name, vars(module))}")
    found = getattr(module, name)
    refuse_general_library(f"{path}:{name}", _module_of(found))
    return found


def load_reference(reference: str) -> Any:
    if in_file := split_reference(reference):
        return load_object(*in_file)
    module_name, _, name = reference.rpartition(":")
    if not all(part.isidentifier() for part in (*module_name.split("."), name)):
        raise SetupError(f"{reference!r} is neither package.module:name nor path/to/file.py:Name")
    refuse_general_library(reference, module_name)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if error.name == "pettingzoo":
            raise missing_extra(reference, "pettingzoo") from error
        hint = suggest(str(error.name), _modules_beside(str(error.name)))
        raise SetupError(f"{reference}: there is no module {error.name!r}{hint}") from error
    except Exception as error:
        raise user_code_failed(f"importing {module_name}", error) from error
    if not hasattr(module, name):
        raise SetupError(f"{module_name} defines no {name!r}{suggest(name, vars(module))}")
    found = getattr(module, name)
    refuse_general_library(reference, _module_of(found))
    return found


def refuse_general_library(reference: str, module: str) -> None:
    """What a setting names is called with arguments from the same file, which anyone can write."""
    package = module.partition(".")[0]
    if package in _GENERAL_LIBRARIES and package != "__main__":
        raise SetupError(
            f"{reference} is from {package}, which has no environments and no players, so it is "
            "not called"
        )


def _modules_beside(missing: str) -> list[str]:
    """Those of its package, which may hold another version of an environment."""
    package = missing.rpartition(".")[0]
    folders = getattr(sys.modules.get(package), "__path__", [])
    return [module.name for module in pkgutil.iter_modules(folders, f"{package}.")]


def _module_of(thing: Any) -> str:
    while isinstance(thing, partial):
        thing = thing.func
    return str(getattr(thing, "__module__", None))


def signature_of(factory: Callable[..., Any]) -> inspect.Signature:
    """For a class, that of its `__init__`, which a metaclass such as TorchRL's would hide."""
    if isinstance(factory, type) and inspect.isfunction(initialize := factory.__init__):  # type: ignore[misc]
        return inspect.signature(partial(initialize, None))
    return inspect.signature(factory)
