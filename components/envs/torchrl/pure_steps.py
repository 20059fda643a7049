"""Transforms as pure functions, whose memory is an input and an output."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torchrl import envs

from truestep.components.torchrl_internals import transform_step

State = dict[str, Tensor]
Result = tuple[TensorDictBase, State]


class Step(nn.Module):
    """Maps a batch of entries and its state to the transformed entries and the next state."""

    def initial_state(self, num_envs: int) -> State:
        return {}


class Stateless(Step):
    def __init__(self, transform: envs.Transform) -> None:
        super().__init__()
        self.transform = transform

    def forward(self, entries: TensorDictBase, state: State) -> Result:
        return transform_step(self.transform, entries, first=False), {}


class Stack(Step):
    """`CatFrames`, with its frames as state."""

    def __init__(self, stack: envs.CatFrames, example: TensorDictBase) -> None:
        super().__init__()
        pairs = zip(stack.in_keys, stack.out_keys, strict=True)
        self._keys = [(source, target) for source, target in pairs if source in example]
        self._count, self._dim = stack.N, stack.dim
        self._repeats_first = stack.padding == "same"
        self._blanks = [
            torch.full_like(self._repeated(example[source])[0], stack.padding_value)
            for source, _ in self._keys
        ]

    def _repeated(self, frame: Tensor) -> Tensor:
        return torch.cat([frame] * self._count, self._dim)

    def initial_state(self, num_envs: int) -> State:
        state = {str(i): x.expand(num_envs, *x.shape).clone() for i, x in enumerate(self._blanks)}
        return state | {"started": torch.zeros(num_envs, dtype=torch.bool)}

    def forward(self, entries: TensorDictBase, state: State) -> Result:
        following = {}
        for index, (source, target) in enumerate(self._keys):
            frame, frames = entries.get(source), state[str(index)]
            if self._repeats_first:
                started = state["started"].view(-1, *[1] * (frame.dim() - 1))
                frames = torch.where(started, frames, self._repeated(frame))
            size = frame.shape[self._dim]
            older = frames.narrow(self._dim, size, size * (self._count - 1))
            following[str(index)] = torch.cat([older, frame], self._dim)
            entries.set(target, following[str(index)])
        return entries, following | {"started": torch.ones_like(state["started"])}


class Standardize(Step):
    """`VecNormV2`, frozen."""

    def __init__(self, norm: envs.VecNormV2, example: TensorDictBase) -> None:
        super().__init__()
        self._parts = []
        for source, target in zip(norm.in_keys, norm.out_keys, strict=True):
            if source in example:
                # Where each environment has a row of statistics, the rows are the same.
                shape = example[source].shape[1:]
                loc, scale = (x[source].reshape(-1, *shape)[0] for x in (norm.loc, norm.scale))
                self._parts.append((source, target, loc.cpu().clone(), scale.cpu().clone()))

    def forward(self, entries: TensorDictBase, state: State) -> Result:
        for source, target, loc, scale in self._parts:
            entries.set(target, (entries.get(source) - loc) / scale)
        return entries, {}


class Count(Step):
    """`StepCounter` or `InitTracker`, with the episode's steps as state."""

    def __init__(self, transform: envs.StepCounter | envs.InitTracker) -> None:
        super().__init__()
        self._counts = isinstance(transform, envs.StepCounter)
        self._keys = list(transform.step_count_keys if self._counts else transform.init_keys)

    def initial_state(self, num_envs: int) -> State:
        return {"steps": torch.zeros(num_envs, 1, dtype=torch.int64)}

    def forward(self, entries: TensorDictBase, state: State) -> Result:
        for key in self._keys:
            entries.set(key, state["steps"] if self._counts else state["steps"] == 0)
        return entries, {"steps": state["steps"] + 1}


class Inverse(nn.Module):
    """What a transform does to actions."""

    def __init__(self, transform: envs.Transform) -> None:
        super().__init__()
        self.transform = transform

    def forward(self, entries: TensorDictBase) -> TensorDictBase:
        inverted: TensorDictBase = self.transform.inv(entries)
        return inverted


class WithoutState(nn.Module):
    def __init__(self, step: Step) -> None:
        super().__init__()
        self.step = step

    def forward(self, entries: TensorDictBase) -> TensorDictBase:
        result: Result = self.step(entries, {})
        return result[0]


class OnDicts(nn.Module):
    """A module of TensorDicts in the form that `torch.export` takes."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, entries: dict[str, Any]) -> Any:
        return self.module(TensorDict(entries, pytree.tree_leaves(entries)[0].shape[:1])).to_dict()
