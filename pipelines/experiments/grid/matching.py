"""Finding out which of a grid's runs are in its folder already."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truestep.components.errors import SetupError
from truestep.pipelines.experiments.grid.jobs import Job, Recipe, State, limits_in
from truestep.pipelines.experiments.grid.plan import ConfigClassOf, PlannedRun, made_distinct
from truestep.pipelines.runs.origin import load_recipe, source_of
from truestep.pipelines.runs.run_folder import refuse_existing_run
from truestep.pipelines.runs.stored_run import INCIDENTAL, StoredRun, runs_under
from truestep.pipelines.runs.wording import shortest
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
        # These count only if chosen. A run that was extended has its first length's eval_every.
        implied = {*(stored.keys() - run.settings.keys()), *run.predated, "eval_every"}
        return {
            name: (stored.get(name), wanted.get(name))
            for name in stored | wanted
            if stored.get(name) != wanted.get(name)
            if name not in implied or name in self._chosen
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
    config_class_of: ConfigClassOf | Recipe,
    only: int | None = None,
) -> Matched:
    """Check every run's settings, and make a job of it.

    A stored run is known by its settings and not by its name, so that it is still found after an
    axis was added to the grid. With `only`, other jobs may be writing the other runs.
    """
    wanted = [_checked(run, config_class_of) for run in runs]
    _refuse_repeats(runs, wanted)
    unclaimed = {run.path: run for run in runs_under(folder)}
    found = _claim(wanted, [(folder / run.name).resolve() for run in runs], unclaimed)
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
            if only in (None, index):
                _refuse_another_run(path, want, unclaimed.get(path))
            taken.add(str(path).casefold())
        name = path.relative_to(folder).as_posix() if path.is_relative_to(folder) else run.name
        recipe = config_class_of if isinstance(config_class_of, Recipe) else want.source
        matched.jobs.append(Job(name, path, state, recipe, settings, limits_in(want.settings)))
    return matched


def new_job(run: PlannedRun, folder: Path, config_class_of: ConfigClassOf) -> Job:
    """For a run that is known not to have begun."""
    wanted = _checked(run, config_class_of)
    limits = limits_in(wanted.settings)
    return Job(run.name, folder / run.name, "new", wanted.source, run.settings, limits)


def _source(recipe: str) -> str:
    """What a run of this recipe records."""
    if recipe.endswith(".py"):
        return source_of(load_recipe(recipe).build) or str(Path(recipe).expanduser().resolve())
    return recipe.replace("-", "_")


def _checked(run: PlannedRun, config_class_of: ConfigClassOf | Recipe) -> Wanted:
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


def _claim(
    wanted: Sequence[Wanted], paths: Sequence[Path], unclaimed: dict[Path, StoredRun]
) -> dict[int, StoredRun]:
    """Take out of `unclaimed` the stored run of each wanted one that has any, by its index.

    Exact matches go first. Then a run may differ in how it is carried out, unless that is just
    what the grid compares.
    """
    found: dict[int, StoredRun] = {}

    def claim(index: int, candidates: Iterable[StoredRun], may_differ: Set[str]) -> None:
        want = wanted[index]
        for run in candidates:
            is_same_seed = run.settings["seed"] == want.config.seed
            if is_same_seed and want.differences_from(run).keys() <= may_differ:
                found[index] = unclaimed.pop(run.path)
                return

    for may_differ in (frozenset[str](), INCIDENTAL - _compared(wanted)):
        for index, path in enumerate(paths):
            if index not in found and path in unclaimed:
                claim(index, [unclaimed[path]], may_differ)
        for index in range(len(wanted)):
            if index not in found:
                claim(index, list(unclaimed.values()), may_differ)
    return found


def _compared(wanted: Sequence[Wanted]) -> set[str]:
    """The incidental settings, but for labels, that are all the difference between some runs."""
    first: dict[str, Wanted] = {}
    names = set()
    for want in wanted:
        essence = {name: v for name, v in want.settings.items() if name not in INCIDENTAL}
        alike = first.setdefault(repr((want.source, essence)), want)
        names |= {name for name, value in want.settings.items() if alike.settings[name] != value}
    return names - {"label"}


def _refuse_another_run(path: Path, wanted: Wanted, stored: StoredRun | None) -> None:
    try:
        refuse_existing_run(path)
    except SetupError:
        if stored is None:
            raise
        differences = wanted.differences_from(stored)
        name = min(differences, key=lambda name: (name in INCIDENTAL, name != "total_frames"))
        before, now = differences[name]
        if _differ_only_in_duration(before, now):
            raise SetupError(
                f"{shortest(path)} holds a run whose {name} schedule lasts {before['duration']:,} "
                f"{before['clock']}, and not {now['duration']:,}. A run that is extended keeps its "
                "schedules: give that duration in the file, or choose another --run-dir."
            ) from None
        raise SetupError(
            f"{shortest(path)} holds a run whose {name} is {before}, and not {now}. Choose another "
            "--run-dir, or delete that run. To change the runs that are there, use `truestep "
            "resume`."
        ) from None


def _differ_only_in_duration(before: Any, now: Any) -> bool:
    if not (isinstance(before, dict) and isinstance(now, dict) and before.get("duration")):
        return False
    return bool(now.get("duration")) and before | {"duration": now["duration"]} == now
