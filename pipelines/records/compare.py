"""Comparing runs, with the seeds of one configuration taken together."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.ticker import EngFormatter
from numpy.typing import NDArray
from torchrl.collectors import bootstrap_estimate

from truestep.components.errors import SetupError, suggest
from truestep.components.tables import format_table
from truestep.pipelines.records.origin import load_recipe
from truestep.pipelines.records.plots import add_legend, as_text, panels, to_png
from truestep.pipelines.records.run_folder import RunFolder

_logger = logging.getLogger("truestep")

_POINTS = 100
_RETURNS = ("train/return", "eval/return")


@dataclass
class _Log:
    """What is needed of a run's log.

    Attributes:
        series: For the drawn metric and the returns, `[frames, value]` pairs.
        keys: Every key that it has.
    """

    series: dict[str, NDArray[np.float64]]
    keys: list[str]
    frames: int


@dataclass
class _Variant:
    settings: dict[str, Any]
    runs: list[_Log] = field(default_factory=list)
    seeds: set[int] = field(default_factory=set)
    releases: set[frozenset[str]] = field(default_factory=set)
    label: str = ""


def estimate(values: Any, statistic: str = "iqm") -> tuple[Any, Any, Any]:
    """A statistic over the last dimension, and the ends of its 95% bootstrap interval."""
    samples, generator = torch.as_tensor(np.asarray(values)), torch.Generator().manual_seed(0)
    result = bootstrap_estimate(samples, statistic=statistic, generator=generator)
    return result["estimate"].numpy(), result["ci_low"].numpy(), result["ci_high"].numpy()


def compare(paths: Iterable[str | Path], plot: Path, metric: str = "train/return") -> str:
    """Draw `metric` for the runs in or under `paths`, and return the table of final returns."""
    variants = _group(_find_runs(paths), metric)
    keys = list(dict.fromkeys(k for v in variants for log in v.runs for k in log.keys))
    drawn = [key for key in keys if _is_drawn(key, metric)]
    if not drawn:
        raise SetupError(f"no run has the metric {metric!r}{suggest(metric, keys)}")
    figure = panels(len(drawn), columns=2, size=(6.4, 4.0))
    for axes, key in zip(figure.axes, drawn, strict=True):
        for index, variant in enumerate(variants):
            if (curve := _curve(variant.runs, key)) is not None:
                frames, (middle, low, high) = curve
                label, color = f"{variant.label} (n={len(variant.runs)})", f"C{index}"
                marker = "o" if len(frames) == 1 else None
                axes.plot(frames, middle, color, label=label, marker=marker)
                axes.fill_between(frames, low, high, color=color, alpha=0.2, linewidth=0)
        axes.set(
            xlabel="frames", ylabel=as_text(key), title="Interquartile mean, 95% bootstrap interval"
        )
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if axes.lines:
            add_legend(axes, fontsize="small")
    try:
        plot.parent.mkdir(parents=True, exist_ok=True)
        plot.write_bytes(to_png(figure))
    except OSError as error:
        raise SetupError(f"cannot write {plot}: {error.strerror}") from None

    returns = [key for key in keys if key.endswith(_RETURNS)]
    rows = [
        [v.label, str(len(v.runs)), _frames(v.runs), *(_final(v.runs, key) for key in returns)]
        for v in variants
    ]
    return format_table([["", "runs", "frames", *returns], *rows])


def _find_runs(paths: Iterable[str | Path]) -> list[RunFolder]:
    found = []
    for path in map(Path, paths):
        folders = sorted(record.parent.resolve() for record in path.expanduser().rglob("run.json"))
        if not folders:
            raise SetupError(f"there is no run in or under {path}")
        found += folders
    return [RunFolder(folder) for folder in dict.fromkeys(found)]


def _is_drawn(key: str, metric: str) -> bool:
    return key == metric or key.endswith(f"/{metric}")


def _read_log(folder: RunFolder, metric: str) -> _Log:
    seen: dict[str, None] = {}
    points: dict[str, list[tuple[int, float]]] = {}
    row = None
    for row in folder.each_row():
        if not row.keys() <= seen.keys():
            seen |= dict.fromkeys(row)
            for key in row:
                if _is_drawn(key, metric) or key.endswith(_RETURNS):
                    points.setdefault(key, [])
        for key, own in points.items():
            if row.get(key) is not None:
                own.append((row["frames"], row[key]))
    if row is None:
        raise SetupError(f"{folder.path} has not finished an iteration yet")
    series = {key: np.array(own, np.float64) for key, own in points.items() if own}
    return _Log(series, list(seen), row["frames"])


def _repeats_older_seeds(folders: Sequence[RunFolder]) -> bool:
    """Whether one run differs from another only in being older than some settings."""
    names_by_run = defaultdict(set)
    for folder in folders:
        predated, settings = folder.implied_settings("earlier"), folder.settings()
        implied = {*predated, *folder.implied_settings("default")}
        chosen = {name: value for name, value in settings.items() if name not in implied}
        run = json.dumps([folder.origin().recipe, _flat(chosen)], sort_keys=True)
        names_by_run[run].add(frozenset(settings.keys() - predated))
    return any(len(names) > 1 for names in names_by_run.values())


def _group(folders: Sequence[RunFolder], metric: str) -> list[_Variant]:
    variants: dict[str, _Variant] = {}
    defaults: dict[str | None, dict[str, Any]] = defaultdict(dict)
    for folder in folders:
        own = folder.settings()
        defaults[folder.origin().recipe] |= {n: own[n] for n in folder.implied_settings("default")}
    if _repeats_older_seeds(folders):
        defaults.clear()  # Then they are meant to be compared, not taken together.
    for folder in folders:
        # A run that is older than a setting belongs with the seeds that have its default.
        origin, predated = folder.origin(), folder.implied_settings("earlier")
        stored = {name: value for name, value in folder.settings().items() if name not in predated}
        settings = _flat(defaults[origin.recipe] | stored)
        seed = settings.pop("seed")
        settings |= {"recipe": origin.recipe or "custom", "swapped": ",".join(origin.swapped)}
        variant = variants.setdefault(json.dumps(settings, sort_keys=True), _Variant(settings))
        if seed in variant.seeds:
            _logger.warning(f"{folder.path} is left out: another run has its settings and seed.")
        else:
            variant.seeds.add(seed)
            variant.runs.append(_read_log(folder, metric))
            variant.releases.add(frozenset(stored))
    for variant in variants.values():
        variant.label = _label(variant.settings, [other.settings for other in variants.values()])
        if len(variant.releases) > 1:
            _logger.warning(
                f"The runs of {variant.label} were begun by different releases, whose arithmetic "
                "may differ. They are taken together all the same."
            )
    return list(variants.values())


def _label(own: dict[str, Any], everyone: list[dict[str, Any]]) -> str:
    """The settings that set a variant apart, but for those that its recipe's name implies."""
    recipe, words = own["recipe"], []
    defaults = {}
    if recipe.isidentifier() and recipe != "custom":
        defaults = _flat(load_recipe(recipe).Config(env=own["env"]).resolved().to_data())
    for name, value in own.items():
        others = {other["recipe"] for other in everyone if other.get(name) != value}
        implied = name != "env" and recipe not in others and defaults.get(name, "") == value
        if others and not implied and name != "recipe":
            words.append(f"{name}={value}")
    recipes = {other["recipe"] for other in everyone}
    if len(recipes) > 1 or not words:
        namesakes = [other for other in recipes if Path(other).stem == Path(recipe).stem]
        words.insert(0, recipe if len(namesakes) > 1 else Path(recipe).stem)
    return " ".join(words)


def _flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def _curve(runs: list[_Log], key: str) -> tuple[Any, tuple[Any, Any, Any]] | None:
    """The estimate over the frames that all the runs cover, so that nothing is extrapolated."""
    series = [log.series[key] for log in runs if key in log.series]
    if not series:
        return None
    first, last = max(s[0, 0] for s in series), min(s[-1, 0] for s in series)
    if first > last:
        return None
    frames = np.unique(np.linspace(first, last, min(_POINTS, max(map(len, series)))))
    return frames, estimate(np.stack([np.interp(frames, *s.T) for s in series], -1))


def _frames(runs: list[_Log]) -> str:
    ends = sorted({log.frames for log in runs})
    return f"{ends[0]:,}" if len(ends) == 1 else f"{ends[0]:,} to {ends[-1]:,}"


def _final(runs: list[_Log], key: str) -> str:
    finals = [log.series[key][-1, 1] for log in runs if key in log.series]
    if len(finals) < 2:
        return f"{finals[0]:.4g}" if finals else "-"
    middle, low, high = estimate(finals)
    return f"{middle:.4g} [{low:.4g}, {high:.4g}]"
