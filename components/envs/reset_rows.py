"""The rows of a batch in which a vector environment only reset a member."""

import torch
from tensordict import TensorDictBase

RESETTING = "resetting"
"""An entry beside the observation, which is true where the next step will be such a reset."""

MASK = ("collector", "mask")


def mask_reset_rows(batch: TensorDictBase) -> TensorDictBase:
    """Rule these rows out of an `[envs, steps]` batch by `("collector", "mask")`.

    They stay in it, so that its shape never changes. Each becomes a copy of a true transition next
    to it, so that even a loss that ignores the mask sees nothing false. It counts as done, so that
    nothing is carried through it.
    """
    if RESETTING not in batch:
        return batch
    resetting = batch.get(RESETTING)[..., 0]
    batch = batch.exclude(RESETTING, ("next", RESETTING))
    envs, steps = resetting.nonzero().unbind(1)
    if len(envs) and batch.shape[1] > 1:
        neighbours = torch.where(steps > 0, steps - 1, 1)
        for values in batch.values(True, True):
            values[envs, steps] = values[envs, neighbours]
        batch.get(("next", "done"))[envs, steps] = True
    return batch.set(MASK, ~resetting)


def without_reset_rows(rows: TensorDictBase) -> TensorDictBase:
    """Single rows, less those that are ruled out, and without the mask. Sequences keep it."""
    mask = rows.get(MASK, None)
    return rows if mask is None or mask.dim() > 1 else rows.exclude("collector")[mask]


def frames_in(batch: TensorDictBase) -> int:
    """How many true steps an `[envs, steps]` batch holds."""
    mask = batch.get(MASK, None)
    return int(batch.shape.numel() if mask is None else mask.sum())
