"""Building a run again from what its folder records."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from truestep.components.errors import SetupError
from truestep.pipelines.runs.origin import load_recipe, recipe
from truestep.pipelines.runs.run_folder import RunFolder
from truestep.pipelines.settings import usage
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.settings.stored import as_stored
from truestep.pipelines.training.pipeline import Pipeline
from truestep.pipelines.training.run import Run

Build = Callable[[Any], Pipeline]


def saved_config(folder: RunFolder, config_class: type[RunSettings] | None) -> RunSettings:
    known, stored = config_class or _recipe_module(folder).Config, folder.settings()
    unknown = [name for name in stored if name not in known.model_fields]
    if unknown:
        raise SetupError(
            f"{folder.path} has the setting {unknown[0]!r}, which its recipe lacks. If the run had "
            "a Config of your own, pass that as config_class= to resume or evaluate."
        )
    return as_stored(known, stored)


def _recipe_module(folder: RunFolder) -> Any:
    name = folder.origin().recipe
    if name is None:
        raise SetupError(
            f"no recipe file made {folder.path}, so it can be opened only from Python, by giving "
            "truestep.pipelines.resume or evaluate both build= and config_class="
        )
    return load_recipe(name)


def rebuild(
    folder: RunFolder,
    config: RunSettings,
    build: Build | None,
    resuming: bool,
    playing: bool = False,
) -> Pipeline:
    with ExitStack() as stack:
        stack.callback(Run.resuming.reset, Run.resuming.set(resuming))
        stack.callback(Run.playing.reset, Run.playing.set(playing))
        stack.enter_context(usage.recording_reads())  # Its settings were accounted for before.
        return (build or recipe(_recipe_module(folder).build))(config)


def needs_python(folder: RunFolder, function: str) -> SetupError:
    origin = folder.origin()
    parts = ", ".join(f"{name}=..." for name in origin.swapped)
    return SetupError(
        f"{folder.path} was given its {' and '.join(origin.swapped)} in Python, which its record "
        f"cannot rebuild. Call truestep.pipelines.{function}({str(folder.path)!r}, "
        f"build=lambda config: {origin.name}.build(config, {parts}))"
    )
