"""Plain-text tables."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """A line break or a terminal's escape code in a user's text must not break a table."""
    return text if text.isprintable() else repr(text)


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """The first column aligned to the left, and the others to the right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )
