"""The figures of a comparison, each as wide as a paper's column."""

import itertools
import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from truestep.components.errors import SetupError
from truestep.components.tables import printable
from truestep.pipelines.experiments.reports.comparison import Comparison
from truestep.pipelines.experiments.reports.paper import COLUMN_INCHES, paper_style, save_figure
from truestep.pipelines.experiments.reports.series import Series
from truestep.pipelines.experiments.reports.statistics import Band, interquartile_mean
from truestep.pipelines.experiments.reports.tables import Estimate, Formula
from truestep.pipelines.logging.plots import as_text

# Okabe and Ito's colours, which colour-blind readers can tell apart. Dashes serve a grey print.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ((), (4, 1.2), (1, 1), (4, 1, 1, 1), (7, 1.5))
_PANEL_INCHES = 1.6
_CHARACTER_INCHES = 0.058
_LINE_INCHES = 0.125
_MOST_PAIRS = 10

_Styles = Mapping[str, Mapping[str, Any]]


def draw(comparison: Comparison, width: float | None = None) -> dict[str, Figure]:
    """By name: "curves", and for several methods "iqm", "profiles" and "improvement"."""
    if width is not None and not 2 <= width <= 20:
        raise SetupError(f"a figure's width must be from 2 to 20 inches, but is {width:g}")
    styles = {
        method: {"color": _COLORS[index % len(_COLORS)], "linestyle": _dashes(index)}
        for index, method in enumerate(comparison.methods)
    }
    with paper_style():
        figures = {"curves": _curves(comparison, styles, width)}
        if len(comparison.methods) > 1 and comparison.shared_tasks:
            figures["iqm"] = _iqm(comparison, styles, width or COLUMN_INCHES)
            figures["profiles"] = _profiles(comparison, styles, width or COLUMN_INCHES)
            figures["improvement"] = _improvement(comparison, styles, width or COLUMN_INCHES)
    return figures


def save_figures(figures: Mapping[str, Figure], file: str | Path) -> list[Path]:
    """The curves go to `file`, and the others beside it, as in `NAME-iqm.pdf`."""
    file, written = Path(file), []
    for name, figure in figures.items():
        written.append(file if name == "curves" else file.with_stem(f"{file.stem}-{name}"))
        save_figure(figure, written[-1])
    return written


def _dashes(index: int) -> Any:
    pattern = _DASHES[index % len(_DASHES)]
    return (0, pattern) if pattern else "-"


def _curves(comparison: Comparison, styles: _Styles, width: float | None) -> Figure:
    has_overall = len(comparison.shared_tasks) > 1
    count = len(comparison.tasks) + has_overall
    width = width or (COLUMN_INCHES if count <= 6 else 2 * COLUMN_INCHES + 0.25)
    columns = min(count, max(1, int(width / _PANEL_INCHES)))
    rows = math.ceil(count / columns)
    titles = [_wrapped(name, width / columns - 0.35) for name in comparison.tasks]
    title_lines = max(title.count("\n") + 1 for title in titles)
    height = rows * (min(0.68 * width / columns, 2.2) + title_lines * _LINE_INCHES) + 0.15
    figure = _with_legend(width, height, styles)
    # The last panel takes the rest of its row.
    places = [*((place, place) for place in range(1, count)), (count, rows * columns)]
    panels = [figure.add_subplot(rows, columns, place) for place in places]
    for axes, title, (name, task) in zip(panels, titles, comparison.tasks.items(), strict=False):
        bands = {m: _from_zero(band, task.series[m]) for m, band in comparison.curves[name].items()}
        _draw_bands(axes, bands, styles)
        if max(band.x[-1] for band in bands.values()) > 1.1 * task.at:
            axes.axvline(task.at, color="0.3", linewidth=0.6, linestyle=":")
        axes.set_title(title)
    for axes in panels:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    for axes in panels[-columns:]:
        axes.set_xlabel(comparison.against)
    for axes in panels[: len(comparison.tasks) : columns]:
        axes.set_ylabel(_wrapped(_spoken(comparison.metric), height / rows - 0.2))
    if has_overall:
        _draw_overall(panels[-1], comparison, styles)
    return figure


def _from_zero(band: Band, runs: Sequence[Series]) -> Band:
    """With a first point for the untrained policy, where every run has logged one."""
    starts = [run.start for run in runs]
    if None in starts:
        return band
    first = 0.0, *interquartile_mean([np.array(starts)])
    return Band(*map(np.append, first, band))


def _draw_overall(axes: Axes, comparison: Comparison, styles: _Styles) -> None:
    ends = [comparison.tasks[name].at for name in comparison.shared_tasks]
    bands = comparison.overall_curves
    if len(set(ends)) == 1:
        bands = {method: Band(band.x * ends[0], *band[1:]) for method, band in bands.items()}
    else:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set_xlabel(f"share of {comparison.against}")
    _draw_bands(axes, bands, styles)
    is_all = len(ends) == len(comparison.tasks)
    axes.set_title("All tasks" if is_all else f"{len(ends)} shared tasks", fontweight="bold")
    axes.set_ylabel("normalised IQM")


