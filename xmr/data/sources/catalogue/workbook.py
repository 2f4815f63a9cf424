"""An Excel workbook."""

from __future__ import annotations

import zipfile
import zlib
from typing import Any
from xml.etree.ElementTree import ParseError

from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from xmr.core.errors import TooLarge, UserError
from xmr.core.storage import Location
from xmr.data.sources.catalogue.cells import FormattedNumber, UnsavedFormula
from xmr.data.sources.catalogue.columns import MAX_HEADER_LINE, HeaderScore, find_header
from xmr.data.sources.catalogue.number_formats import format_number
from xmr.data.sources.catalogue.table import Table, iter_data_rows
from xmr.data.sources.catalogue.workbook_xml import SheetXml
from xmr.data.sources.files import open_buffered
from xmr.data.sources.options import SourceOptions
from xmr.data.sources.record import ReadReport, normalize_name

MAX_UNPACKED_BYTES = 2 << 30
MAX_CELLS = 50_000_000  # calamine allocates the empty ones too
MAX_EXACT_NUMBER = 1e15  # a spreadsheet keeps 15 digits


def open_table(file: Location, options: SourceOptions, report: ReadReport) -> Table:
    with open_buffered(file) as stream:
        try:
            archive = zipfile.ZipFile(stream)
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise TooLarge(f"{file} unpacks to more than 2 GiB. Save its sheet as CSV.")
            stream.seek(0)
            book = CalamineWorkbook.from_filelike(stream)
            sheets = {name: _Sheet(book, archive, name, options) for name in _list_sheets(book, options)}
            sheet = _choose_sheet(sheets)
            grid = sheet.read_grid()
        except (zipfile.BadZipFile, zlib.error, CalamineError, KeyError, ParseError, ValueError) as error:
            raise UserError(f"{file} is damaged, has a password or is not an xlsx workbook.") from error
    rows = list(iter_data_rows(enumerate(grid, 1), sheet.header_line))
    hidden_lines = sheet.xml.find_hidden_lines()
    message = "{row is|rows are} hidden in the sheet, but read like the others."
    report.counts[message] = sum(row.line in hidden_lines for row in rows)
    return Table(sheet.header, lambda _: iter(rows))


class _Sheet:
    def __init__(
        self, book: CalamineWorkbook, archive: zipfile.ZipFile, name: str, options: SourceOptions
    ) -> None:
        self.xml = SheetXml(archive, name)
        if self.xml.count_spanned_cells() > MAX_CELLS:
            raise TooLarge(f"The sheet {name!r} spans more than {MAX_CELLS:,} cells. Save it as CSV.")
        self._values = book.get_sheet_by_name(name)
        top = self._values.to_python(skip_empty_area=False, nrows=MAX_HEADER_LINE)
        self.score, self.header_line, self.header = find_header(enumerate(top, 1), options)

    def read_grid(self) -> list[list[Any]]:
        """From A1. Each cell holds what the sheet displays."""
        rows = self._values.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
        grid = [[cell if type(cell) is str else _convert_cell(cell) for cell in row] for row in rows]

        def get_cell(line: int, column: int) -> Any:
            return grid[line - 1][column] if line <= len(grid) and column < len(grid[0]) else None

        def set_cell(line: int, column: int, value: Any) -> None:
            if self.header_line < line <= len(grid) and column < len(grid[0]):
                grid[line - 1][column] = value

        for position, code in self.xml.iter_number_formats():
            if type(value := get_cell(*position)) in (int, float) and (text := format_number(value, code)):
                set_cell(*position, FormattedNumber(value, text))
        for position, reference in self.xml.iter_unsaved_formulas():
            set_cell(*position, UnsavedFormula(reference))
        # A cell that is merged over several rows counts for each of them.
        for (first_row, column), (last_row, _) in self._values.merged_cell_ranges:
            for line in range(first_row + 2, min(last_row + 1, len(grid)) + 1):
                set_cell(line, column, get_cell(first_row + 1, column))
        return grid


def _convert_cell(cell: Any) -> Any:
    if isinstance(cell, float) and abs(cell) >= MAX_EXACT_NUMBER:
        return FormattedNumber(cell, f"{cell:.14E}")  # as an id, it is refused for being rounded
    if isinstance(cell, float) and cell.is_integer():
        return int(cell)
    return cell.value if isinstance(cell, CellError) else cell


def _list_sheets(book: CalamineWorkbook, options: SourceOptions) -> list[str]:
    sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if options.sheet is None:
        return [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    if names := [
        sheet.name for sheet in sheets if normalize_name(sheet.name) == normalize_name(options.sheet)
    ]:
        return names
    listing = ", ".join(repr(sheet.name) for sheet in sheets)
    raise UserError(f"There is no sheet {options.sheet!r}. The sheets: {listing}.")


def _choose_sheet(sheets: dict[str, _Sheet]) -> _Sheet:
    def get_rank(score: HeaderScore) -> tuple[int, bool, bool]:
        return score.given_count, score.has_image, score.has_text

    best = max(sheets.values(), key=lambda sheet: (get_rank(sheet.score), sheet.score))
    ties = [name for name, sheet in sheets.items() if get_rank(sheet.score) == get_rank(best.score)]
    if len(ties) > 1 and any(get_rank(best.score)):
        listing = ", ".join(map(repr, ties))
        raise UserError(f"Several sheets hold a catalogue: {listing}. Choose one with --sheet.")
    return best
