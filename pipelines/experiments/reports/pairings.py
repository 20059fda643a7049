"""The result of cross-play, as a table and as heat maps."""

import itertools
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from truestep.components.errors import SetupError
from truestep.pipelines.experiments.reports.naming import short_labels
from truestep.pipelines.experiments.reports.paper import COLUMN_INCHES, paper_style, save_figure
from truestep.pipelines.experiments.reports.statistics import bradley_terry, estimate
from truestep.pipelines.experiments.reports.tables import Cell, Estimate, Table, format_number
from truestep.pipelines.logging.plots import as_text
from truestep.pipelines.runs.run_folder import RunFolder

_INCHES_PER_CELL = 0.45
_INCHES_PER_LETTER = 0.05
_LETTERS_PER_LINE = 18


@dataclass(frozen=True)
class Pairings:
    """The returns of every pairing of some runs.

    Attributes:
        names: Of the runs.
        group: The group that a row's run plays. A column's run plays the others.
        returns: For each group, `[rows, columns, episodes]`.
        notes: What a reader of the numbers should know.
    """

    names: list[str]
    group: str
    returns: dict[str, NDArray[np.float64]]
    notes: Sequence[str] = ()

    @property
    def _sides(self) -> tuple[str, str]:
        others = " and ".join(name for name in self.returns if name != self.group)
        return f"{self.group} from", f"{others} from"

    def table(self) -> Table:
        """A line for each pairing, with each group's mean return and its 95% interval."""
        rows: list[list[Cell]] = []
        for row, column in itertools.product(range(len(self.names)), repeat=2):
            means = [estimate(one[row, column], "mean") for one in self.returns.values()]
            cells = [Estimate(*map(float, mean)) for mean in means]
            rows.append([self.names[row], self.names[column], *cells])
        return Table([*self._sides, *(f"return of {name}" for name in self.returns)], rows)

    def ratings(self) -> dict[str, Estimate]:
        """By run, its Bradley-Terry rating on the Elo scale, with a mean of 0.

        Two runs play each start twice, once on each side. The game goes to the one whose margin of
        return as `group` was the larger, so a side's own advantage does not count. The interval
        comes from drawing the starts anew.
        """
        others = [own for name, own in self.returns.items() if name != self.group]
        margins = self.returns[self.group] - np.mean(others, axis=0)
        if np.isnan(margins).any():
            raise SetupError("some episodes did not end, so there are no ratings")
        wins = (np.sign(margins - margins.transpose(1, 0, 2)) + 1) / 2
        return dict(zip(self.names, bradley_terry(wins), strict=True))

    def ratings_table(self) -> Table:
        """The best run first."""
        ranked = sorted(self.ratings().items(), key=lambda entry: -entry[1].value)
        return Table(["run", "rating"], [list(entry) for entry in ranked])

    def plot(self, file: str | Path) -> None:
        """A heat map of each group's mean return, as .png, .pdf or .svg."""
        margin = 0.5 + _INCHES_PER_LETTER * min(max(map(len, self.names)), _LETTERS_PER_LINE)
        side = max(COLUMN_INCHES / 2, _INCHES_PER_CELL * len(self.names))
        size = (side * len(self.returns) + margin, side + margin)
        with paper_style():
            figure = Figure(size, layout="constrained")
            maps = figure.subplots(1, len(self.returns), squeeze=False)[0]
            for axes, name in zip(maps, self.returns, strict=True):
                self._draw(axes, name)
                axes.label_outer()
        save_figure(figure, file)

    def _draw(self, axes: Axes, group: str) -> None:
        means = self.returns[group].mean(-1)
        lines = [
            textwrap.wrap(name, _LETTERS_PER_LINE, break_long_words=False) for name in self.names
        ]
        names = ["\n".join(map(as_text, own)) for own in lines]
        axes.imshow(means, cmap="viridis")
        for (row, column), mean in np.ndenumerate(means):
            color = "black" if mean - means.min() > 0.6 * np.ptp(means) else "white"
            text = format_number(float(mean))
            axes.text(column, row, text, color=color, ha="center", va="center")
        axes.set_yticks(range(len(names)), names)
        axes.set_xticks(range(len(names)), names, rotation=40, ha="right", rotation_mode="anchor")
        rows, columns = map(as_text, self._sides)
        axes.set(ylabel=rows, xlabel=columns, title=as_text(f"Mean return of {group}"))
        axes.spines[:].set_visible(False)


def names_of(chosen: Sequence[tuple[RunFolder, Path | None]]) -> list[str]:
    """A short name for each run, with its checkpoint where one was chosen."""
    folders = list(dict.fromkeys(folder.path.resolve() for folder, _ in chosen))
    names = short_labels([RunFolder(path) for path in folders])
    by_folder = dict(zip(folders, names, strict=True))
    found = []
    for folder, file in chosen:
        name = by_folder[folder.path.resolve()]
        if file is not None:
            number = file.stem.removeprefix("iteration-")
            checkpoint = f"iteration {int(number)}" if number.isdigit() else file.stem
            name = checkpoint if len(folders) == 1 else f"{name}, {checkpoint}"
        found.append(name)
    return found