def _profiles(comparison: Comparison, styles: _Styles, width: float) -> Figure:
    figure = _with_legend(width, min(0.55 * width, 2.4), styles)
    axes = figure.add_subplot()
    _draw_bands(axes, comparison.profiles, styles, from_zero=False)
    tau = "\N{GREEK SMALL LETTER TAU}"
    axes.set(xlabel=f"normalised score {tau}", ylabel=f"fraction of runs above {tau}")
    axes.set_ylim(-0.02, 1.02)
    axes.locator_params(nbins=5)
    return figure


def _iqm(comparison: Comparison, styles: _Styles, width: float) -> Figure:
    rows = [(method, styles[method]["color"], iqm) for method, iqm in comparison.iqm.items()]
    axes = _intervals(rows, width, 0.45 * width)
    axes.set_xlabel("normalised IQM")
    return _figure_of(axes)


def _improvement(comparison: Comparison, styles: _Styles, width: float) -> Figure:
    """Every pair with the better method first, or of many, the best method against each other."""
    ranked = sorted(comparison.methods, key=lambda method: -comparison.iqm[method].value)
    pairs = list(itertools.combinations(ranked, 2))
    if len(pairs) > _MOST_PAIRS:
        pairs = pairs[: len(ranked) - 1]
    rows = [(x, styles[x]["color"], comparison.improvement[x, y]) for x, y in pairs]
    axes = _intervals(rows, width, 0.3 * width, [y for _, y in pairs])
    axes.axvline(0.5, color="0.3", linewidth=0.6, linestyle=":")
    axes.set(xlabel="P(left beats right)", xlim=(-0.03, 1.03), xticks=[0, 0.5, 1])
    return _figure_of(axes)


def _intervals(
    rows: Sequence[tuple[str, str, Estimate]],
    width: float,
    label_inches: float,
    on_the_right: Sequence[str] = (),
) -> Axes:
    """For each name, colour and estimate, a bar over the interval with a mark at the value."""
    left = [_wrapped(name, label_inches) for name, *_ in rows]
    right = [_wrapped(name, label_inches) for name in on_the_right]
    lines = max(label.count("\n") + 1 for label in [*left, *right])
    axes = _new_figure(width, 0.35 + len(rows) * (0.06 + lines * _LINE_INCHES)).add_subplot()
    for position, (_, color, (value, low, high)) in enumerate(rows):
        if not math.isnan(low):
            axes.barh(position, high - low, 0.55, low, color=color, alpha=0.7)
        axes.vlines(value, position - 0.33, position + 0.33, color="black", linewidth=1)
    axes.use_sticky_edges = False
    axes.set_yticks(range(len(rows)), left)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.spines["left"].set_visible(False)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")
    axes.set_axisbelow(True)
    if right:
        opposite = axes.secondary_yaxis("right")
        opposite.set_yticks(range(len(rows)), right)
        opposite.tick_params(length=0)
        opposite.spines["right"].set_visible(False)
    return axes


def _draw_bands(
    axes: Axes, bands: Mapping[str, Band], styles: _Styles, from_zero: bool = True
) -> None:
    for method, (x, value, low, high) in bands.items():
        color = styles[method]["color"]
        if len(x) == 1:
            axes.plot(x, value, "o", markersize=3, color=color)
            axes.vlines(x, low, high, color=color, alpha=0.4)
        else:
            axes.plot(x, value, **styles[method])
            axes.fill_between(x, low, high, color=color, alpha=0.17, linewidth=0)
    axes.grid()
    axes.margins(x=0.02)
    if from_zero:
        axes.set_xlim(left=0)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10], min_n_ticks=3))


def _new_figure(width: float, height: float) -> Figure:
    return Figure((width, height), layout=ConstrainedLayoutEngine(hspace=0.05))


def _figure_of(axes: Axes) -> Figure:
    assert isinstance(axes.figure, Figure)
    return axes.figure


def _with_legend(width: float, height: float, styles: _Styles) -> Figure:
    """A figure with `height` left under the legend. A single method needs none but its name."""
    labels = [_wrapped(method, width - 0.6) for method in styles]
    widest = max(len(line) for label in labels for line in label.splitlines() or [""])
    most_columns = max(1, int(width / (widest * _CHARACTER_INCHES + 0.42)))
    rows = math.ceil(len(labels) / most_columns)
    lines = rows + sum(label.count("\n") for label in labels)
    figure = _new_figure(width, height + lines * _LINE_INCHES + 0.2)
    figure.legend(
        [Line2D([], [], **style) for style in styles.values()],
        labels,
        loc="outside upper center",
        ncols=math.ceil(len(labels) / rows),
        borderpad=0.3,
        labelspacing=0.25,
        columnspacing=1.2,
        handletextpad=0.5,
    )
    return figure


def _wrapped(text: str, inches: float) -> str:
    if isinstance(text, Formula):
        return text
    lines = textwrap.wrap(printable(text), max(8, int(inches / _CHARACTER_INCHES)))
    return "\n".join(map(as_text, lines))


def _spoken(metric: str) -> str:
    return {"train/return": "training return", "eval/return": "evaluation return"}.get(
        metric, metric
    )
