"""The folder in which compiled code is kept from one run to the next."""

import hashlib
import os
import platform
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from truestep.components.errors import SetupError


def cache_folder() -> Path:
    """`TRUESTEP_CACHE` if that is set, and otherwise `truestep` in the user's cache folder."""
    if chosen := os.environ.get("TRUESTEP_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "truestep"


def built_once(recipe: str, build: Callable[[Path], None]) -> Path:
    """The folder that `build` filled, now or in an earlier run with the same `recipe`.

    Args:
        recipe: Everything that the result depends on, apart from the kind of machine.
        build: Writes its files into the folder that it is given.
    """
    machine = (platform.system(), platform.machine(), torch.backends.cpu.get_cpu_capability())
    folder = cache_folder() / hashlib.sha256(repr((machine, recipe)).encode()).hexdigest()[:32]
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix="draft-", dir=folder.parent))
    except OSError as error:
        raise SetupError(
            f"compiled code cannot be kept in {folder.parent} ({error.strerror}). Name another "
            "folder in the TRUESTEP_CACHE environment variable."
        ) from error
    try:
        build(draft)
        # A rename is atomic, so no process ever sees a folder that is half written.
        draft.rename(folder)
    except OSError:
        if not folder.is_dir():  # Otherwise another process was faster, which is as good.
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder


def find_compiler() -> str:
    """The path of the C++ compiler."""
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "clang++"]
    for name in names:
        if path := shutil.which(name):
            return path
    raise SetupError(
        "compile needs a C++ compiler, and none was found. Install one (on Debian or Ubuntu: "
        "apt-get install g++), name it in the CXX environment variable, or leave compile off."
    )


def has_compiler() -> bool:
    try:
        find_compiler()
    except SetupError:
        return False
    return True
