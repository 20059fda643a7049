"""Declaring settings, and reading them from files and flags. Nothing here imports torch."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    # A released name. The class has settings of particular losses, so it lives with the recipes.
    if name == "Settings":
        return importlib.import_module("truestep.recipes.settings").Settings
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
