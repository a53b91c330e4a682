"""Rows as aligned text, or as CSV."""

import csv
import io
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from .formats import printable

# A spreadsheet takes a cell that begins with one of these for a formula.
_FORMULA_MARKS = ("=", "+", "-", "@")


def table(header: Sequence[str], rows: Iterable[Sequence[object]], left: Container[str] = ()) -> str:
    """The columns that `left` names are flush left, and the others flush right, as figures are."""
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    specs = [f"{'<' if name in left else '>'}{width}" for name, width in zip(header, widths, strict=True)]
    return "\n".join("  ".join(map(format, line, specs)).rstrip() for line in lines)


def to_csv(rows: Iterable[Mapping[str, Any]]) -> str:
    """A dict within a row gives columns such as `engine_active_s.dma`. No text can pass for a formula."""
    flat = [dict(_cells(row)) for row in rows]
    columns = list(dict.fromkeys(column for row in flat for column in row))
    text = io.StringIO()
    table: list[list[Any]] = [columns, *([row.get(column) for column in columns] for row in flat)]
    csv.writer(text).writerows(map(_escape_formula, line) for line in table)
    return text.getvalue()


def _cells(row: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in row.items():
        if isinstance(value, Mapping):
            yield from _cells(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _escape_formula(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_MARKS) else cell
