"""What is left to do for one run, in a form that can be sent to another process."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from truestep.pipelines.runs.origin import load_recipe, recipe
from truestep.pipelines.settings.base import RunSettings

if TYPE_CHECKING:
    from truestep.pipelines.training.pipeline import Pipeline

State = Literal["new", "begun", "finished"]


@dataclass(frozen=True)
class Recipe:
    """A recipe that is at hand in Python, and need not be loaded by its name."""

    config_class: type[RunSettings]
    build: Callable[[Any], Any]


@dataclass(frozen=True)
class Job:
    """
    Attributes:
        name: What the run is called in messages.
        folder: Its absolute path.
        recipe: Or its name or file. A run that has begun knows its own, and may have None.
        settings: For a new run, all that were given. For one that has begun, the changes.
        limits: The run's `total_frames` and `total_episodes`, by their keys in a row.
        directory: What relative paths in the settings start from.
    """

    name: str
    folder: Path
    state: State
    recipe: Recipe | str | None
    settings: dict[str, Any]
    limits: dict[str, int]
    directory: Path = field(default_factory=Path.cwd)

    def open(self) -> "Pipeline":
        from truestep.pipelines.saved_runs import resume

        own = self.recipe
        if isinstance(own, str):
            module = load_recipe(own)
            own = Recipe(module.Config, module.build)
        if own is None:
            return resume(self.folder, **self.settings)
        build = recipe(own.build)
        if self.state == "begun":
            return resume(self.folder, build=build, config_class=own.config_class, **self.settings)
        pipeline: Pipeline = build(own.config_class(**self.settings | {"run_dir": self.folder}))
        return pipeline

    def in_its_directory(self) -> contextlib.AbstractContextManager[None]:
        """The directory may have moved since, or be on another machine."""
        return contextlib.chdir(self.directory if self.directory.is_dir() else ".")


def limits_in(settings: Mapping[str, Any]) -> dict[str, int]:
    found = {key: settings[f"total_{key}"] for key in ("frames", "episodes")}
    return {key: limit for key, limit in found.items() if limit}
