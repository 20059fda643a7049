"""One set of statistics for all the copies of a transform, wherever they run."""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torchrl.envs import Transform, VecNorm, VecNormV2

from truestep.components.errors import SetupError
from truestep.components.ranks import Ranks
from truestep.components.state.checksums import checksum

State = dict[str, Any]

# The frames that CatFrames and TimeMaxPool keep belong to an open episode.
_OF_AN_EPISODE = re.compile("_cat_buffers_|_maxpool_buffer_")


class Workers(Protocol):
    """Environments in other processes, as `ParallelEnv` is."""

    def state_dict(self) -> Mapping[str, Any]:
        """That of each environment, under "worker0", "worker1" and so on."""

    def load_state_dict(self, state_dict: Any, /) -> object: ...


class SharedStatistics:
    """Gives the copies of a transform the state of the first, and joins what `VecNormV2` learns.

    Copies in this process update the very same tensors. Those elsewhere learn by themselves until
    `join` is called.

    Args:
        copies: Those in this process, of which the first counts.
        env_dims: How many batch dimensions the environment under a copy has.
        workers: Those that hold further copies.
    """

    def __init__(
        self, copies: Sequence[Transform], env_dims: int, workers: Sequence[Workers] = ()
    ) -> None:
        self.copies, self.workers, self._env_dims = list(copies), list(workers), env_dims
        self._running: dict[str, VecNormV2] = {}
        for name, module in copies[0].named_modules():
            if type(module) is VecNorm or (isinstance(module, VecNormV2) and not module.stateful):
                raise SetupError(
                    f"the statistics of this {type(module).__name__} cannot be shared with "
                    "evaluation: use VecNormV2 with stateful=True"
                )
            if isinstance(module, VecNormV2):
                self._running[f"{name}._extra_state".lstrip(".")] = module
        self._joined: State = {}
        self.load_state_dict(self.state_dict())

    def state_dict(self) -> State:
        return copy.deepcopy(_statistics(self.copies[0]))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the state of such a transform, on any number of environments."""
        own = _statistics(self.copies[0])
        if own.keys() != state.keys():
            raise SetupError("the environment has other transforms than the saved statistics")
        self._spread(_fitted(state, own))

    def _spread(self, state: State) -> None:
        if not state:
            return
        self._joined, shared = copy.deepcopy(self._joined | state), copy.deepcopy(state)
        for transform in self.copies:
            transform.load_state_dict(shared, strict=False)  # VecNormV2 keeps the given tensors.
        for workers in self.workers:
            theirs = workers.state_dict()
            for member in _members(theirs):
                if not state.keys() <= member.keys():
                    raise SetupError(
                        "the environments in the worker processes have other transforms than "
                        "the run's own. Make them all with one function."
                    )
                member.update(copy.deepcopy(state))
            workers.load_state_dict(theirs)

    def join(self, ranks: Ranks) -> None:
        """Give everyone the running statistics of all that was seen since the last call."""
        if not self._running or not (self.workers or self._env_dims or ranks.size > 1):
            return
        states = [_statistics(self.copies[0])]
        states += [member for workers in self.workers for member in _members(workers.state_dict())]
        own = [
            {name: self._pooled(name, state[name]) for name in self._running} for state in states
        ]
        everyone = [state for part in ranks.gather(own) for state in part]
        joined = {
            name: _joined(self._pooled(name, self._joined[name]), [s[name] for s in everyone], norm)
            for name, norm in self._running.items()
        }
        self._spread(_fitted(joined, states[0]))

    def _pooled(self, name: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """By default `VecNormV2` has a row for each environment of a batch. This is their mean."""
        pooled = {key: value.cpu().double() for key, value in state.items()}
        if self._env_dims and not self._running[name].reduce_batch_dims:
            pooled = {k: v.mean(0, keepdim=True) if v.dim() else v for k, v in pooled.items()}
        return pooled

    def diverged(self) -> list[str]:
        """The entries in which the copies in this process have come to differ."""
        first, *others = (_statistics(each) for each in self.copies[:2])
        return [
            key for other in others for key in first if checksum(first[key]) != checksum(other[key])
        ]

    def freeze(self) -> None:
        for transform in self.copies:
            for module in transform.modules():
                if isinstance(module, Transform) and hasattr(module, "freeze"):
                    module.freeze()


def _statistics(transform: Transform) -> State:
    state = transform.state_dict(keep_vars=True)  # A buffer that is still empty cannot be detached.
    kept = {key: value for key, value in state.items() if not _OF_AN_EPISODE.search(key)}
    empty = [key for key, value in kept.items() if torch.nn.parameter.is_lazy(value)]
    if empty:
        raise SetupError(
            f"a transform has no values for {empty[0]!r}. Give them, or call its init_stats, in "
            "the function that makes the environment."
        )
    return {k: v.detach() if isinstance(v, Tensor) else v for k, v in kept.items()}


def _members(state: Any) -> list[State]:
    """The `state_dict` of each environment, from that of a batch or of a batch of batches."""
    if "worker0" not in state:
        return [state]
    return [member for inner in state.values() for member in _members(inner)]


def _joined(before: State, afters: list[State], norm: VecNormV2) -> State:
    """The moving averages of one `VecNormV2` that had seen what each of several has added."""
    joined = {}
    for key, start in before.items():
        count_key = "count" + key[key.index(norm.SEP) :]
        count = float(before[count_key])
        added = [float(after[count_key]) - count for after in afters]
        total = sum(added)
        if key == count_key:
            joined[key] = start + total
            continue
        # A copy has moved towards the mean of its new values, by the weight of their number.
        joined[key] = start + sum(
            (after[key] - start)
            * (new / total * _weight(total, count, norm) / _weight(new, count, norm))
            for after, new in zip(afters, added, strict=True)
            if new
        )
    return joined


def _weight(new: float, earlier: float, norm: VecNormV2) -> float:
    return new / (earlier + new) if norm.decay == 1 else float(1 - norm.decay**new)


def _fitted(saved: Any, own: Any) -> Any:
    """Statistics that are kept for each environment are repeated or cut to the present number."""
    if isinstance(saved, Mapping) and isinstance(own, Mapping):
        return {key: _fitted(value, own.get(key)) for key, value in saved.items()}
    if not (isinstance(saved, Tensor) and isinstance(own, Tensor)):
        return saved
    if saved.dim() == own.dim() and saved.shape != own.shape and saved.shape[1:] == own.shape[1:]:
        saved = saved[torch.arange(len(own)) % len(saved)]
    return saved.to(own)
