"""Which recipe made a run, so that it can be built again."""

import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

from truestep.components.errors import SetupError
from truestep.components.user_code import load_file
from truestep.pipelines.runs.fingerprint import fingerprint
from truestep.pipelines.settings import usage

Build = TypeVar("Build", bound=Callable[..., Any])

_BUNDLED = "truestep.recipes"


@dataclass(frozen=True)
class Origin:
    """
    Attributes:
        recipe: A bundled recipe's name, the path of a recipe file, or None if neither made the run.
        swapped: The arguments of `build` that were given in Python.
        fingerprints: What was given for each, by its name. Format 1 lacks it.
    """

    recipe: str | None = None
    swapped: tuple[str, ...] = ()
    fingerprints: dict[str, str] = field(default_factory=dict, compare=False)

    @property
    def name(self) -> str:
        return Path(self.recipe).stem if self.recipe else "custom"


def recipe(build: Build) -> Build:
    """Marks a file's `build`, which then gets resolved settings and is recorded in its runs."""
    source = source_of(build)

    @functools.wraps(build)
    def recorded(config: Any, *args: Any, **parts: Any) -> Any:
        given = {name: part for name, part in parts.items() if part is not None}
        if args:
            given["positional arguments"] = args
        fingerprints = {name: fingerprint(part) for name, part in given.items()}
        if callable(env := parts.get("env")):
            name = getattr(env, "__name__", type(env).__name__).strip("<>")
            config = config.for_own_env(f"<{name}>")
        if usage.is_recording():  # Another recipe's build has called this one.
            pipeline = build(config.resolved(), *args, **parts)
        else:
            config = config.resolved()
            with usage.recording_reads() as reads:
                pipeline = build(config, *args, **parts)
            try:
                pipeline.config.account_for(reads)
            except SetupError:
                pipeline.close()
                raise
        pipeline.origin = Origin(source, tuple(given), fingerprints)
        return pipeline

    return cast(Build, recorded)


def source_of(build: Callable[..., Any]) -> str | None:
    """What a run of this `build` records as its recipe."""
    file = Path(inspect.getfile(inspect.unwrap(build))).resolve()
    if build.__qualname__ != "build" or not file.is_file():
        return None
    bundled = importlib.util.find_spec(_BUNDLED)
    is_bundled = bundled and bundled.origin and Path(bundled.origin).resolve().parent == file.parent
    return file.stem if is_bundled else str(file)


def bundled_module(name: str) -> ModuleType:
    """By its name, since recipes import pipelines and not the other way round."""
    return importlib.import_module(f"{_BUNDLED}.{name.replace('-', '_')}")


def load_recipe(name: str) -> ModuleType:
    """A bundled recipe by its name, or a user's by its path."""
    if not name.endswith(".py"):
        if name.replace("_", "-") not in bundled_module("catalog").RECIPES:
            raise SetupError(f"there is no bundled recipe {name!r}")
        return bundled_module(name)
    module = load_file(Path(name).expanduser().resolve())
    for required in ("Config", "build"):
        if not hasattr(module, required):
            raise SetupError(f"{name} is no recipe: it defines no {required}")
    return module
