"""A replay storage that samples wide rows faster."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import LazyTensorStorage

from truestep.components import torchrl_internals


class RowStorage(LazyTensorStorage):
    """A `LazyTensorStorage` that copies sampled rows whole; indexing copies number by number."""

    def get(self, index: Any) -> Any:
        if isinstance(index, Tensor) and index.dim() == 1 and index.dtype == torch.int64:
            filled = super().get(slice(None))
            if type(filled) is TensorDict and (index >= 0).all():
                return _rows(filled, index)
        return super().get(index)


def _rows(value: Any, index: Tensor) -> Any:
    if type(value) is Tensor:
        return value.index_select(0, index.to(value.device))
    if type(value) is not TensorDict:
        return value[index]
    entries = {key: _rows(entry, index) for key, entry in value.items()}
    shape = (len(index), *value.shape[1:])
    return TensorDict(entries, shape, value.device, names=torchrl_internals.dimension_names(value))
