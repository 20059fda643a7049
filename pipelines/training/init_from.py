"""Starting from another run's weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn
from torchrl.objectives import LossModule

from truestep.components.envs.torchrl.transforms import EnvTransforms
from truestep.components.errors import SetupError
from truestep.components.notices import notice
from truestep.components.optim.hook_state import schedule_hooks
from truestep.components.torchrl_internals import is_value_estimator_state
from truestep.pipelines.runs.checkpoints import find_checkpoint
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.training.learner import Learner


def take_initial_weights(
    learners: Mapping[str, Learner], config: RunSettings, transforms: EnvTransforms | None
) -> None:
    """Give each learner that has an `init_from` that run's actor, and whatever else fits."""
    for group, learner in learners.items():
        path = learner.init_from or config.for_group(group).init_from
        if path is None:
            continue
        try:
            state = find_checkpoint(path)
            saved = _saved_learner(state, path, group, config)
            learner.load_actor(saved)
            _take_statistics(state["ranks"][0].get("transforms", []), transforms)
        except SetupError as error:
            whose = f" for the group {group!r}" if len(learners) > 1 else ""
            raise SetupError(f"init_from{whose}: {error}") from error
        fresh = _take_the_rest(learner, saved)
        if fresh:
            notice(f"init_from: {path} has nothing that fits {' or '.join(fresh)}.")


def _take_statistics(saved: list[dict[str, Any]], transforms: EnvTransforms | None) -> None:
    """The actor was trained on what the transforms made of the observations."""
    if not any(saved):
        return
    if transforms is None:
        raise SetupError("that run's environment had transforms with statistics, and this has none")
    transforms.load_state_dict(saved)


def _saved_learner(
    state: Mapping[str, Any], path: Path, group: str, config: RunSettings
) -> dict[str, Any]:
    remedy = f" To start it afresh, set groups: {{{group}: {{init_from: null}}}}." if group else ""
    if group not in state["learners"]:
        groups = list(state["learners"])
        raise SetupError(f"{path} has the groups {groups}, but not {group!r}.{remedy}")
    theirs = config.earlier_values | state["settings"]
    theirs |= theirs.get("groups", {}).get(group, {})
    if theirs.get("played_by") is not None or group in theirs.get("self_play", {}).values():
        raise SetupError(f"a function played the group in {path}, so it has no weights.{remedy}")
    own = config.for_group(group)  # With a recipe of its own, of another class.
    ours, theirs = own.to_data(), own.earlier_values | theirs
    for name in sorted(own.weight_settings):
        if theirs.get(name) != ours[name]:
            raise SetupError(
                f"{path} was trained with {name}: {theirs.get(name)}, not {ours[name]}"
            )
    saved: dict[str, Any] = state["learners"][group]
    return saved


def _take_the_rest(learner: Learner, saved: Mapping[str, Any]) -> list[str]:
    """Load the critic and the losses where their shapes fit, and name those where they do not."""
    fresh = []
    if learner.critic is not None and not _load_if_alike(learner.critic, saved.get("critic")):
        fresh.append("the critic")
    if learner.stepper is not None:
        losses = saved.get("stepper", {}).get("losses", {})
        for name, term in learner.stepper.terms.items():
            if not term.metrics_only and not _load_if_alike(term.loss, losses.get(name)):
                fresh.append(f"the loss {name!r}")
        for hook in schedule_hooks(learner.stepper.hooks).values():
            hook.restart(gave_way=False)  # What was loaded is no edit of the user's.
    return fresh


def _load_if_alike(module: nn.Module, saved: Mapping[str, Any] | None) -> bool:
    own = module.state_dict()
    if saved is None or _shapes(own) != _shapes(saved):
        return False
    module.load_state_dict({**saved, **{key: own[key] for key in _settings_in(module, saved)}})
    return True


def _settings_in(module: nn.Module, saved: Mapping[str, Any]) -> list[str]:
    """TorchRL keeps a loss's settings among its weights, and the new run's must stand."""
    keys = [key for key in saved if is_value_estimator_state(key)]
    for path, loss in module.named_modules():
        if isinstance(loss, LossModule) and type(loss).__module__.startswith("torchrl."):
            buffers = dict(loss.named_buffers(path, recurse=False))
            keys += buffers.keys() & saved.keys()
            # What the loss itself has learnt, such as a temperature, began from its settings.
            if any(
                not value.cpu().equal(saved.get(key, value).cpu()) for key, value in buffers.items()
            ):
                keys += [key for key, _ in loss.named_parameters(path, recurse=False)]
    return keys


def _shapes(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: getattr(value, "shape", None) for key, value in state.items()}
