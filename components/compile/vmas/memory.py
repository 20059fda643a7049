"""The symbols of each tensor that a traced step touches.

Beside each block of tensor memory lies a block of symbols with the same layout. So views need no
rule, and a change in place shows in all views, just as it does in torch.
"""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.components.compile.symbols import Builder, Symbols, constant
from truestep.components.compile.vmas.kernel import TYPES
from truestep.components.state.places import Untraceable

# Up to here a float32 holds every whole number.
_LARGEST_WHOLE = 2**24


class Memory:
    """
    Attributes:
        sources: What each of the program's inputs is loaded from: whatever `add_input` was given,
            or a function that makes it. `types` and `sizes`, in bytes, go with them.
        written: The inputs that were changed in place, by their number among the sources.
    """

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.sources: list[Any] = []
        self.types: list[torch.dtype] = []
        self.sizes: list[int] = []
        self.written: dict[int, Tensor] = {}
        # Memory that the step made from constants alone has None: its numbers are its symbols.
        self._symbols: weakref.WeakKeyDictionary[Any, Symbols | None] = weakref.WeakKeyDictionary()
        self._inputs: dict[Any, tuple[Tensor, Any]] = {}
        self._numbers: dict[Any, int] = {}

    def add_constant(self, tensor: Tensor) -> None:
        self._symbols.setdefault(tensor.untyped_storage(), None)

    def note_change(self, tensor: Tensor) -> None:
        if found := self.input_behind(tensor):
            self.written[found[0]] = found[1]

    def add_input(self, tensor: Tensor, source: Any) -> None:
        """Declare a contiguous tensor that owns its memory. It is loaded only if it is used."""
        self._inputs[tensor.untyped_storage()] = tensor, source

    def as_input(self, tensor: Tensor, make: Callable[..., Tensor]) -> Tensor:
        """Let the program take a new tensor from `make`, which is called before each run."""
        self.fill(tensor, self._load(tensor, make))
        return tensor

    def input_behind(self, tensor: Tensor) -> tuple[int, Tensor] | None:
        """The loaded input that `tensor` is a view of, and its number among the sources."""
        storage = tensor.untyped_storage()
        if storage not in self._numbers:
            return None
        return self._numbers[storage], self._inputs[storage][0]

    def is_constant(self, tensor: Tensor) -> bool:
        return self._symbols.get(tensor.untyped_storage(), self) is None

    def symbols(self, tensor: Tensor, writing: bool = False) -> Symbols:
        storage = tensor.untyped_storage()
        if storage not in self._symbols:
            self._load_input(storage)
        block = self._symbols[storage]
        if block is None and not writing:
            return self.constants(tensor)
        if block is None:
            whole = tensor.as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0)
            block = self._symbols[storage] = constant(whole.numpy())
        if tensor.numel() == 0:
            return np.empty(tensor.shape, np.int64)
        strides = [8 * stride for stride in tensor.stride()]
        return np.ndarray(tensor.shape, np.int64, block, 8 * int(tensor.storage_offset()), strides)

    def constants(self, tensor: Tensor) -> Symbols:
        numbers = tensor.detach().numpy()
        if numbers.dtype.kind == "i" and np.abs(numbers).max(initial=0) >= _LARGEST_WHOLE:
            raise Untraceable("computes with whole numbers beyond 2**24", "Use smaller ones")
        return constant(numbers)

    def _load_input(self, storage: Any) -> None:
        if storage not in self._inputs:
            raise Untraceable(
                "uses a tensor that none of its attributes leads to",
                "Keep the tensor in an attribute of the scenario",
            )
        tensor, source = self._inputs[storage]
        self._numbers[storage] = len(self.sources)
        self._symbols[storage] = self._load(tensor, source).reshape(-1)

    def _load(self, tensor: Tensor, source: Any) -> Symbols:
        check_type(tensor)
        symbols = self.builder.load(len(self.sources), tuple(tensor.shape))
        self.sources.append(source)
        self.types.append(tensor.dtype)
        self.sizes.append(tensor.nbytes)
        return self.kept_exact(symbols, tensor.dtype)

    def kept_exact(self, symbols: Symbols, dtype: torch.dtype) -> Symbols:
        if dtype in (torch.int32, torch.int64):
            do = self.builder
            do.guard(do("lt", do("abs", symbols), _LARGEST_WHOLE))
        return symbols

    def fill(self, tensor: Tensor, symbols: Symbols) -> None:
        """Give a new tensor its symbols."""
        storage = tensor.untyped_storage()
        self._symbols[storage] = np.empty(storage.nbytes() // tensor.itemsize, np.int64)
        # Rules leave out the dimensions that `keepdim` keeps.
        same_size = np.size(symbols) == tensor.numel()
        self.symbols(tensor)[...] = np.reshape(symbols, tensor.shape) if same_size else symbols

    def operand(self, tensor: Tensor) -> Symbols:
        """A constant that differs between worlds is loaded, or each would need its own code."""
        has_rows = tensor.shape[:1] == (self.builder.worlds,) and tensor.dtype in TYPES
        if has_rows and self.is_constant(tensor) and (tensor != tensor[:1]).any():
            table = tensor.clone()
            return self._load(table, lambda *_: table)
        return self.symbols(tensor)

    def constant_if_all_worlds(self, index: Tensor | None) -> Tensor | None:
        """A `torch.arange(batch_dim)` that a scenario keeps is taken to stay as it is."""
        worlds = torch.arange(self.builder.worlds)
        if index is None or self.is_constant(index) or index.dtype != worlds.dtype:
            return index
        if index.untyped_storage() not in self._inputs:
            return index
        if index.numel() != len(worlds) or not torch.equal(index.flatten(), worlds):
            return index
        worlds = worlds.view(index.shape)
        self.add_constant(worlds)
        self.builder.guard(self.builder("eq", self.symbols(index), self.symbols(worlds)))
        return worlds


def check_type(tensor: Tensor) -> None:
    if not tensor.is_cpu:
        raise Untraceable(f"uses a tensor on {tensor.device}", "Keep all tensors on the CPU")
    if tensor.dtype not in TYPES:
        raise Untraceable(f"computes in {tensor.dtype}", "Use float32, int64, int32 or bool")
