"""Rows as aligned text."""

from collections.abc import Container, Iterable, Sequence

from .formats import printable


def table(header: Sequence[str], rows: Iterable[Sequence[object]], left: Container[str] = ()) -> str:
    """The columns that `left` names are flush left, and the others flush right, as figures are."""
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    specs = [f"{'<' if name in left else '>'}{width}" for name, width in zip(header, widths, strict=True)]
    return "\n".join("  ".join(map(format, line, specs)).rstrip() for line in lines)
