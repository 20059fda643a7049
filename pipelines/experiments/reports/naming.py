"""Short names for methods, tasks and runs."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from truestep.pipelines.experiments.reports.sorting import (
    MINOR,
    USUAL,
    Settings,
    SortedRun,
    differing,
    grouped,
    identity,
    sort_runs,
)
from truestep.pipelines.runs.run_folder import RunFolder
from truestep.pipelines.runs.stored_run import StoredRun
from truestep.pipelines.runs.wording import short_env_name

_MOST_CHARACTERS = 20  # Of a value.
_UNSAID_PREFIXES = ("env_kwargs.", "groups.", "swapped.")


def method_names(runs: Sequence[SortedRun]) -> list[str]:
    """For each run, its label or its recipe, and as few settings as tell the methods apart."""
    examples = [same[0] for same in grouped(runs, lambda run: identity(run.method))]
    recipes = {run.settings["recipe"] for run in examples}
    titles = [run.settings.get("label") or _recipe_name(run, recipes) for run in examples]
    words = []
    for run, title in zip(examples, titles, strict=True):
        namesakes = [r.method for r, other in zip(examples, titles, strict=True) if other == title]
        telling = [name for name in _telling(namesakes) if _is_worth_saying(name, run)]
        words.append([_word(name, run.method[name]) for name in telling])
    is_plain = len(set(titles)) == 1 and all(words) and "label" not in examples[0].method
    names = [" ".join(w if is_plain else [t, *w]) for t, w in zip(titles, words, strict=True)]
    by_method = dict(zip((identity(r.method) for r in examples), _numbered(names), strict=True))
    return [by_method[identity(run.method)] for run in runs]


def task_names(runs: Sequence[SortedRun]) -> list[str]:
    """For each run, its environment, and as few arguments as tell the tasks apart."""
    tasks = {identity(run.task): run.task for run in runs}
    names = []
    for task in tasks.values():
        title = _env_name(task)
        telling = _telling([other for other in tasks.values() if _env_name(other) == title])
        said = [n for n in telling if task.get(n) is not None and n not in ("env", "swapped.env")]
        names.append(" ".join([title, *(_word(name, task[name]) for name in said)]))
    by_task = dict(zip(tasks, _numbered(names), strict=True))
    return [by_task[identity(run.task)] for run in runs]


def short_labels(folders: Sequence[RunFolder]) -> list[str]:
    """A different name for each run, with its task and its seed where they are needed."""
    runs = sort_runs([StoredRun.read(folder.path) for folder in folders])
    methods, tasks = method_names(runs), task_names(runs)
    names = methods
    if len(set(tasks)) > 1:
        names = [f"{method} on {task}" for method, task in zip(methods, tasks, strict=True)]
    counts = Counter(names)
    pairs = zip(names, runs, strict=True)
    return _numbered(
        [f"{name} seed {run.seed}" if counts[name] > 1 else name for name, run in pairs]
    )


def unsaid_differences(
    runs: Sequence[SortedRun], methods: Sequence[str], tasks: Sequence[str]
) -> dict[str, list[str]]:
    """By method, the settings that its name omits, and that its rivals or its other tasks lack."""
    examples = dict(zip(zip(methods, tasks, strict=True), runs, strict=True))
    unsaid: dict[str, dict[str, None]] = defaultdict(dict)
    for (method, task), run in examples.items():
        rivals = [other for (_, on), other in examples.items() if on == task]
        on_all_tasks = [other for (of, _), other in examples.items() if of == method]
        for name, value in _chosen(run).items():
            word = _word(name, value)
            sets_it_apart = any(other.settings.get(name, value) != value for other in rivals)
            if any(other.settings.get(name) != value for other in on_all_tasks):
                unsaid[method][f"{word} on {task}"] = None
            elif sets_it_apart and word not in method:
                unsaid[method][word] = None
    return {method: list(words) for method, words in unsaid.items()}


def _chosen(run: SortedRun) -> Settings:
    """The settings that bear on learning and are known not to be the recipe's usual ones."""
    return {
        name: value
        for name, value in run.settings.items()
        if name in run.usual and value != run.usual[name]
        if name not in MINOR and not name.endswith(".duration")
    }


def _recipe_name(run: SortedRun, recipes: set[str]) -> str:
    recipe = str(run.settings["recipe"])
    if not recipe.endswith(".py"):
        return recipe.replace("_", "-")
    file = Path(recipe)
    has_namesake = sum(Path(other).stem == file.stem for other in recipes) > 1
    return f"{file.parent.name}/{file.stem}" if has_namesake else file.stem


def _env_name(task: Settings) -> str:
    return short_env_name(task["env"]).strip("<>").replace("lambda", "own env")


def _telling(variants: Sequence[Settings]) -> list[str]:
    """Few names whose values tell all the variants apart."""

    def told_apart(names: list[str]) -> int:
        return len({identity([variant.get(name) for name in names]) for variant in variants})

    # Of names that tell as much, `preset` is the cause of the others.
    candidates = sorted(differing(variants), key=lambda name: name != "preset")
    chosen: list[str] = []
    while told_apart(chosen) < told_apart(candidates):
        chosen.append(max(candidates, key=lambda name: told_apart([*chosen, name])))
    return sorted(chosen, key=candidates.index)


def _is_worth_saying(name: str, run: SortedRun) -> bool:
    """`memory=gru` is, and `memory=None` is not. A number is, even if it is the default."""
    value = run.method.get(name)
    if value is None or value is USUAL:
        return False
    is_quantity = isinstance(value, list) or (type(value) in (int, float) and value != 0)
    return is_quantity or value != run.usual.get(name)


def _word(name: str, value: Any) -> str:
    text = "x".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    if name.startswith("swapped."):
        text = text.partition("#")[0].replace("lambda", "own")
    if len(text) > _MOST_CHARACTERS:
        text = f"...{text[3 - _MOST_CHARACTERS :]}"
    for prefix in _UNSAID_PREFIXES:
        name = name.removeprefix(prefix)
    return f"{name}={text}"


def _numbered(names: Sequence[str]) -> list[str]:
    """Names that are still the same get a number each."""
    counts, numbered = Counter(names), list[str]()
    for name in names:
        distinct, number = name, 0
        while distinct in numbered or counts[distinct] > (distinct == name):
            number += 1
            distinct = f"{name} ({number})"
        numbered.append(distinct)
    return numbered
