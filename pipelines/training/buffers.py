"""What off-policy learning asks of a replay buffer: its size, its rows and its state."""

import shutil
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torchrl import data
from torchrl.data import LazyMemmapStorage, RandomSampler, TensorStorage

from truestep.components import torchrl_internals
from truestep.components.data.priorities import PrioritySampler
from truestep.components.envs.spaces import Spaces
from truestep.components.envs.specs import action_spec, observation_specs
from truestep.components.errors import SetupError
from truestep.components.losses.q_learning import TeamQLoss
from truestep.components.optim.schedules import Schedule
from truestep.components.optim.stepper import Stepper
from truestep.pipelines.capacity import require_memory
from truestep.pipelines.settings.loops import OffPolicyLoopSettings
from truestep.pipelines.stages import Stage

_ROWS_PER_WRITE = 10_000
_UNSUITED: dict[Any, str] = {
    data.SliceSampler: "takes neighbouring rows for steps of one episode, and here they are of "
    "different environments. For sequences, use the settings memory, td_lambda or n_step.",
    data.PromptGroupSampler: "groups a language model's answers by prompt, and rows have none.",
    data.StalenessAwareSampler: "needs each row's policy version, which the loop does not store.",
    data.ConsumingSampler: "drops rows as they are drawn, but the settings fix the replay ratio.",
    data.ImmutableDatasetWriter: "takes no new rows, and the loop writes at every step.",
    (data.SamplerEnsemble, data.StorageEnsemble, data.WriterEnsemble): "only samples from several "
    "buffers, and cannot be written to. To mix in other data, use add_demonstrations.",
}


def require_fitting_settings(config: OffPolicyLoopSettings, buffer: Any) -> None:
    """A user's buffer must not contradict the settings that were chosen for it."""
    storage, chosen = buffer.storage, config.chosen()
    if "buffer_size" in chosen and config.in_rows(config.buffer_size) != storage.max_size:
        raise SetupError(
            f"buffer_size is {config.buffer_size:,}, but the buffer holds {storage.max_size:,}"
        )
    if config.buffer_dir is not None and not isinstance(storage, LazyMemmapStorage):
        raise SetupError("buffer_dir is set, but the given buffer is not kept on disk")
    is_as_set = isinstance(buffer.sampler, PrioritySampler) == config.prioritized_replay
    if "prioritized_replay" in chosen and not is_as_set:
        raise SetupError(
            "prioritized_replay is set, but the given buffer brings its own sampler. Leave the "
            "setting out, or make the buffer with sampler=PrioritySampler(max_size)."
        )


def require_single_rows(buffer: Any) -> None:
    """The loop writes transitions of all environments in turn, and its losses read them singly."""
    for part in (buffer.sampler, buffer.storage, buffer.writer):
        for kind, reason in _UNSUITED.items():
            if isinstance(part, kind):
                raise SetupError(f"buffer: {type(part).__name__} {reason}")


def require_loss_for_sequences(stepper: Stepper) -> None:
    if not any(isinstance(term.loss, TeamQLoss) for term in stepper.terms.values()):
        raise SetupError(
            "with memory or td_lambda the buffer holds sequences, but this recipe's loss reads "
            "single transitions. Use SequenceQLoss or TeamQLoss."
        )


def dtypes_to_store(buffer: Any, rows: TensorDictBase) -> dict[NestedKey, torch.dtype]:
    """Those of the stored rows that differ from the new ones'. All entries must be there."""
    if not len(buffer):
        return {}
    stored = dict(buffer.storage[0].items(True, True))
    for key in rows.keys(True, True):
        if key not in stored or key == "index":  # TorchRL would fill in zeros.
            raise SetupError(
                f"new rows have the entry {key!r}, which those in the buffer lack. Begin with an "
                "empty buffer, as a new run with init_from does."
            )
    return {
        key: stored[key].dtype for key, x in rows.items(True, True) if x.dtype != stored[key].dtype
    }


def require_room(storage: Any, config: OffPolicyLoopSettings, row_bytes: int) -> None:
    accumulate = config.accumulate
    minibatches = max(accumulate.extremes()) if isinstance(accumulate, Schedule) else accumulate
    window = int(config.minibatch_size * minibatches)
    require_memory(window * row_bytes, f"accumulate and minibatch_size: {window:,} rows")
    # A list grows as it is filled, and has no limit by default.
    rows = storage.max_size if isinstance(storage, TensorStorage) else 0
    rows *= config.sequence_steps or 1
    what, size = f"buffer_size: {rows:,} transitions", rows * row_bytes
    if not isinstance(storage, LazyMemmapStorage):
        require_memory(
            size, what, "Lower buffer_size, or set buffer_dir to keep the buffer on disk."
        )
    elif config.buffer_dir and size > shutil.disk_usage(config.buffer_dir).free:
        raise SetupError(
            f"{what} need {size / 2**30:,.1f} GiB, more than is free in {config.buffer_dir}"
        )


