"""A graph as a program for kernel.cpp, the one piece of C++ that serves every graph."""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, fx

from truestep.components.compile import native
from truestep.components.compile.tiles.forms import Stored, positions, positions_in
from truestep.components.compile.tiles.lowering import Lowering
from truestep.components.compile.tiles.schedule import Schedule

_SOURCE = Path(__file__).with_name("kernel.cpp")
_OPERATIONS = native.enum_in(_SOURCE, "Operation")
_TYPES = {getattr(torch, name): n for name, n in native.enum_in(_SOURCE, "Type").items()}
_TILE = 64
_VECTOR_FLAGS = {
    "AVX2": ["-mavx2", "-mfma"],
    "AVX512": ["-march=skylake-avx512", "-mtune=generic", "-mprefer-vector-width=512"],
}


def load_kernel() -> ctypes.CDLL:
    flags = _VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), [])
    kernel = native.load_library(
        [_SOURCE], ["-O2", "-ftree-vectorize", "-ffp-contract=fast", *flags]
    )
    kernel.repeat.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
    kernel.repeat.restype = None
    return kernel


class TileProgram:
    """Does what a graph does, including its changes to its inputs. Raises `Unsupported`.

    Args:
        graph: From `capture`.
        inputs: Examples. Later inputs must have the same shapes, strides and types.
        batch: The positions of the inputs that have a row for each item of the batch.

    Attributes:
        layouts: The shape and the type of each output.
        multiplications: How many its matrix products take.
    """

    def __init__(self, graph: fx.GraphModule, inputs: Sequence[Tensor], batch: range) -> None:
        self.kernel = load_kernel()
        lowering = Lowering(max(len(inputs[batch[0]]), 1) if batch else 1)
        operations, do = lowering.operations, lowering.operations.do
        known: dict[Any, tuple[Tensor, int]] = {}
        for position, tensor in enumerate(inputs):
            if native.memory_of(tensor) not in known:
                copy = _copy(tensor)
                buffer = lowering.add_argument(copy, has_rows=position in batch)
                known[native.memory_of(tensor)] = copy, buffer
        copies, arguments = zip(*[known[native.memory_of(x)] for x in inputs], strict=True)
        with torch.no_grad(), torch.random.fork_rng([]), lowering:
            results = graph(*copies)
        self.layouts = [(tuple(result.shape), result.dtype) for result in results]
        outputs = [do.add_buffer(result.dtype) for result in results]
        for buffer, result in zip(outputs, results, strict=True):
            operations.store(lowering.form(result), Stored(positions(result.shape), buffer))
        for buffer, tensor in lowering.changed.items():
            operations.store(lowering.form(tensor), Stored(positions_in(tensor), buffer))
        self.draws, self.multiplications = lowering.draws, operations.multiplications
        schedule = Schedule(do, [*outputs, *lowering.changed], lowering.changed, _OPERATIONS)

        do.buffers[0] = torch.tensor(schedule.numbers, dtype=torch.float64)
        self._buffers = do.buffers
        widest = max([x[2][2] for x in do.all if x[0] == "outer_product"], default=0)
        types = [_TYPES.get(do.type_of(buffer), -1) for buffer in range(len(do.buffers))]
        # torch aligns its memory for vector code, which NumPy does not.
        self._parts = [
            *(torch.tensor(x, dtype=torch.int32) for x in (schedule.code, schedule.stages)),
            *(torch.tensor(x, dtype=torch.int32) for x in (do.table, types)),
            torch.zeros(schedule.registers, _TILE, dtype=torch.float32),
            torch.zeros(widest + _TILE, _TILE, dtype=torch.float32),
        ]
        code, stages, *others = (part.data_ptr() for part in self._parts)
        self._header = np.array([code, stages, len(schedule.stages), *others, len(types)], np.int64)
        self._own = np.array([x.data_ptr() if isinstance(x, Tensor) else 0 for x in do.buffers])
        self._given = np.array([*arguments, *outputs, *(b for b, _ in self.draws)], np.intp)
        self._repeat = functools.partial(self.kernel.repeat, self.address)

    @property
    def address(self) -> int:
        return int(self._header.ctypes.data)

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        outputs = [torch.empty(shape, dtype=dtype) for shape, dtype in self.layouts]
        drawn = [draw() for _, draw in self.draws]
        self._own[self._given] = [tensor.data_ptr() for tensor in (*tensors, *outputs, *drawn)]
        self._repeat(self._own.tobytes(), 1)
        return outputs

    def addresses(self, given: Sequence[NDArray[np.int64] | int], calls: int) -> NDArray[np.int64]:
        """Every buffer's for each call, from those of the inputs, the outputs and the draws."""
        table = np.tile(self._own, (calls, 1))
        for buffer, address in zip(self._given.tolist(), given, strict=True):
            table[:, buffer] = address
        return table

    def repeat(self, tensors: Sequence[Tensor], stacked: range, calls: int) -> list[Tensor]:
        """Run several times in one native call. The inputs `stacked` have a first dimension with
        an item for each run, and so have the outputs.
        """
        outputs = [torch.empty((calls, *shape), dtype=dtype) for shape, dtype in self.layouts]
        in_order = [[draw() for _, draw in self.draws] for _ in range(calls)]
        drawn = [torch.stack(column) for column in zip(*in_order, strict=True)]
        given = [native.items(x) if n in stacked else x.data_ptr() for n, x in enumerate(tensors)]
        table = self.addresses([*given, *map(native.items, (*outputs, *drawn))], calls)
        self._repeat(table.ctypes.data, calls)
        return outputs


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides, even where it is expanded."""
    extent = int(positions_in(tensor).max(initial=-1)) + 1
    memory = tensor.detach().as_strided((extent,), (1,)).clone()
    return memory.as_strided(tensor.shape, tensor.stride())
