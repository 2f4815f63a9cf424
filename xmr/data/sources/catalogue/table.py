"""What the reader of each file format returns."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class TableRow(NamedTuple):
    line: int
    cells: Sequence[Any]  # at least as many as the header has
    problem: str = ""


@dataclass(frozen=True)
class Table:
    header: list[str]
    # May be called several times. Cells outside the given column indexes may be left as None.
    read_rows: Callable[[Collection[int]], Iterator[TableRow]]
    class_names: dict[int, list[str]] = field(default_factory=dict)  # of columns that hold class numbers


Grid = Iterable[tuple[int, list[Any]]]  # line numbers with their cells


def parse_header(cells: Sequence[Any]) -> list[str]:
    return ["" if cell is None else str(cell).strip() for cell in cells]


def iter_data_rows(grid: Grid, header_line: int) -> Iterator[TableRow]:
    """The rows below the header, without empty ones and without the repeated header of joined files."""
    header: list[Any] = []
    for line, cells in grid:
        if line == header_line:
            header = cells
        elif line > header_line and cells != header and has_content(cells):
            yield TableRow(line, cells + [None] * (len(header) - len(cells)))


def has_content(cells: Sequence[Any]) -> bool:
    return any(cell is not None and str(cell).strip() for cell in cells)
