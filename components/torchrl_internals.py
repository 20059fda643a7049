"""Every use of a private member of TorchRL or TensorDict, so that an upgrade breaks one file."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.collectors import Collector
from torchrl.data import TensorDictMaxValueWriter
from torchrl.objectives import LossModule

# C++ objects in the state of the prioritised samplers. Each one's own state is an array.
_TREES = ("_sum_tree", "_min_tree")


def mask_keys(loss: LossModule) -> list[NestedKey]:
    """The keys of the masks that a loss obeys."""
    return list(loss._loss_mask_keys())


def priority_weights(loss: LossModule, batch: TensorDictBase) -> Tensor | None:
    """The weights that a loss applies to this batch's rows, if it applies any."""
    if not hasattr(loss.tensor_keys, "priority_weight"):
        return None
    weights: Tensor | None = loss._maybe_get_priority_weight(batch)
    return weights


def reduce_like(
    loss: LossModule, values: Tensor, batch: TensorDictBase, reduction: str | None = None
) -> Tensor:
    """Reduce a value for each element as the loss does, with its masks."""
    reduced: Tensor = loss._reduce_loss(values, batch, reduction=reduction)
    return reduced


def log_ratio(ppo: LossModule, batch: TensorDictBase) -> Tensor:
    """The logarithm of PPO's probability ratio."""
    shape = batch.get(ppo.tensor_keys.advantage).shape[:-1]
    ratio: Tensor = ppo._log_weight(batch, adv_shape=shape)[0]
    return ratio


@contextmanager
def watching_policy_loss(loss: LossModule) -> Iterator[dict[str, Any]]:
    """Gives what a PPO or A2C loss computes for each element, before it averages that."""
    seen: dict[str, Any] = {}

    def keep(name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            seen.setdefault(name, value)

    def keep_ratios(result: tuple[Any, ...]) -> None:
        keep("log_ratio", result[0])
        keep("kl_approx", result[2])
        if hasattr(loss, "_clip_bounds"):
            seen["clip_bounds"] = loss._clip_bounds

    def watched(method: Callable[..., Any], note: Callable[[Any], None]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            note(result)
            return result

        return call

    notes: dict[str, Callable[[Any], None]] = {
        "_log_weight": keep_ratios,
        "_get_entropy": lambda result: keep("entropy", result),
        "get_entropy_bonus": lambda result: keep("entropy", result),
    }
    methods = {n: watched(getattr(loss, n), note) for n, note in notes.items() if hasattr(loss, n)}
    vars(loss).update(methods)
    try:
        yield seen
    finally:
        for name in methods:
            del vars(loss)[name]


def share_keys(loss: LossModule, source: LossModule) -> None:
    """Make `loss` read the keys of `source`, also after a later `source.set_keys`."""
    loss._tensor_keys = source.tensor_keys


def is_value_estimator_state(key: str) -> bool:
    """Whether an entry of a loss's `state_dict` is a setting such as the discount."""
    return "_value_estimator." in key


def clone_tensors(batch: TensorDict) -> TensorDict:
    """As `clone`, in a third of the time."""
    return batch._fast_apply(lambda value: value.clone(), call_on_nested=False, filter_empty=False)


def rows_like(batch: TensorDict, entries: dict[str, Any], rows: int) -> TensorDict:
    """A TensorDict like `batch` with another number of rows, without checking its entries."""
    shape = torch.Size((rows, *batch.shape[1:]))
    return TensorDict._new_unsafe(entries, shape, batch.device, batch._maybe_names())


def allocated_rows(storage: Any) -> Any:
    """All of a tensor storage's room, filled or not. Slicing it would cost as much as a sample."""
    return storage._storage if storage.initialized else None


def buffer_generator(buffer: Any) -> torch.Generator | None:
    generator: torch.Generator | None = buffer._rng
    return generator


def sampler_state(sampler: Any) -> dict[str, Any]:
    """A sampler's `state_dict` as plain data."""
    state: dict[str, Any] = sampler.state_dict()
    return state | {name: state[name].__getstate__() for name in _TREES if name in state}


def load_sampler_state(sampler: Any, saved: Mapping[str, Any]) -> None:
    state = dict(saved)
    for name in state.keys() & _TREES:
        kind: Any = type(getattr(sampler, name))
        state[name] = kind.__new__(kind)
        state[name].__setstate__(saved[name])
    sampler.load_state_dict(state)


def writer_state(writer: Any) -> dict[str, Any]:
    if not isinstance(writer, TensorDictMaxValueWriter):  # That one has no `state_dict`.
        return dict(writer.state_dict())
    ranks = [(float(rank), index) for rank, index in writer._current_top_values]
    return {"cursor": writer._cursor, "ranks": ranks}


def load_writer_state(writer: Any, saved: Mapping[str, Any]) -> None:
    if isinstance(writer, TensorDictMaxValueWriter):
        writer._cursor, writer._current_top_values = saved["cursor"], list(saved["ranks"])
    else:
        writer.load_state_dict(saved)


def sources_and_targets(updater: Any) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors that a target updater reads, and in the same order those that it moves."""
    sources, targets = [], []
    for name, own in updater._sources.items():
        for key, source in own.items(True, True):
            sources.append(source)
            targets.append(updater._targets.get((f"target_{name}", key)))
    return sources, targets


def replace_q_vmap(loss: LossModule, call: Callable[[TensorDictBase, TensorDictBase], Any]) -> None:
    """Have a SAC or TD3 loss get its Q networks' outputs from `call(batch, stacked_weights)`."""
    if hasattr(loss, "_vmap_qnetworkN0"):
        loss._vmap_qnetworkN0 = call
    else:  # TD3 repeats the batch for each network.
        loss._vmap_qvalue_network00 = lambda repeated, stacked: call(repeated[0], stacked)


def transform_step(transform: Any, entries: TensorDictBase, first: bool) -> TensorDictBase:
    """What a transform makes of an environment's entries, at a reset if `first`, or at a step."""
    apply = transform._reset if first else transform._step
    result: TensorDictBase = apply(entries.empty(), entries)
    return result


def members_of(serial_env: Any) -> list[Any]:
    """The environments inside a `SerialEnv`."""
    if serial_env.is_closed:
        serial_env.start()
    return list(serial_env._envs)


def wrapped_by(wrapper: Any) -> Any:
    """The Gymnasium environment inside a `GymWrapper`, with its own wrappers."""
    return wrapper._env


def lacks_value_estimator(loss: LossModule) -> bool:
    """Whether it would make one at its first call, with a discount of TorchRL's choosing."""
    return loss.default_value_estimator is not None and loss._value_estimator is None


def call_with_worker(collector: Any, function: Callable[..., Any], arguments: list[Any]) -> Any:
    """`function(worker's collector, *its arguments)` in each process of a multi-collector."""
    return collector.map_fn("call", [(function, *own) for own in arguments])


def open_workers(collector: Any) -> None:
    """`map_fn` reaches only a worker's own attributes, so each gets one that calls a function."""
    collector.map_fn("__setattr__", [("__class__", _Worker)] * collector.num_workers)


class _Worker(Collector):
    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self, *arguments)


def next_inputs(collector: Any) -> TensorDictBase:
    """What a `Collector`'s policy gets at the next step."""
    inputs: TensorDictBase = collector._carrier
    return inputs
