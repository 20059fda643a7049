"""Saving and restoring the open episodes of TorchRL environments."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.envs import (
    CatFrames,
    EnvBase,
    GymWrapper,
    ParallelEnv,
    SerialEnv,
    TimeMaxPool,
    TransformedEnv,
)

from truestep.components import torchrl_internals
from truestep.components.envs.batched import BatchedEnv, NotRestored
from truestep.components.envs.gymnasium.factory import layers
from truestep.components.envs.gymnasium.state import is_description
from truestep.components.envs.torchrl.transforms import each_transform
from truestep.components.state.snapshots import StateKeeper, describe

# What every TorchRL environment and transform has is no state of an episode. That includes a
# transform's buffers, which are saved with the statistics.
_NOT_STATE = frozenset(
    {*vars(nn.Module()), "_container", "_parent", "_cache", "_step_mdp_value"}
    | {"_input_spec", "_output_spec"}
)


class EpisodeState:
    """Follows the attributes of the simulators, and of those transforms that users wrote."""

    def __init__(self, envs: Sequence[EnvBase]) -> None:
        self._envs = list(envs)
        parts = [part for env in envs for part in _parts(env)]
        self._own = [part for part in parts if isinstance(part, BatchedEnv)]
        self._stacks = [part for part in parts if isinstance(part, CatFrames | TimeMaxPool)]
        self._has_workers = any(isinstance(part, ParallelEnv) for part in parts)
        roots = {}
        for index, part in enumerate([] if self._has_workers else parts):
            name = f"{type(part).__name__}#{index}"
            if isinstance(part, GymWrapper):
                roots[name] = torchrl_internals.wrapped_by(part)
            elif not isinstance(part, BatchedEnv) and not _is_torchrls_transform(part):
                roots[name] = part
        self._keeper = StateKeeper(roots, ignore=_is_not_state)
        self.classes = [type(layer) for root in roots.values() for layer in layers(root)]
        self.classes += [cls for env in self._own for cls in env.classes]

    def save(self, current: Sequence[TensorDictBase]) -> dict[str, Any]:
        return {
            "current": [dict(_tensors(entries)) for entries in current],
            "stacks": [{k: v.clone() for k, v in t.state_dict().items()} for t in self._stacks],
            "own": [env.save_simulators() for env in self._own],
            "attributes": self._keeper.save(),
        }

    def restore(self, state: Mapping[str, Any]) -> list[TensorDictBase]:
        """Each environment's latest entries, or `NotRestored`."""
        if self._has_workers:
            raise NotRestored("they run in the processes of a ParallelEnv")
        saved = (state["current"], state["stacks"], state["own"])
        if [*map(len, saved)] != [len(self._envs), len(self._stacks), len(self._own)]:
            raise NotRestored("their number has changed")
        hidden = [record for record in state["attributes"] if record["kind"] == "hidden"]
        if hidden:
            raise NotRestored(f"out of reach is {describe(hidden[0])}")
        current = [env.reset() for env in self._envs]
        try:
            for entries, tensors in zip(current, state["current"], strict=True):
                entries.update(TensorDict(tensors, entries.batch_size).unflatten_keys("\0").clone())
            for stack, frames in zip(self._stacks, state["stacks"], strict=True):
                stack.load_state_dict(frames)
        except RuntimeError as error:
            raise NotRestored("their number or their shapes have changed") from error
        for env, own in zip(self._own, state["own"], strict=True):
            env.restore_simulators(own)
        missed = self._keeper.restore(state["attributes"])
        if missed:
            raise NotRestored(f"out of reach is {describe(missed[0])}")
        return current


def _parts(env: Any) -> Iterator[Any]:
    """The transforms and the simulators that an environment is made of."""
    if isinstance(env, TransformedEnv):
        yield from each_transform(env.transform)
        yield from _parts(env.base_env)
    elif isinstance(env, SerialEnv):
        for member in torchrl_internals.members_of(env):
            yield from _parts(member)
    else:
        yield env


def _is_torchrls_transform(part: Any) -> bool:
    return type(part).__module__.startswith("torchrl.envs.transforms")


def _is_not_state(holder: Any, name: str) -> bool:
    return is_description(holder, name) or (name in _NOT_STATE and isinstance(holder, nn.Module))


def _tensors(entries: TensorDictBase) -> Iterator[tuple[str, Tensor]]:
    for key, value in entries.flatten_keys("\0").items():
        if torch.is_tensor(value):
            yield key, value.clone()
