"""A run's policies from its settings, its spaces and its weights: no pipeline, and no env."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from truestep.components.envs.spaces import Spaces
from truestep.components.envs.specs import spaces_from_data
from truestep.components.state.parts import load_parts
from truestep.pipelines import context
from truestep.pipelines.exporting.deployed import Deployed, deploy
from truestep.pipelines.runs.checkpoints import Checkpoints, find_checkpoint
from truestep.pipelines.runs.origin import bundled_module
from truestep.pipelines.runs.run_folder import RunFolder, policy_file
from truestep.pipelines.saved_runs.resuming import saved_config
from truestep.pipelines.settings import usage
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


def open_actor(
    folder: RunFolder, state: Mapping[str, Any], group: str, spaces: Spaces
) -> nn.Module:
    """A group's actor on the CPU, made for `spaces`, for a run that `has_bundled_actors`."""
    config = saved_config(folder, None).replace(device="cpu")
    with (
        context.setting(context.resuming),
        context.setting(context.playing),
        usage.recording_reads(),
        Run(config) as run,
    ):
        actor: nn.Module = bundled_module("parts").make_usual_actor(
            run, config.for_group(group), spaces
        )
    load_parts({"actor": actor}, {"actor": state["learners"][group]["actor"]})
    return actor.eval()


def deployed_from_data(folder: RunFolder, file: Path | None) -> dict[str, Deployed]:
    """The policies of the groups that no function plays. Empty if they need code, or an env."""
    if not has_bundled_actors(folder) or not (file or Checkpoints(folder.path).numbered()):
        return {}
    state, config = find_checkpoint(file or folder.path), saved_config(folder, None)
    return {
        group: deploy(open_actor(folder, state, group, spaces), group, None, spaces, None)
        for group, spaces in stored_spaces(state).items()
        if getattr(config.for_group(group), "played_by", None) is None
    }


def current_files(folder: RunFolder, file: Path | None) -> dict[str, Path]:
    """What the run exported at its end, unless that is incomplete or not what is asked for."""
    if file is not None or folder.status() == "running":
        return {}
    paths = {group: folder.path / policy_file(group) for group in folder.exported_groups()}
    return paths if all(path.is_file() for path in paths.values()) else {}
