"""Building and calling kernel.cpp, the one piece of C++ that serves every scenario."""

import ctypes
import functools
import platform
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from truestep.components.compile import native

_SOURCE = Path(__file__).with_suffix(".cpp")


OPERATIONS = native.enum_in(_SOURCE, "Operation")
TYPES: dict[torch.dtype, int] = {
    getattr(torch, name): n for name, n in native.enum_in(_SOURCE, "Type").items()
}


def load_kernel() -> ctypes.CDLL:
    # Fusing a product with a sum would round differently from torch.
    flags = ["-O3", "-ffp-contract=off"]
    if platform.machine() == "x86_64" and torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        flags += ["-mavx2", "-mfma"]

    kernel = native.load_library([_SOURCE, _SOURCE.with_name("rollout.cpp")], flags)
    _lend_torchs_functions(kernel)
    address, number = ctypes.c_void_p, ctypes.c_int64
    kernel.run.argtypes = [address, number, address, number, address, address]
    kernel.rollout.argtypes = [address]
    kernel.run.restype = kernel.rollout.restype = number
    return kernel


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
        self.types_address = self._types.ctypes.data
        self.kernel = load_kernel()
        self.arguments = self._code.ctypes.data, len(code), self._registers.data_ptr(), worlds
        self._start = functools.partial(self.kernel.run, *self.arguments)

    def __len__(self) -> int:
        return len(self._code)

    def run(self, addresses: Sequence[int]) -> int | None:
        """Run on contiguous tensors. If a guard fails, store nothing and return its number."""
        failed = self._start(np.array(addresses, np.uint64).tobytes(), self.types_address)
        return None if failed < 0 else failed
