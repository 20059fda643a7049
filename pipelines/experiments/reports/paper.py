"""Figures at the size at which a paper prints them."""

import io
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from truestep.pipelines.runs.wording import require_suffix, write_output

COLUMN_INCHES = 3.25
"""One column of a two-column paper."""

_STYLE: dict[Any, Any] = {
    "font.size": 7,
    "axes.titlesize": 7.5,
    "axes.titlepad": 3,
    "axes.labelpad": 2,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "grid.linewidth": 0.4,
    "grid.alpha": 0.5,
    "lines.linewidth": 1.1,
    "legend.frameon": False,
    "figure.constrained_layout.h_pad": 0.025,
    "figure.constrained_layout.w_pad": 0.025,
    "xtick.labelsize": 6.5,
    "ytick.labelsize": 6.5,
    "xtick.major.size": 2,
    "ytick.major.size": 2,
    "xtick.major.pad": 2,
    "ytick.major.pad": 2,
    "text.usetex": False,  # Users' text is not TeX.
    "pdf.fonttype": 42,  # Conferences refuse the default, Type 3.
    "svg.hashsalt": "truestep",  # The same figure then gives the same file.
}
_WITHOUT_DATES = {".png": None, ".pdf": {"CreationDate": None}, ".svg": {"Date": None}}


def paper_style() -> AbstractContextManager[None]:
    """Figures that are made inside this block have type that suits their printed size."""
    return matplotlib.rc_context(_STYLE)


def require_figure_file(file: str | Path) -> None:
    require_suffix(file, "a figure", list(_WITHOUT_DATES))


def save_figure(figure: Figure, file: str | Path) -> None:
    """Write it as .png, .pdf or .svg."""
    require_figure_file(file)
    suffix, content = Path(file).suffix.lower(), io.BytesIO()
    with paper_style():
        figure.savefig(content, format=suffix[1:], dpi=300, metadata=_WITHOUT_DATES[suffix])
    write_output(file, content.getvalue())
