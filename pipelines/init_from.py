"""Starting from another run's weights."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from truestep.components.errors import SetupError
from truestep.pipelines.checkpoints import find_checkpoint
from truestep.pipelines.learner import Learner

_logger = logging.getLogger("truestep")

# These change what weights mean without changing their shapes.
_MUST_MATCH = ("activation", "squash_actions", "actor_observations")


def take_weights(
    learner: Learner, group: str, path: Path, settings: Mapping[str, Any], announce: bool
) -> None:
    """Take the group's actor, and whichever of its other networks fit."""
    try:
        state = find_checkpoint(path)
        if group not in state["learners"]:
            raise SetupError(f"{path} has the groups {list(state['learners'])}, but not {group!r}")
        theirs, ours = (
            s | s.get("groups", {}).get(group, {}) for s in (state["settings"], dict(settings))
        )
        for name in (n for n in _MUST_MATCH if theirs.get(n) != ours.get(n)):
            raise SetupError(
                f"{path} was trained with {name}: {theirs.get(name)}, not {ours.get(name)}"
            )
        saved = state["learners"][group]
        learner.load_actor(saved)
    except SetupError as error:
        raise SetupError(f"init_from: {error}") from error

    others: dict[str, tuple[nn.Module, Any]] = {}
    if learner.critic is not None:
        others["the critic"] = learner.critic, saved.get("critic")
    for name, term in learner.stepper.terms.items() if learner.stepper else ():
        if not term.metrics_only:
            others[f"the loss {name!r}"] = (
                term.loss,
                saved.get("stepper", {}).get("losses", {}).get(name),
            )
    fresh = [name for name, pair in others.items() if not _load_if_alike(*pair)]
    if fresh and announce:
        _logger.warning(f"init_from: {path} has nothing that fits {' or '.join(fresh)}.")


def _load_if_alike(module: nn.Module, saved: Mapping[str, Any] | None) -> bool:
    own = module.state_dict()
    if saved is None or _shapes(own) != _shapes(saved):
        return False
    # The discount is a setting of the new run, although TorchRL keeps it among the weights.
    module.load_state_dict({k: own[k] if "_value_estimator." in k else v for k, v in saved.items()})
    return True


def _shapes(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: getattr(value, "shape", None) for key, value in state.items()}
