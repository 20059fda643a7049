"""The rewrites of a traced step that have to be made above the level of torch's operators."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from truestep.components.compile.capture import FROM_PYTHON_DATA, holds_tensor
from truestep.components.compile.vmas.masks import find_mask, read_masked, write_masked
from truestep.components.compile.vmas.memory import Memory
from truestep.components.compile.vmas.nearness import Nearness
from truestep.components.compile.vmas.runtime_scalars import Formula, RuntimeScalar
from truestep.components.state.places import Untraceable, current_place

# These read a tensor's memory without going through an operator.
_READING_MEMORY = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.data_ptr, Tensor.__repr__)


class Rewriter(TorchFunctionMode):
    """Handles masks, scalars, the test for nearness, and ways out of torch.

    Attributes:
        decisions: Each formula of the scalars whose result the step relied on, with that result and
            the scenario's line.
    """

    def __init__(self, memory: Memory, nearness: Nearness, settings: Sequence[float]) -> None:
        super().__init__()
        self._memory, self._nearness, self._settings = memory, nearness, settings
        self.decisions: list[tuple[Formula, Any, str]] = []

    def scalar(self, number: int) -> RuntimeScalar:
        return RuntimeScalar(lambda settings: settings[number], self._settings, self._require)

    def _require(self, formula: Formula) -> Any:
        result = formula(self._settings)
        self.decisions.append((formula, result, current_place()))
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The scenario's calls are being watched, which would slow the tracer's own a lot.
        watcher = sys.getprofile()
        sys.setprofile(None)
        try:
            if func is Tensor.__bool__ and self._nearness.takes_over(args[0], sys._getframe(1)):
                return True
            return self._call(func, args, kwargs or {})
        finally:
            sys.setprofile(watcher)

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._settings:
            args = self._without_scalars(args)
            kwargs = {key: self._without_scalars(value) for key, value in kwargs.items()}
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            found = find_mask(self._memory, args[0], args[1])
            if found is not None and func is Tensor.__getitem__:
                return read_masked(self._memory, *found)
            if found is not None:
                return write_masked(self._memory, *found, args[2])
        elif func in _READING_MEMORY and not self._memory.is_constant(args[0]):
            raise Untraceable(
                f"turns a tensor into Python data with {func.__name__}", "Keep it a tensor"
            )
        elif func.__name__ in ("__set__", "set_", "resize_"):
            raise Untraceable("gives a tensor other memory, as with .data =", "Assign a new tensor")
        elif func in FROM_PYTHON_DATA:
            position = 1 if func is Tensor.new_tensor else 0
            data = args[position] if len(args) > position else kwargs.get("data")
            if isinstance(data, list | tuple) and holds_tensor(data):
                # torch would read the numbers out of the tensors, unseen.
                dtype = kwargs.get("dtype") or (args[0].dtype if position else None)
                return _stacked(data).to(dtype=dtype)
        elif func in (torch.full, torch.full_like) and isinstance(args[-1], Tensor) and args[1:]:
            return func(args[0], 0.0 if args[1].is_floating_point() else 0, **kwargs).fill_(args[1])
        return func(*args, **kwargs)

    def _without_scalars(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self._without_scalars(item) for item in value)
        if not isinstance(value, RuntimeScalar):
            return value
        tensor = torch.tensor(value.formula(self._settings), dtype=torch.float32)
        return self._memory.as_input(tensor, functools.partial(_scalar_tensor, value.formula))


def _scalar_tensor(formula: Formula, settings: Sequence[float]) -> Tensor:
    return torch.tensor(formula(settings), dtype=torch.float32)


def _stacked(data: Any) -> Tensor:
    if isinstance(data, list | tuple):
        return torch.stack([_stacked(item) for item in data])
    return torch.as_tensor(data).reshape(())
