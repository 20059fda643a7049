"""The C++ compiler, and the folder that keeps what it has built for later runs."""

import ctypes
import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Loaded = TypeVar("Loaded")

_FLAGS = [
    "-std=c++17",
    "-shared",
    "-fPIC",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fopenmp-simd",
]


class CannotCompile(Exception):
    """This machine cannot build or load native code. The message says why, and what would help."""


def load_library(sources: Sequence[Path], flags: Sequence[str]) -> ctypes.CDLL:
    # Looked for even if the cache has the library, so that the cache never decides how a run goes.
    compiler = find_compiler()

    def build(folder: Path) -> None:
        command: list[Any] = [compiler, *_FLAGS, *flags, *sources, "-o", folder / "library.so"]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise CannotCompile(f"the compiler {command[0]} does not run ({error})") from error
        if done.returncode != 0 or not (folder / "library.so").exists():
            said = done.stderr.strip().partition("\n")[0] or f"exit code {done.returncode}"
            raise CannotCompile(f"the compiler {command[0]} fails ({said})")

    recipe = repr(([source.read_text() for source in sources], compiler, flags))
    return loaded(recipe, build, lambda folder: ctypes.CDLL(str(folder / "library.so")))


def loaded(recipe: str, build: Callable[[Path], None], load: Callable[[Path], Loaded]) -> Loaded:
    """Load what `build` makes. An entry of the cache that has been damaged is built again."""
    for attempts_left in (1, 0):
        folder = built_once(recipe, build)
        try:
            return load(folder)
        except (OSError, RuntimeError) as error:
            if not attempts_left:
                raise _unusable_cache(str(error).partition("\n")[0]) from error
            shutil.rmtree(folder, ignore_errors=True)
    raise AssertionError


def _unusable_cache(cause: str | None) -> CannotCompile:
    return CannotCompile(
        f"compiled code cannot be kept in {cache_folder()} ({cause}). Name another folder in the "
        "TRUESTEP_CACHE environment variable"
    )


def enum_in(source: Path, name: str) -> dict[str, int]:
    body = source.read_text().partition(f"enum {name} {{")[2].partition("}")[0]
    return {word.lower(): number for number, word in enumerate(re.findall(r"\w+", body))}


def items(tensor: Tensor) -> NDArray[np.int64]:
    """The address of each item along its first dimension."""
    return tensor.data_ptr() + np.arange(len(tensor)) * (tensor.stride(0) * tensor.itemsize)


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
        raise _unusable_cache(error.strerror) from error
    try:
        build(draft)
        # A rename is atomic, so no process ever sees a folder that is half written.
        draft.rename(folder)
    except OSError as error:
        if not folder.is_dir():  # Otherwise another process was faster, which is as good.
            raise _unusable_cache(error.strerror) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder


def find_compiler() -> str:
    """The path of the C++ compiler."""
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "clang++"]
    for name in names:
        if path := shutil.which(name):
            return path
    raise CannotCompile(
        "there is no C++ compiler. Install one (on Debian or Ubuntu: apt-get install g++), or name "
        "it in the CXX environment variable"
    )


def memory_of(tensor: Tensor) -> tuple[object, ...]:
    """Equal for tensors that are the same elements."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
