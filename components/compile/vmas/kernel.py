"""Building and calling kernel.cpp, the one piece of C++ that serves every scenario."""

import ctypes
import functools
import platform
import re
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from truestep.components.compile.backend import built_once, find_compiler
from truestep.components.errors import SetupError

_SOURCE = Path(__file__).with_suffix(".cpp")


def _enum(name: str) -> dict[str, int]:
    body = _SOURCE.read_text().partition(f"enum {name} {{")[2].partition("}")[0]
    return {word.lower(): number for number, word in enumerate(re.findall(r"\w+", body))}


OPERATIONS = _enum("Operation")
TYPES: dict[torch.dtype, int] = {getattr(torch, name): n for name, n in _enum("Type").items()}


@functools.cache
def load_kernel() -> Callable[..., int]:
    # Fusing a product with a sum would round differently from torch.
    flags = ["-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fopenmp-simd"]
    if platform.machine() == "x86_64" and torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        flags += ["-mavx2", "-mfma"]

    def build(folder: Path) -> None:
        command = [find_compiler(), *flags, "-std=c++17", "-shared", "-fPIC", str(_SOURCE)]
        done = subprocess.run(
            [*command, "-o", folder / "kernel.so"], capture_output=True, text=True
        )
        if done.returncode != 0:
            raise SetupError(f"{command[0]} cannot compile {_SOURCE}: {done.stderr.strip()}")

    folder = built_once(repr((_SOURCE.read_text(), flags)), build)
    kernel = ctypes.CDLL(str(folder / "kernel.so"))
    _lend_torchs_functions(kernel)
    run = kernel.run
    address, number = ctypes.c_void_p, ctypes.c_int64
    run.argtypes, run.restype = [address, number, address, number, address, address], number
    return run


def _lend_torchs_functions(kernel: ctypes.CDLL) -> None:
    # Looking a name up in torch's extension also searches the libraries that it has loaded.
    library = ctypes.CDLL(torch._C.__file__)
    for name in set(re.findall(r"\btorch_(\w+)", _SOURCE.read_text())):
        if hasattr(library, name):
            address = ctypes.cast(getattr(library, name), ctypes.c_void_p).value
            ctypes.c_void_p.in_dll(kernel, f"torch_{name}").value = address


class Program:
    """Instructions for the kernel, and the registers that they work in.

    Args:
        code: Five numbers for each instruction, as kernel.cpp describes them.
        constants: The value of each register that is never written.
        types: Those of the tensors that the program loads and stores.
    """

    def __init__(
        self,
        code: Sequence[tuple[int, ...]],
        constants: Mapping[int, float],
        registers: int,
        worlds: int,
        types: Sequence[torch.dtype],
    ) -> None:
        self._code = np.array(code, np.int32)
        self._types = np.array([TYPES.get(dtype, -1) for dtype in types], np.int32)
        # torch aligns its memory for vector code, which NumPy does not.
        self._registers = torch.zeros(registers, (worlds + 7) // 8 * 8, dtype=torch.float32)
        for register, value in constants.items():
            self._registers[register] = value
        self._start = functools.partial(
            load_kernel(), self._code.ctypes.data, len(code), self._registers.data_ptr(), worlds
        )
        self._types_address = self._types.ctypes.data

    def __len__(self) -> int:
        return len(self._code)

    def run(self, addresses: Sequence[int]) -> int | None:
        """Run on contiguous tensors. If a guard fails, store nothing and return its number."""
        failed = self._start(np.array(addresses, np.uint64).tobytes(), self._types_address)
        return None if failed < 0 else failed
