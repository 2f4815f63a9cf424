"""CSV and TSV."""

from __future__ import annotations

import contextlib
import csv
import itertools
import statistics
from collections.abc import Collection, Iterable, Iterator

from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.data.sources.catalogue.columns import MAX_HEADER_LINE, SAMPLE_ROWS, find_header
from xmr.data.sources.catalogue.table import Grid, Table, TableRow, has_content, iter_data_rows
from xmr.data.sources.catalogue.text_files import MAX_LINE_CHARACTERS, read_text_lines
from xmr.data.sources.options import SourceOptions
from xmr.data.sources.record import ReadReport

SEPARATORS = ",;\t|"
NO_SEPARATOR = "\x1f"  # for a file with one column
TOO_MANY_CELLS = (
    "The row has more cells than the header and the other rows. "
    "Put quotes around a cell that holds the separator."
)


def open_table(file: Location, options: SourceOptions, report: ReadReport) -> Table:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    top = list(itertools.islice(read_text_lines(file, options.encoding), MAX_HEADER_LINE))
    # The separator is the one under which some line is the best header.
    headers = {mark: find_header(_parse_lines(top, 1, mark, strict=False), options) for mark in SEPARATORS}
    separator = max(headers, key=lambda mark: headers[mark][0])
    _, header_line, header = headers[separator]
    if len(header) == 1:
        separator = NO_SEPARATOR

    def read_grid(quoted: bool) -> Grid:
        lines = itertools.islice(read_text_lines(file, options.encoding), max(header_line - 1, 0), None)
        return _parse_lines(lines, header_line, separator, quoted)

    # Spreadsheets quote the cells of a TSV file, while most programs write a quote as any other character.
    quoted = separator != "\t" or _is_valid_when_quoted(read_grid(quoted=True))

    def read_rows(_: Collection[int]) -> Iterator[TableRow]:
        rows = iter_data_rows(read_grid(quoted), header_line)
        sample = list(itertools.islice(rows, SAMPLE_ROWS))
        # Some programs end every row, but not the header, with a separator.
        width = statistics.median_low([len(row.cells) for row in sample] or [0])
        for row in itertools.chain(sample, rows):
            is_shifted = len(row.cells) > len(header) and (
                len(row.cells) > width or has_content(row.cells[len(header) :])
            )
            yield row._replace(problem=TOO_MANY_CELLS) if is_shifted else row

    return Table(header, read_rows)


def _parse_lines(
    lines: Iterable[str], first_line: int, separator: str, quoted: bool = True, strict: bool = True
) -> Grid:
    reader = csv.reader(
        (line.rstrip(" \n") + "\n" for line in lines),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,  # otherwise a stray quote consumes the rows after it
    )
    line = first_line
    try:
        for cells in reader:
            yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise UserError(
            f"The row on line {line} has a quote that is not closed at the end of its cell. "
            'Inside a quoted cell, write a quote twice: "a ""big"" box".'
        ) from error


def _is_valid_when_quoted(grid: Grid) -> bool:
    with contextlib.suppress(UserError):
        return not any("\t" in cell and "\n" in cell for _, cells in grid for cell in cells)
    return False
