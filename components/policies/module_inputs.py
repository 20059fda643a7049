"""What a user's TensorDict module can read, under the names that its environment uses."""

from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import Composite

from truestep.components.envs.spaces import Spaces, leaves, lookup
from truestep.components.envs.specs import observation_specs
from truestep.components.errors import SetupError

_ADDED_BY_TRUESTEP = {"active", "state", "action_mask"}


def example_inputs(spaces: Spaces) -> TensorDictBase:
    """Two rows of ones, with every entry that the environment gives."""
    batch = (2, *spaces.agent_shape)
    example = Composite(observation_specs(spaces, batch), shape=batch).one()
    for entry in spaces.other_entries:
        example.set(entry.key, torch.ones(2, *entry.shape, dtype=entry.dtype))
    if spaces.agents is not None:
        example.set("active", torch.ones(*batch, 1, dtype=torch.bool))
    return example


def add_env_names(inputs: TensorDictBase, spaces: Spaces) -> TensorDictBase:
    """Put "observation" also where a TorchRL environment has it, such as under "pixels"."""
    # Flags and small integers are stored as int64.
    whole = {e.key: e.dtype for e in spaces.other_entries if not e.dtype.is_floating_point}
    for key, leaf in zip(spaces.observed_as, leaves(spaces.observation), strict=False):
        if key[0] != "observation":
            value = lookup(inputs.get("observation"), leaf.key)
            inputs.set(key, value.to(whole.get(key, value.dtype)))
    return inputs


def names_read(module: Any) -> set[str]:
    """The first part of each of its `in_keys`."""
    return {key if isinstance(key, str) else key[0] for key in module.in_keys}


def names_of_other_entries(spaces: Spaces) -> set[str]:
    """Without "active", which is no part of what an agent observes."""
    return {entry.key[0] for entry in spaces.other_entries} - {"active"}


def require_some_input(module: Any, spaces: Spaces) -> None:
    """Only some, since a module may do without an input, or get it from a stage or its state."""
    given, read = {"observation"} | names_of_other_entries(spaces), names_read(module)
    if read and not read & (given | _ADDED_BY_TRUESTEP):
        raise not_given(module, spaces, given)


def require_only_the_observation(module: Any, spaces: Spaces) -> None:
    """For the off-policy recipes, whose buffers store no other entry."""
    require_some_input(module, spaces)
    stored = {"observation", *(key[0] for key in spaces.observed_as), *_ADDED_BY_TRUESTEP}
    if lost := names_read(module) & (names_of_other_entries(spaces) - stored):
        raise SetupError(
            f"actor: it reads {sorted(lost)}, but a replay buffer stores only the observation. "
            "Join the entries with CatTensors, or rename 'observation' with RenameTransform: "
            "then all entries are stored, except counters such as 'step_count'."
        )


def not_given(module: Any, spaces: Spaces, given: Iterable[str]) -> SetupError:
    message = f"actor: it reads {list(module.in_keys)}, but the environment gives {sorted(given)}."
    if spaces.agents is not None and any(isinstance(key, tuple) for key in module.in_keys):
        message += (
            " An actor sees only its own group, so leave the group's name out of its in_keys and "
            "out_keys."
        )
    return SetupError(message)
