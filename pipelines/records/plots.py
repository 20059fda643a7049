"""Pictures of a run."""

import io
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from truestep.components.tables import printable
from truestep.pipelines.records.run_folder import Row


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
    """The returns, then each loss, the learning rate and the gradient norm, over frames."""
    keys = list(dict.fromkeys(key for row in rows for key in row if row[key] is not None))
    lines: dict[str, list[str]] = {}
    for key in (key for key in keys if key.endswith(("train/return", "eval/return"))):
        lines.setdefault("/".join([*key.split("/")[:-2], "return"]), []).append(key)
    for key in keys:
        entry = key.rpartition("/")[2]
        if entry.startswith("loss_") or entry in ("lr", "grad_norm"):
            lines[key] = [key]
    figure = panels(max(len(lines), 1))
    for axes, (title, members) in zip(figure.axes, lines.items(), strict=False):
        for key in members:
            points = [(row["frames"], row[key]) for row in rows if row.get(key) is not None]
            marker = "o" if "eval/" in key or len(points) == 1 else None
            axes.plot(*zip(*points, strict=True), marker=marker, markersize=4, label=key)
        axes.set(title=as_text(title), xlabel="frames")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if len(members) > 1:
            add_legend(axes)
    return to_png(figure)