def give_generator(buffer: Any, seed: int) -> None:
    """Unless the storage is on an accelerator, where a generator on the CPU cannot draw."""
    device = getattr(buffer.storage, "device", None)
    is_on_cpu = device in (None, "auto") or torch.device(device).type == "cpu"
    if is_on_cpu and torchrl_internals.buffer_generator(buffer) is None:
        buffer.set_rng(torch.Generator().manual_seed(seed))


def draws_from_own_generator(buffer: Any) -> bool:
    """Otherwise it may draw from the global generators, which differ between ranks."""
    has_one = torchrl_internals.buffer_generator(buffer) is not None
    return has_one and type(buffer.sampler) in (RandomSampler, PrioritySampler)


def stored_rows(buffer: Any) -> TensorDictBase:
    rows = buffer.storage[: len(buffer)]
    return torch.stack(rows).contiguous() if isinstance(rows, list) else rows


class BufferState:
    """A replay buffer as a stateful part, without pickle and without a second copy of its rows."""

    def __init__(self, buffer: Any) -> None:
        self._buffer, self._generator = buffer, torchrl_internals.buffer_generator(buffer)

    def state_dict(self) -> dict[str, Any]:
        buffer = self._buffer
        rows = stored_rows(buffer).apply(_own_memory_only).to_dict() if len(buffer) else {}
        return {
            "length": len(buffer),
            "rows": rows,
            "sampler": torchrl_internals.sampler_state(buffer.sampler),
            "writer": torchrl_internals.writer_state(buffer.writer),
            "generator": None if self._generator is None else self._generator.get_state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        buffer = self._buffer
        buffer.empty()
        rows = TensorDict(state["rows"], [state["length"]], device="cpu")
        for start in range(0, len(rows), _ROWS_PER_WRITE):
            buffer.extend(rows[start : start + _ROWS_PER_WRITE].exclude("index"))
        torchrl_internals.load_sampler_state(buffer.sampler, state["sampler"])
        torchrl_internals.load_writer_state(buffer.writer, state["writer"])
        if self._generator is not None and state["generator"] is not None:
            self._generator.set_state(state["generator"].clone())


def _own_memory_only(view: Tensor) -> Tensor:
    """The same bytes as a tensor of their own, since torch saves all the storage behind a view."""
    return torch.from_numpy(view.cpu().numpy())


def checked_transitions(transitions: TensorDictBase, agent: Spaces) -> TensorDictBase:
    if not isinstance(transitions, TensorDictBase) or not transitions.batch_size:
        raise SetupError("demonstrations must be a TensorDict with a batch_size")
    given = transitions.reshape(-1).detach().cpu().copy()
    batch = (len(given),)
    seen = {key: spec.zero() for key, spec in observation_specs(agent, batch).items()}
    actions = action_spec(agent, batch)
    flag = torch.zeros(*batch, 1, dtype=torch.bool)
    following = seen | {"reward": flag * 0.0, "terminated": flag}
    form = seen | {"action": actions.zero(), "next": following}
    rows = TensorDict(form, batch).clone()
    for key, slot in rows.items(True, True):
        values = given.get(key, None)
        if values is None or values.numel() != slot.numel():
            found = "is missing" if values is None else f"has shape {tuple(values.shape)}"
            raise SetupError(f"the demonstrations' {key!r} {found}; it needs {tuple(slot.shape)}")
        if not values.isfinite().all():
            raise SetupError(f"the demonstrations' {key!r} contains NaN or infinity")
        slot.copy_(values.reshape(slot.shape))
    if not actions.is_in(rows["action"]):
        raise SetupError(f"the demonstrations' actions do not all lie in {agent.action}")
    done = given.get(("next", "done"), flag).reshape(flag.shape).bool()
    return rows.set(("next", "done"), done | rows["next", "terminated"])


def rows_from_transitions(transitions: TensorDictBase, stages: Iterable[Stage]) -> TensorDictBase:
    """Pass unconnected transitions through the stages, each as one step of an environment.

    A stage that would join steps, as `NStep` does, has `single` for rows that stand alone.
    """
    batch = transitions.unsqueeze(1)
    for stage in stages:
        batch = stage.single(batch.reshape(-1)) if hasattr(stage, "single") else stage(batch)
    return batch
