"""Finding the object that a setting names as `package.module:name` or `path/to/file.py:Name`."""

import importlib
import pkgutil
import sys
from typing import Any

from truestep.components.errors import SetupError, missing_extra, suggest
from truestep.components.user_code import load_object, split_reference, user_code_failed


def load_reference(reference: str) -> Any:
    if in_file := split_reference(reference):
        return load_object(*in_file)
    module_name, _, name = reference.rpartition(":")
    if not all(part.isidentifier() for part in (*module_name.split("."), name)):
        raise SetupError(f"{reference!r} is neither package.module:name nor path/to/file.py:Name")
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
    return getattr(module, name)


def _modules_beside(missing: str) -> list[str]:
    """Those of its package, which may hold another version of an environment."""
    package = missing.rpartition(".")[0]
    folders = getattr(sys.modules.get(package), "__path__", [])
    return [module.name for module in pkgutil.iter_modules(folders, f"{package}.")]
