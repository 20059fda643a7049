"""The two forms in which a collector handles a step: as tensors, or as NumPy arrays."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.components.envs import trees
from truestep.components.envs.batched import BatchedEnv


class InTensors:
    """Steps an environment, and converts between its form and the policy's."""

    def __init__(self, env: Any) -> None:
        self.advance, self.restart = env.advance, env.restart

    def to_tensors(self, tree: dict[str, Any]) -> dict[str, Any]:
        return tree

    def from_tensors(self, tree: dict[str, Any]) -> dict[str, Any]:
        return tree

    def allocate(self, value: Any, steps: int) -> Any:
        return value.new_empty(len(value), steps, *value.shape[1:])

    def write(self, columns: list[Any], step: int, values: list[Any]) -> None:
        # Views made ahead for all steps would live long enough to set off full GC passes.
        torch._foreach_copy_([column.select(1, step) for column in columns], values)


class InArrays(InTensors):
    """For an environment of NumPy's, since a call of torch costs several times one of NumPy."""

    def __init__(self, env: Any) -> None:
        self.advance, self.restart = env.advance_arrays, env.restart_arrays

    def to_tensors(self, tree: dict[str, Any]) -> dict[str, Any]:
        return trees.mapped(_as_tensor, tree)

    def from_tensors(self, tree: dict[str, Any]) -> dict[str, Any]:
        return trees.mapped(_as_array, tree)

    def allocate(self, value: Any, steps: int) -> Any:
        if isinstance(value, Tensor):
            return super().allocate(value, steps)
        return np.empty((len(value), steps, *value.shape[1:]), value.dtype)

    def write(self, columns: list[Any], step: int, values: list[Any]) -> None:
        for column, value in zip(columns, values, strict=True):
            column[:, step] = value


def _as_array(tensor: Tensor) -> Any:
    return tensor if tensor.dtype is torch.bfloat16 else tensor.numpy()  # NumPy lacks that type.


def _as_tensor(value: Any) -> Tensor:
    return torch.from_numpy(value) if type(value) is np.ndarray else value


def stepping_for(env: BatchedEnv) -> InTensors:
    return InArrays(env) if env.steps_arrays else InTensors(env)
