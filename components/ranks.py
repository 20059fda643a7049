"""Sums over the processes of a data-parallel job. With one process, they cost nothing."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch import distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """The processes of `group`, or this process alone. Every rank must make the same calls."""

    group: dist.ProcessGroup | None = None

    @property
    def size(self) -> int:
        return 1 if self.group is None else dist.get_world_size(self.group)

    @property
    def rank(self) -> int:
        return 0 if self.group is None else dist.get_rank(self.group)

    def share(self, total: int) -> range:
        """This rank's part of `range(total)`. The first ranks take the remainder."""
        each, extra = divmod(total, self.size)
        start = self.rank * each + min(self.rank, extra)
        return range(start, start + each + (self.rank < extra))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        if self.group is None:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def sum(self, tensor: Tensor) -> Tensor:
        if self.group is None:
            return tensor
        total = tensor.to(self._device, copy=True)
        dist.all_reduce(total, group=self.group)
        return total.to(tensor.device)

    def sum_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """Sum the gradients in one all-reduce. One that is None on every rank stays None."""
        if self.group is None:
            return
        pieces = [
            (torch.zeros_like(p) if p.grad is None else p.grad.to_dense()).reshape(-1)
            for p in parameters
        ]
        present = pieces[0].new_tensor([p.grad is not None for p in parameters])
        flat = torch.cat([*pieces, present])
        dist.all_reduce(flat, group=self.group)
        *sums, present = flat.split([*map(len, pieces), len(parameters)])
        for parameter, total, anywhere in zip(parameters, sums, present.tolist(), strict=True):
            if anywhere:
                parameter.grad = laid_out_like(parameter, total)

    def synchronize(self, modules: Iterable[nn.Module], extra: Iterable[Tensor] = ()) -> None:
        """Give every rank the first rank's parameters, and its buffers, which hold the targets."""
        if self.group is None:
            return
        tensors = (itertools.chain(m.parameters(), m.buffers()) for m in modules)
        for tensor in dict.fromkeys(itertools.chain(*tensors, extra)):
            value = tensor.detach().to(self._device).clone(memory_format=torch.contiguous_format)
            dist.broadcast(value, group=self.group, group_src=0)
            if not torch.equal(value.to(tensor.device), tensor):
                tensor.detach().copy_(value)

    @property
    def _device(self) -> str:
        return "cuda" if dist.get_backend(self.group) == "nccl" else "cpu"


def laid_out_like(parameter: nn.Parameter, flat: Tensor) -> Tensor:
    """A flat gradient with its parameter's strides. Fused optimizers pair them up by memory."""
    gradient = flat.view_as(parameter).to(parameter.dtype)
    return gradient if parameter.is_contiguous() else torch.empty_like(parameter).copy_(gradient)
