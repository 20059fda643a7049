"""Transitions from elsewhere, in the form that the off-policy loop stores."""

from collections.abc import Iterable

import torch
from tensordict import TensorDict, TensorDictBase

from truestep.components.envs.spaces import Spaces
from truestep.components.envs.specs import action_spec, observation_specs
from truestep.components.errors import SetupError
from truestep.pipelines.stages import Stage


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
