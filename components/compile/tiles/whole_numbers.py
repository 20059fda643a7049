"""Keeping out what would go wrong because a register holds whole numbers only up to 2**24.

A larger one is rounded, as any float is. That shows only where two of them meet, as in a difference
or a comparison, or where a count goes on from its rounded value.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

NARROW = (torch.uint8, torch.int8, torch.int16)
_WHOLE = (torch.int32, torch.int64)
_SMALL = 2**16
_POSITIONS = ("argmin", "argmax", "min", "max", "cummax")
MEETINGS = ("add", "sub", "rsub", "eq", "ne", "lt", "le", "gt", "ge")


class WholeNumbers:
    """Knows which of a graph's tensors may hold large ones.

    Args:
        variables: Has the tensors that are not constants.
    """

    def __init__(self, variables: Any) -> None:
        self._variables = variables
        self._is_small: Any = WeakIdKeyDictionary()

    def may_be_large(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            return type(value) is int and abs(value) > _SMALL
        if value.dtype not in _WHOLE:
            return False
        if value not in self._variables:
            return bool((value.abs() > _SMALL).any())
        return not self._is_small.get(value, False)

    def note(self, name: str, operands: list[Any], results: list[Any]) -> None:
        last = results[-1] if results else None
        if not (isinstance(last, Tensor) and last.dtype in _WHOLE):
            return
        from_floats = any(isinstance(x, Tensor) and x.is_floating_point() for x in operands)
        is_small = not (from_floats or name == "mul" or any(map(self.may_be_large, operands)))
        for result in results:
            self._is_small[result] = is_small
        if name in _POSITIONS and (name.startswith("arg") or len(results) == 2):
            self._is_small[last] = True
