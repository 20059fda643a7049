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
            allocated = torchrl_internals.allocated_rows(self)
            if type(allocated) is TensorDict and self.ndim == 1 and len(index):
                first, last = index.aminmax()
                if int(first) >= 0 and int(last) < len(self):
                    return _rows(allocated, index)
        return super().get(index)


def _rows(value: Any, index: Tensor) -> Any:
    if type(value) is Tensor:
        return value.index_select(0, index.to(value.device))
    if type(value) is not TensorDict:
        return value[index]
    entries = {key: _rows(entry, index) for key, entry in value.items()}
    return torchrl_internals.rows_like(value, entries, len(index))
