"""From the rows of a table to source rows."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.data.sources.catalogue import shops
from xmr.data.sources.catalogue.cells import (
    InvalidCell,
    is_missing_value,
    parse_metadata,
    parse_text,
    parse_texts,
)
from xmr.data.sources.catalogue.column_names import get_column_key, is_usual_name
from xmr.data.sources.catalogue.columns import Column, ColumnMapping
from xmr.data.sources.catalogue.html_text import strip_html
from xmr.data.sources.catalogue.label_cells import (
    FLAG_VALUES,
    LabelSplitter,
    expand_category_path,
    find_yes_values,
    normalize_flag,
)
from xmr.data.sources.catalogue.paths import ImagePaths, parse_image_cell
from xmr.data.sources.catalogue.summary_rows import describe_summary_row
from xmr.data.sources.catalogue.table import Table, TableRow
from xmr.data.sources.image_files import ImageFinder
from xmr.data.sources.options import SourceOptions
from xmr.data.sources.record import ReadReport, SourceRow, normalize_name

_ROUNDED_NUMBER = re.compile(r"\d(?:[.,]\d+)?E\+\d\d", re.I)
_FLOAT = re.compile(r"-?\d+\.0")

MISSING_NOTE = "{cell was|cells were} read as empty, for holding only a word such as N/A, null or None."
HTML_NOTE = "{text was|texts were} reduced from HTML to the visible text."
FLOAT_NOTE = "{whole number|whole numbers} written like 12.0 lost the decimal point."
PATH_NOTE = "{category path gives|category paths give} a label for each level."
UNPUBLISHED_NOTE = "{product is|products are} unpublished in the shop, but read like the others."


class RowParser:
    def __init__(
        self, table: Table, mapping: ColumnMapping, image_directory: Location, options: SourceOptions
    ) -> None:
        self._table, self._roles, self._format = table, mapping.roles, mapping.export_format
        self._paths = ImagePaths(image_directory)
        self._separator = options.label_separator
        keys = {get_column_key(name): position for position, name in enumerate(table.header)}
        self._status_positions = [keys[key] for key in self._format.status_keys if key in keys]
        parent_keys = ("parent", "id", "sku") if self._format.has_parent_column else ()
        self._parent_positions = {key: keys[key] for key in parent_keys if key in keys}
        self._positions = {column.position for column in itertools.chain(*self._roles.values())}
        self._positions |= {*self._status_positions, *self._parent_positions.values()}
        self._holds_whole_numbers = functools.cache(self._scan_for_whole_numbers)
        self._expand_path = functools.lru_cache(1 << 16)(expand_category_path)
        self._counts = ReadReport().counts

    def parse_rows(self, report: ReadReport) -> Iterator[SourceRow]:
        yes_values = {column: self._scan_for_flags(column) for column in self._roles["labels"]}
        splitters = {
            column: LabelSplitter(
                self._separator or self._format.get_separator(column.name),
                self._table.class_names.get(column.position),
            )
            for column, values in yes_values.items()
            if values is None
        }
        self._counts = report.counts  # the scans above must not count
        flag_names = [column.name for column in yes_values if column not in splitters]
        self._counts[f"{{yes/no column is a label|yes/no columns are labels}}: {', '.join(flag_names)}."] = (
            len(flag_names)
        )
        variations = shops.VariationLinker(self._parent_positions)
        for number, table_row in enumerate(self._table.read_rows(self._positions), 1):
            row = self._parse_content(number, table_row)
            if variations.defer_row(row, table_row.cells):
                continue
            if not row.problem:
                try:
                    row.labels = self._parse_labels(table_row, splitters, yes_values)
                    self._parse_fields(row, table_row.cells)
                except InvalidCell as error:
                    row.problem = str(error)
            yield row
        yield from variations.link_rows()
        for splitter in splitters.values():
            splitter.refuse_other_separators()

    def _parse_content(self, number: int, table_row: TableRow) -> SourceRow:
        """The id, images and texts: all that decides whether the row gives an item."""
        line, cells, problem = table_row
        row = SourceRow(line, problem=problem, requires_text=bool(self._roles["text"]))
        row.is_variant = self._format.repeats_id_for_variants
        try:
            row.id = self._parse_single(cells, "id")
            if not problem and _ROUNDED_NUMBER.fullmatch(row.id):
                raise UserError(
                    f"Line {line} has the id {row.id!r}: a spreadsheet rounded the ids to a few digits. "
                    "Export that column again, formatted as text."
                )
            row.has_own_id = bool(row.id)
            for column in self._roles["image"]:
                for reference in parse_image_cell(self._get_cell(cells, column)):
                    if isinstance(reference, bytes):
                        row.images.append(reference)
                        continue
                    row.images.append(image := self._paths.locate(reference))
                    row.id = row.id or self._paths.derive_id(reference, image)
            for column in self._roles["text"]:
                row.texts += filter(
                    None, map(self._clean_text, parse_texts(self._get_cell(cells, column, False)))
                )
        except InvalidCell as error:
            row.problem = problem or str(error)
        if not (row.images or row.problem):
            row.problem = describe_summary_row(number, row.id, row.texts, cells) or self._check_imageless(
                row, cells
            )
        return row

    def _check_imageless(self, row: SourceRow, cells: Sequence[Any]) -> str:
        """Among rows with images, one without needs more than a text to count as a product."""
        if row.id:
            return ""
        if not self._roles["image"]:
            return "" if row.texts else "The text is empty."
        has_labels = any(cells[column.position] not in (None, "") for column in self._roles["labels"])
        if row.texts and not self._roles["id"] and (has_labels or not self._roles["labels"]):
            return ""
        return "The row names no image and has no id."

    def _parse_labels(
        self, row: TableRow, splitters: dict[Column, LabelSplitter], yes_values: dict[Column, set[str] | None]
    ) -> list[str]:
        labels = []
        for column, values in yes_values.items():
            if values is not None:
                labels += [column.name] * (normalize_flag(row.cells[column.position]) in values)
                continue
            prefix = f"{column.name}:" if len(yes_values) > 1 else ""  # "other" differs between columns
            for entry in splitters[column].split_cell(self._get_cell(row.cells, column), row.line):
                levels = self._expand_path(entry)
                self._counts[PATH_NOTE] += len(levels) > 1
                labels += [prefix + level for level in levels]
        return labels

    def _parse_fields(self, row: SourceRow, cells: Sequence[Any]) -> None:
        row.split = self._parse_single(cells, "split")
        if self._roles["group"]:
            row.group = normalize_name(self._parse_single(cells, "group"))
        row.metadata = {name: parse_metadata(cells[position]) for name, position in self._roles["metadata"]}
        if any(
            str(cells[position]).lower() in shops.UNPUBLISHED_VALUES for position in self._status_positions
        ):
            self._counts[UNPUBLISHED_NOTE] += 1

    def _parse_single(self, cells: Sequence[Any], role: str) -> str:
        return parse_text(self._get_cell(cells, columns[0])) if (columns := self._roles[role]) else ""

    def _get_cell(self, cells: Sequence[Any], column: Column, is_key: bool = True) -> Any:
        """pandas writes a column of whole numbers with a gap as floats, which must not change a key."""
        cell = cells[column.position]
        if is_missing_value(cell):
            self._counts[MISSING_NOTE] += 1
            return None
        if is_key and isinstance(cell, str) and _FLOAT.fullmatch(cell) and self._holds_whole_numbers(column):
            self._counts[FLOAT_NOTE] += 1
            return cell.removesuffix(".0")
        return cell

    def _clean_text(self, text: str) -> str:
        if self._format.escapes_line_breaks:
            text = shops.unescape_line_breaks(text).strip()
        if (visible_text := strip_html(text)) != text:
            self._counts[HTML_NOTE] += 1
        return visible_text

    def _scan_for_whole_numbers(self, column: Column) -> bool:
        """False where `1.0` stands beside `1.1`. Words, such as a totals row's, do not decide."""
        cells = (str(row.cells[column.position]).strip() for row in self._table.read_rows([column.position]))
        return all(_FLOAT.fullmatch(cell) for cell in cells if re.search(r"\d\.\d", cell))

    def _scan_for_flags(self, column: Column) -> set[str] | None:
        """The values that mean yes, if the column says only yes or no. Rows without an item do not decide."""
        is_class_column = is_usual_name("labels", column.name) or get_column_key(column.name) == "target"
        if column.position in self._table.class_names or (
            is_class_column and len(self._roles["labels"]) == 1
        ):
            return None
        values, finder = set(), ImageFinder()
        for number, table_row in enumerate(self._table.read_rows(self._positions), 1):
            try:
                value = normalize_flag(table_row.cells[column.position])
            except InvalidCell:
                continue
            if value in FLAG_VALUES:
                values.add(value)
            elif _gives_item(self._parse_content(number, table_row), finder):
                return None
        return find_yes_values(values)


def _gives_item(row: SourceRow, finder: ImageFinder) -> bool:
    if row.problem or not (row.texts or (row.images and not row.requires_text)):
        return False
    with contextlib.suppress(UserError):
        return not row.images or any(not isinstance(i, Location) or finder.find_file(i) for i in row.images)
    return False
