"""Pictures of a run."""

import io
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from truestep.components.tables import printable
from truestep.pipelines.runs.metrics_log import Row

_MOST_PANELS = 36
# Counters, and what other panels say already.
_NOT_DRAWN = ("iteration", "frames", "episodes", "updates", "seconds", "mean_ratio")
_ORDER = (
    r"(^|/)train/return$",
    r"(^|/)eval/return$",
    r"^train/length$",
    r"/entropy$",
    r"/kl(_approx)?$",
    r"(^|/)info/",
    r"/loss(_\w+)?$",
)


def panels(count: int, columns: int = 3, size: tuple[float, float] = (4.2, 3.0)) -> Figure:
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    for index in range(count):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def as_text(text: object) -> str:
    """So that Matplotlib shows a user's text as it is, and reads no formula into it."""
    return printable(str(text)).replace("$", r"\$")


def add_legend(axes: Axes, **options: Any) -> None:
    """Of every line. Left to itself, Matplotlib skips labels that start with an underscore."""
    lines = list(axes.lines)
    axes.legend(lines, [as_text(line.get_label()) for line in lines], **options)


def to_png(figure: Figure) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    return picture.getvalue()


def learning_curves(rows: Sequence[Row]) -> bytes:
    """A panel for each thing that `changing_metrics` finds, over frames."""
    lines = changing_metrics(rows)
    figure = panels(max(len(lines), 1), columns=3 if len(lines) <= 9 else 4, size=(4.0, 2.7))
    for axes, (title, keys) in zip(figure.axes, lines.items(), strict=False):
        for key in keys:
            points = [(row["frames"], row[key]) for row in rows if row.get(key) is not None]
            marker = "o" if "eval/" in key or len(points) == 1 else None
            label = key.split("/")[-2] if len(keys) > 1 else key
            axes.plot(*zip(*points, strict=True), marker=marker, markersize=4, label=label)
        axes.set(title=as_text(title), xlabel="frames")
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if len(keys) > 1:
            add_legend(axes)
    return to_png(figure)


def changing_metrics(rows: Sequence[Row]) -> dict[str, list[str]]:
    """The keys to draw by each panel's title: the returns, and then whatever is not constant."""
    values: dict[str, set[float]] = defaultdict(set)
    for row in rows:
        for key, value in row.items():
            if value is not None:
                values[key].add(value)
    lines: dict[str, list[str]] = {}
    for key in sorted(values, key=_rank):
        *group, name = key.split("/")
        if key.endswith(("train/return", "eval/return")):
            lines.setdefault("/".join([*group[:-1], "return"]), []).append(key)
        elif "info" in group or name not in _NOT_DRAWN:
            low, high = min(values[key]), max(values[key])
            if not math.isclose(low, high, rel_tol=1e-6):  # A mean of a constant is rounded.
                lines[key] = [key]
    return dict(list(lines.items())[:_MOST_PANELS])


def _rank(key: str) -> int:
    matches = (rank for rank, pattern in enumerate(_ORDER) if re.search(pattern, key))
    return next(matches, len(_ORDER))
