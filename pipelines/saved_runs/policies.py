"""A run's policies from its settings, its spaces and its weights: no pipeline, and no env."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from truestep.components.envs.spaces import Spaces
from truestep.components.envs.specs import spaces_from_data
from truestep.components.errors import SetupError, TruestepError
from truestep.components.state.parts import load_parts
from truestep.pipelines import context
from truestep.pipelines.exporting.deployed import Deployed, deploy
from truestep.pipelines.exporting.loaded_policy import ExportedPolicy, has_weights
from truestep.pipelines.exporting.saved_program import SavedProgram
from truestep.pipelines.runs.checkpoints import Checkpoints, find_checkpoint
from truestep.pipelines.runs.origin import bundled_module
from truestep.pipelines.runs.run_folder import RunFolder, policy_file
from truestep.pipelines.saved_runs.resuming import saved_config
from truestep.pipelines.settings import usage
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.settings.groups import GroupSettings
from truestep.pipelines.training.run import Run

_SHAPE_A_POLICY = frozenset({"actor", "encoder", "memory", "network"})


def has_bundled_actors(folder: RunFolder) -> bool:
    """Whether its settings say all about its actors, so that none of its own code is needed."""
    origin = folder.origin()
    is_bundled = origin.recipe is not None and not origin.recipe.endswith(".py")
    return is_bundled and not has_own_actors(folder)


def has_own_actors(folder: RunFolder) -> bool:
    return not _SHAPE_A_POLICY.isdisjoint(folder.origin().swapped)


def stored_spaces(state: Mapping[str, Any]) -> dict[str, Spaces]:
    """Empty if the run had transforms, or is of a format that stores none."""
    return {name: spaces_from_data(own) for name, own in (state["spaces"] or {}).items()}


def _new_actor(config: RunSettings, group: str, spaces: Spaces) -> nn.Module:
    config = config.replace(device="cpu")
    with (
        context.setting(context.resuming),
        context.setting(context.playing),
        usage.recording_reads(),
        Run(config) as run,
    ):
        actor: nn.Module = bundled_module("parts").make_usual_actor(
            run, config.for_group(group), spaces
        )
    return actor.eval()


def open_actor(
    folder: RunFolder, state: Mapping[str, Any], group: str, spaces: Spaces
) -> nn.Module:
    """A group's actor on the CPU, made for `spaces`, for a run that `has_bundled_actors`."""
    actor = _new_actor(saved_config(folder, None), group, spaces)
    load_parts({"actor": actor}, {"actor": state["learners"][group]["actor"]})
    return actor


def learner_of(settings: Mapping[str, Any], group: str) -> str:
    """The group whose policy stands for `group`: for the opponent of self-play, the other one."""
    return next(
        (own for own, other in settings.get("self_play", {}).items() if other == group), group
    )


def open_opponent(run: str, group: str, spaces: Spaces) -> nn.Module:
    """The policy that a stored run has for a group, without running any of its code."""
    try:
        with usage.recording_reads():  # Its settings are not this run's.
            return _opponent(Path(run), group, spaces)
    except TruestepError as error:
        raise SetupError(f"played_by: {run} cannot play the group {group!r}: {error}") from error


def _opponent(path: Path, group: str, spaces: Spaces) -> nn.Module:
    is_file = path.suffix == ".pt"
    folder = RunFolder(path.parent.parent if is_file else path)
    folder.origin()  # Says so if it is no run's.
    settings = folder.settings()
    group = learner_of(settings, group)
    if (settings | settings.get("groups", {}).get(group, {})).get("played_by") is not None:
        raise SetupError("it has no policy of its own for that group")
    is_bundled = has_bundled_actors(folder)
    if is_bundled and context.resuming.get():  # The weights come from this run's checkpoint.
        return _new_actor(saved_config(folder, None), group, spaces)
    state = find_checkpoint(path)
    if group not in state["learners"]:
        raise SetupError(f"it has only the groups {list(state['learners'])}")
    theirs = stored_spaces(state).get(group, spaces)
    if not theirs.fits(spaces):
        raise SetupError(f"it has {theirs.misfit(spaces)}")
    if not is_bundled:
        exported = current_files(folder, path if is_file else None)
        if group not in exported:
            raise SetupError("with a recipe or networks of its own, only a finished run can play")
        return ExportedPolicy(exported[group], spaces)
    if "transforms" in state["ranks"][0]:
        raise SetupError("its environment had transforms")
    return open_actor(folder, state, group, spaces)


def deployed_from_data(folder: RunFolder, file: Path | None) -> dict[str, Deployed]:
    """The policies of the groups that no function plays. Empty if they need code, or an env."""
    if not has_bundled_actors(folder) or not (file or Checkpoints(folder.path).numbered()):
        return {}
    state, config = find_checkpoint(file or folder.path), saved_config(folder, None)
    own = [
        x
        for x in state["learners"]
        if not (isinstance(config, GroupSettings) and config.is_played(x))
    ]
    if not own:
        raise SetupError(f"functions play every group of {folder.path}, so it has no policy")
    return {
        group: deploy(open_actor(folder, state, group, spaces), group, None, spaces, None)
        for group, spaces in stored_spaces(state).items()
        if group in own
    }


def current_files(folder: RunFolder, file: Path | None) -> dict[str, Path]:
    """The exported policies of the latest checkpoint, if that is asked for and all are there."""
    if file is not None:
        return {}
    if folder.status() != "running" and folder.exported_groups():
        paths = {group: folder.path / policy_file(group) for group in folder.exported_groups()}
        return paths if all(path.is_file() for path in paths.values()) else {}
    # `export` may have written them since, or the run may have trained on.
    latest = Checkpoints(folder.path).latest_good()
    actors = {name: own["actor"] for name, own in latest[1]["learners"].items()} if latest else {}
    paths = {group: folder.path / policy_file(group) for group in actors}
    are_current = all(
        path.is_file() and has_weights(SavedProgram(path), actors[group])
        for group, path in paths.items()
    )
    return paths if are_current else {}
