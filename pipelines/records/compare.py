"""Comparing runs, with the seeds of one configuration taken together."""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.ticker import EngFormatter
from torchrl.collectors import bootstrap_estimate

from truestep.components.errors import SetupError, suggest
from truestep.components.tables import format_table
from truestep.pipelines.records.origin import load_recipe
from truestep.pipelines.records.plots import panels, to_png
from truestep.pipelines.records.run_folder import Row, RunFolder

_logger = logging.getLogger("truestep")

_POINTS = 100


@dataclass
class _Variant:
    settings: dict[str, Any]
    runs: list[list[Row]] = field(default_factory=list)
    seeds: set[int] = field(default_factory=set)
    label: str = ""


def estimate(values: Any, statistic: str = "iqm") -> tuple[Any, Any, Any]:
    """A statistic over the last dimension, and the ends of its 95% bootstrap interval."""
    samples, generator = torch.as_tensor(np.asarray(values)), torch.Generator().manual_seed(0)
    result = bootstrap_estimate(samples, statistic=statistic, generator=generator)
    return result["estimate"].numpy(), result["ci_low"].numpy(), result["ci_high"].numpy()


def compare(paths: Iterable[str | Path], plot: Path, metric: str = "train/return") -> str:
    """Draw `metric` for the runs in or under `paths`, and return the table of final returns."""
    variants = _group(_find_runs(paths))
    keys = list(dict.fromkeys(k for v in variants for rows in v.runs for row in rows for k in row))
    drawn = [key for key in keys if key == metric or key.endswith(f"/{metric}")]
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
        axes.set(xlabel="frames", ylabel=key, title="Interquartile mean, 95% bootstrap interval")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if axes.lines:
            axes.legend(fontsize="small")
    try:
        plot.parent.mkdir(parents=True, exist_ok=True)
        plot.write_bytes(to_png(figure))
    except OSError as error:
        raise SetupError(f"cannot write {plot}: {error.strerror}") from None

    returns = [key for key in keys if key.endswith(("train/return", "eval/return"))]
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


def _group(folders: Sequence[RunFolder]) -> list[_Variant]:
    variants: dict[str, _Variant] = {}
    for folder in folders:
        origin, rows, implied = folder.origin(), folder.rows(), folder.implied_settings()
        # Without the implied ones, so that seeds from before a setting was added still belong.
        settings = _flat({k: v for k, v in folder.settings().items() if k not in implied})
        if not rows:
            raise SetupError(f"{folder.path} has not finished an iteration yet")
        seed = settings.pop("seed")
        settings |= {"recipe": origin.recipe or "custom", "swapped": ",".join(origin.swapped)}
        variant = variants.setdefault(json.dumps(settings, sort_keys=True), _Variant(settings))
        if seed in variant.seeds:
            _logger.warning(f"{folder.path} is left out: another run has its settings and seed.")
        else:
            variant.seeds.add(seed)
            variant.runs.append(rows)
    for variant in variants.values():
        variant.label = _label(variant.settings, [other.settings for other in variants.values()])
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


def _series(rows: list[Row], key: str) -> list[tuple[int, float]]:
    return [(row["frames"], row[key]) for row in rows if row.get(key) is not None]


def _curve(runs: list[list[Row]], key: str) -> tuple[Any, tuple[Any, Any, Any]] | None:
    """The estimate over the frames that all the runs cover, so that nothing is extrapolated."""
    series = [np.array(points) for rows in runs if (points := _series(rows, key))]
    if not series:
        return None
    first, last = max(s[0, 0] for s in series), min(s[-1, 0] for s in series)
    if first > last:
        return None
    frames = np.unique(np.linspace(first, last, min(_POINTS, max(map(len, series)))))
    return frames, estimate(np.stack([np.interp(frames, *s.T) for s in series], -1))


def _frames(runs: list[list[Row]]) -> str:
    ends = sorted({rows[-1]["frames"] for rows in runs})
    return f"{ends[0]:,}" if len(ends) == 1 else f"{ends[0]:,} to {ends[-1]:,}"


def _final(runs: list[list[Row]], key: str) -> str:
    finals = [points[-1][1] for rows in runs if (points := _series(rows, key))]
    if len(finals) < 2:
        return f"{finals[0]:.4g}" if finals else "-"
    middle, low, high = estimate(finals)
    return f"{middle:.4g} [{low:.4g}, {high:.4g}]"
