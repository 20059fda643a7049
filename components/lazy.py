"""Package attributes that are imported on first use, because importing torch takes seconds."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any


def lazy_exports(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """A module-level `__getattr__`, given the names that each submodule exports."""

    def getattr_(name: str) -> Any:
        for module, names in modules.items():
            if name in names.split():
                return getattr(importlib.import_module(f"{package}.{module}"), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return getattr_
