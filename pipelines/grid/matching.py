"""Finding out which of a grid's runs are in its folder already."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truestep.components.errors import SetupError
from truestep.pipelines.grid.folder_names import made_distinct
from truestep.pipelines.grid.jobs import Job, Recipe, State, limits_in
from truestep.pipelines.grid.plan import PlannedRun
from truestep.pipelines.records.origin import load_recipe, source_of
from truestep.pipelines.records.run_folder import refuse_existing_run
from truestep.pipelines.records.stored_run import INCIDENTAL, StoredRun, runs_under
from truestep.pipelines.settings.base import RunSettings


class Wanted:
    """A run's recipe and settings, to hold against stored runs."""

    def __init__(self, source: str | None, config: RunSettings) -> None:
        self.source, self.config = source, config
        self.settings = config.resolved().to_data()
        self._chosen = config.chosen()

    def differences_from(self, run: StoredRun) -> dict[str, tuple[Any, Any]]:
        """By setting, the stored value and the wanted one."""
        if run.origin.recipe != self.source:
            return {"recipe": (run.origin.recipe, self.source)}
        if run.origin.swapped:
            return dict.fromkeys(run.origin.swapped, ("given in Python", "the recipe's"))
        stored, wanted = self.config.earlier_values | run.settings, self.settings
        if stored["env"].startswith("<"):  # The recipe gave it an environment in Python.
            wanted = self.config.for_own_env(stored["env"]).resolved().to_data()
        predated = {*(stored.keys() - run.settings.keys()), *run.predated}
        return {
            name: (stored.get(name), wanted.get(name))
            for name in stored | wanted
            if stored.get(name) != wanted.get(name)
            if name not in predated or name in self._chosen
        }


@dataclass
class Matched:
    """
    Attributes:
        labels: The new labels of stored runs, by their folders.
        others: How many stored runs are no part of the grid.
    """

    jobs: list[Job]
    labels: dict[Path, str | None]
    others: int


def match(
    runs: Sequence[PlannedRun],
    folder: Path,
    config_class_of: Callable[[str], type[RunSettings]] | Recipe,
) -> Matched:
    """Check every run's settings, and make a job of it.

    A stored run is known by its settings and not by its name, so that it is still found after an
    axis was added to the grid.
    """
    wanted = [_checked(run, config_class_of) for run in runs]
    _refuse_repeats(runs, wanted)
    unclaimed = {run.path: run for run in runs_under(folder)}
    found: dict[int, StoredRun] = {}
    for index, run in enumerate(runs):
        own = unclaimed.get((folder / run.name).resolve())
        if own is not None and not wanted[index].differences_from(own):
            found[index] = unclaimed.pop(own.path)
    for index in sorted(set(range(len(runs))) - found.keys()):
        if (stored := _nearest(wanted[index], list(unclaimed.values()))) is not None:
            found[index] = unclaimed.pop(stored.path)

    matched = Matched([], {}, len(unclaimed))
    taken = {str(run.path).casefold() for run in found.values()}
    for index, (run, want) in enumerate(zip(runs, wanted, strict=True)):
        state: State = "new"
        if (stored := found.get(index)) is not None:
            path, state = stored.path, "finished" if stored.status == "finished" else "begun"
            settings = {name: new for name, (_, new) in want.differences_from(stored).items()}
            if "label" in settings:
                matched.labels[path] = settings.pop("label")
        else:
            path, settings = (folder / run.name).resolve(), run.settings
            if str(path).casefold() in taken:
                path = (folder / made_distinct(run.name, (want.source, want.settings))).resolve()
            _refuse_another_run(path, want, unclaimed.get(path))
            taken.add(str(path).casefold())
        name = path.relative_to(folder).as_posix() if path.is_relative_to(folder) else run.name
        recipe = config_class_of if isinstance(config_class_of, Recipe) else want.source
        matched.jobs.append(Job(name, path, state, recipe, settings, limits_in(want.settings)))
    return matched


def new_job(
    run: PlannedRun, folder: Path, config_class_of: Callable[[str], type[RunSettings]]
) -> Job:
    """For a run that is known not to have begun."""
    wanted = _checked(run, config_class_of)
    limits = limits_in(wanted.settings)
    return Job(run.name, folder / run.name, "new", wanted.source, run.settings, limits)


def _source(recipe: str) -> str:
    """What a run of this recipe records."""
    if recipe.endswith(".py"):
        return source_of(load_recipe(recipe).build) or str(Path(recipe).expanduser().resolve())
    return recipe.replace("-", "_")


def _checked(
    run: PlannedRun, config_class_of: Callable[[str], type[RunSettings]] | Recipe
) -> Wanted:
    try:
        if isinstance(config_class_of, Recipe):
            source, config_class = run.recipe, config_class_of.config_class
        else:
            source, config_class = _source(str(run.recipe)), config_class_of(str(run.recipe))
        config = config_class(**run.settings)
        config.resolved().require_trainable()
        return Wanted(source, config)
    except SetupError as error:
        raise SetupError(f"{run.name}: {error}") from None


def _refuse_repeats(runs: Sequence[PlannedRun], wanted: Sequence[Wanted]) -> None:
    names: dict[str, str] = {}
    for run, want in zip(runs, wanted, strict=True):
        identity = repr((want.source, want.settings))
        if identity in names:
            both = "" if names[identity] == run.name else f" and {names[identity]}"
            raise SetupError(
                f"the grid has one run twice, with the same settings: {run.name}{both}"
            )
        names[identity] = run.name


def _nearest(wanted: Wanted, runs: Sequence[StoredRun]) -> StoredRun | None:
    """The run with these settings, or else one that differs only in how it is carried out."""
    candidates = []
    for run in runs:
        if run.settings["seed"] == wanted.config.seed:
            differences = wanted.differences_from(run)
            if differences.keys() <= INCIDENTAL:
                candidates.append((len(differences), run))
    return min(candidates, key=lambda pair: pair[0])[1] if candidates else None


def _refuse_another_run(path: Path, wanted: Wanted, stored: StoredRun | None) -> None:
    if stored is None:
        refuse_existing_run(path)
        return
    differences = wanted.differences_from(stored)
    name = next(name for name in differences if name not in INCIDENTAL)
    before, now = differences[name]
    raise SetupError(
        f"{path} holds a run whose {name} is {before}, and not {now}. Choose another --run-dir, "
        "or delete that run. To change the runs that are there, use `truestep resume`."
    )
