"""How Truestep calls an actor that a user has written.

The actor is a TensorDict module. It gets a TensorDict of its own, with "observation" as
`[batch, ...]` or in a group `[batch, agents, ...]`. Beside that are "action_mask" and "active"
where there are such, and a TorchRL environment's entries under their own names. It is tried once on
two rows, which also gives lazy layers their shapes.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.data import Composite
from torchrl.envs import ExplorationType, set_exploration_type

from truestep.components.envs import trees
from truestep.components.envs.spaces import Spaces, Tree, leaves, lookup
from truestep.components.envs.specs import observation_specs
from truestep.components.errors import SetupError
from truestep.components.networks.actor import Policy
from truestep.components.networks.network_call import on_trial

_ADDED_BY_TRUESTEP = {"active", "state", "action_mask"}


def example_inputs(spaces: Spaces) -> TensorDictBase:
    """Two rows of ones, with every entry that the environment gives."""
    batch = (2, *spaces.agent_shape)
    example = Composite(observation_specs(spaces, batch), shape=batch).one()
    if spaces.masked:
        example.set("action_mask", example.get("action_mask").bool())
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


def as_policy(actor: nn.Module, agent_shape: tuple[int, ...] = ()) -> Any:
    """The actor itself if it has `act`. `agent_shape` is that of its group."""
    return actor if getattr(actor, "can_act", False) else _ModulePolicy(actor, agent_shape)


class _ModulePolicy(Policy):
    def __init__(self, module: Any, agent_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.module, self._agent_shape = module, agent_shape
        self.in_keys, self.out_keys = list(module.in_keys), list(module.out_keys)

    def act(self, inputs: Tree, deterministic: bool = False) -> dict[str, Any]:
        rows = trees.leaves(inputs)[0].shape[0]
        kind = ExplorationType.DETERMINISTIC if deterministic else ExplorationType.RANDOM
        with set_exploration_type(kind):
            result = self.module(TensorDict(inputs, (rows, *self._agent_shape)))
        acted: dict[str, Any] = result.select(*self.out_keys, strict=False).to_dict()
        # What the module wrote over its inputs is not stored: a loss runs it on them again.
        return {key: value for key, value in acted.items() if key not in inputs}


def inputs_for(actor: Any, inputs: Tree) -> TensorDictBase:
    """What the module inside one of Truestep's actors gets. It may write into that."""
    found = {key: inputs.get(key, None) for key in actor.in_keys if key != "noise"}
    read = TensorDict({key: value for key, value in found.items() if value is not None})
    if actor.spaces.float64:
        read = read.apply(lambda x: x.to(torch.get_default_dtype()) if x.is_floating_point() else x)
    return add_env_names(read, actor.spaces)


def adopt(actor: Any, module: Any, run: Callable[[Tree], Tensor], outputs: int) -> None:
    """Make `module` that of `actor`, and check that `run` gives each agent `outputs` numbers."""
    spaces = actor.spaces
    require_only_the_observation(module, spaces)
    actor.module = module
    if spaces.agents is not None and "active" in module.in_keys:
        actor.in_keys = [*actor.in_keys, "active"]
    device = next(module.parameters(), torch.zeros(0)).device
    example, wanted = example_inputs(spaces).to(device), (2, *spaces.agent_shape, outputs)
    try:
        with on_trial(actor.to(device)):
            found = tuple(run(example).shape)
    except (AttributeError, KeyError, RuntimeError, TypeError) as error:
        raise SetupError(
            f"actor: it reads {module.in_keys} and writes {module.out_keys}, and cannot run on "
            f"{list(inputs_for(actor, example).keys())} from {spaces.observation}: {error}"
        ) from error
    if found != wanted:
        raise SetupError(f"actor: it must give outputs of shape {wanted} here, but gave {found}")
