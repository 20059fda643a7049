"""Tables for the terminal, spreadsheets, LaTeX and Markdown, in which users' text stays text."""

import csv
import io
import math
import re
import statistics
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from truestep.components.errors import SetupError
from truestep.components.tables import format_table, printable
from truestep.pipelines.runs.wording import require_suffix, write_output


class Estimate(NamedTuple):
    """A statistic, and the ends of its 95% interval. They are NaN where there is no interval."""

    value: float
    low: float
    high: float


class Best(Estimate):
    """The best of its row, which LaTeX and Markdown set in bold."""


class Formula(str):
    """A label in which what stands between dollar signs is mathematics."""

    @classmethod
    def checked(cls, text: str) -> "Formula":
        from matplotlib.mathtext import MathTextParser  # Only now, since it takes a second.

        try:
            MathTextParser("path").parse(text)
        except ValueError as error:
            cause = str(error).strip().splitlines()[-1]
            raise SetupError(f"the label {text!r} is no formula: {cause}") from None
        return cls(printable(text))


Cell = str | int | float | Estimate | None


@dataclass(frozen=True)
class Table:
    """Rows of text, numbers, estimates and gaps (None). `str` gives it for the terminal."""

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def __str__(self) -> str:
        return format_table(_as_text(self, printable))

    def save(self, file: str | Path) -> None:
        """Write it as CSV (.csv), LaTeX with booktabs (.tex) or Markdown (.md)."""
        require_table_file(file)
        write_output(file, _FORMATS[Path(file).suffix.lower()](self).encode())


def require_table_file(file: str | Path) -> None:
    require_suffix(file, "a table", list(_FORMATS))


def format_number(number: float) -> str:
    """Four significant digits, and large numbers without an exponent."""
    if isinstance(number, int) or 9999.5 <= abs(number) < 1e12:
        return f"{number:,.0f}"
    return f"{number:.4g}"


def _decimals(row: Sequence[Cell]) -> int | None:
    """As many as show two digits of a typical interval's width."""
    widths = [cell.high - cell.low for cell in row if isinstance(cell, Estimate)]
    widths = [width for width in widths if 1e-5 < width < 1e12]
    if not widths:
        return None
    return max(0, 1 - math.floor(math.log10(statistics.median_high(widths) * 1.0001)))


def _as_text(
    table: Table,
    escape: Callable[[str], str],
    minus: str = "-",
    interval: str = "[{}, {}]",
    bold: str = "{}",
) -> list[list[str]]:
    def number(value: float, decimals: int | None = None) -> str:
        text = format_number(value) if decimals is None else f"{value:z,.{decimals}f}"
        return text.replace("-", minus)

    def text(cell: Cell, decimals: int | None) -> str:
        if cell is None:
            return "-"
        if isinstance(cell, Formula):
            pieces = re.split(r"(\$[^$]+\$)", cell)
            return "".join(x if index % 2 else escape(x) for index, x in enumerate(pieces))
        if isinstance(cell, str):
            return escape(cell)
        if not isinstance(cell, Estimate):
            return number(cell)
        value, low, high = (number(one, decimals) for one in cell)
        value = bold.format(value) if isinstance(cell, Best) else value
        return value if math.isnan(cell.low) else f"{value} {interval.format(low, high)}"

    return [[text(cell, _decimals(row)) for cell in row] for row in [table.header, *table.rows]]


def _csv(table: Table) -> str:
    """With every digit, and three columns for an estimate."""
    estimated = {i for row in table.rows for i, c in enumerate(row) if isinstance(c, Estimate)}
    header: list[str] = []
    for index, name in enumerate(table.header):
        header += [name, f"{name} low", f"{name} high"] if index in estimated else [name]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_csv_cell, header))
    for row in table.rows:
        cells: list[Cell] = []
        for index, cell in enumerate(row):
            if isinstance(cell, Estimate):
                cells += cell
            else:
                cells += [cell, None, None] if index in estimated else [cell]
        writer.writerow(map(_csv_cell, cells))
    return text.getvalue()


def _csv_cell(cell: Cell) -> Cell:
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{cell}"  # A spreadsheet would run it as a formula.
    return None if isinstance(cell, float) and math.isnan(cell) else cell


def _markdown(table: Table) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", printable(text))

    header, *rows = _as_text(table, escape, bold="**{}**")
    alignments = [":--", *["--:"] * (len(header) - 1)]
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, alignments, *rows])


def _latex(table: Table) -> str:
    def escape(text: str) -> str:
        escaped = "".join(map(_latex_character, unicodedata.normalize("NFC", printable(text))))
        return re.sub(r"([-'])(?=\1)", r"\1{}", escaped)  # Pairs would merge into one sign.

    cells = _as_text(
        table, escape, minus="$-$", interval=r"{{\scriptsize [{}, {}]}}", bold=r"\textbf{{{}}}"
    )
    header, *rows = (" & ".join(row) + r" \\" for row in cells)
    begin = rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}"
    lines = [begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([r"% Needs \usepackage{booktabs}", *lines, ""])


_LATEX_SIGNS = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    # At the start of a row, these would be read as arguments of the line break before it.
    **{sign: f"{{{sign}}}" for sign in "[*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
}
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi omicron pi rho "
    "varsigma sigma tau upsilon phi chi psi omega"
)
_LATEX_SIGNS |= {chr(0x3B1 + i): f"$\\{name}$" for i, name in enumerate(_GREEK.split())}
_LATEX_SIGNS["\N{GREEK SMALL LETTER OMICRON}"] = "$o$"
# What pdfLaTeX sets without any package, beyond ASCII.
_LATEX_KNOWS = re.compile("[\xb0-\xb7\xc0-\xcf\xd1-\xdd\xdf-\xef\xf1-\xfd\xff\u2013\u2014\u2026]")


def _latex_character(character: str) -> str:
    if character in _LATEX_SIGNS:
        return _LATEX_SIGNS[character]
    if character.isascii() or _LATEX_KNOWS.match(character):
        return character
    # pdfLaTeX stops at a character that it has no definition for. XeLaTeX and LuaLaTeX take any.
    return rf"\ifdefined\Umathcode {character}\else(U+{ord(character):04X})\fi{{}}"


_FORMATS = {".csv": _csv, ".tex": _latex, ".md": _markdown}
