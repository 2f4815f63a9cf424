"""What a sheet's XML holds beside the values, which are all that calamine reports.

openpyxl reports these too, at a fraction of the speed. Patterns find the few cells that matter.
"""

from __future__ import annotations

import posixpath
import re
import zipfile
from collections.abc import Iterator
from xml.etree import ElementTree

BUILT_IN_FORMATS = {"1": "0", "2": "0.00", "3": "#,##0", "4": "#,##0.00"}
_REFERENCE = re.compile(rb' r="([A-Z]+)(\d+)"')
CellPosition = tuple[int, int]  # the line, from 1, and the column index


def parse_column_letters(letters: bytes) -> int:
    index = 0
    for letter in letters:
        index = index * 26 + letter - ord("A") + 1
    return index - 1


class SheetXml:
    def __init__(self, archive: zipfile.ZipFile, sheet_name: str) -> None:
        self._archive = archive
        workbook = self._parse_member("xl/workbook.xml")
        sheet = next(node for node in workbook.iterfind(".//{*}sheet") if node.get("name") == sheet_name)
        relation_id = next(value for key, value in sheet.items() if key.endswith("}id"))
        relations = self._parse_member("xl/_rels/workbook.xml.rels")
        target = next(node.attrib["Target"] for node in relations if node.get("Id") == relation_id)
        self._xml = archive.read(posixpath.join("/xl", target).lstrip("/"))
        if prefix := re.search(rb"<(\w+:)sheetData", self._xml):
            self._xml = self._xml.replace(b"<" + prefix[1], b"<").replace(b"</" + prefix[1], b"</")
        self._recalculates_on_load = workbook.find("{*}calcPr[@fullCalcOnLoad='1']") is not None

    def count_spanned_cells(self) -> int:
        """Of the rectangle from A1 to the last row and column that have a value."""
        columns = set(re.findall(rb'<c r="([A-Z]+)[^>]*+(?<!/)>', self._xml))
        last_value = self._xml.rfind(b"</c>")
        last_cell = _REFERENCE.search(self._xml, max(self._xml.rfind(b"<c ", 0, last_value), 0))
        return (max(map(parse_column_letters, columns), default=0) + 1) * int(
            last_cell[2] if last_cell else 0
        )

    def find_hidden_lines(self) -> set[int]:
        tags = (
            re.findall(rb'<row ([^>]*hidden="(?:1|true)"[^>]*)>', self._xml) if b"hidden" in self._xml else []
        )
        return {int(match[1]) for tag in tags if (match := re.search(rb'\br="(\d+)"', tag))}

    def iter_unsaved_formulas(self) -> Iterator[tuple[CellPosition, str]]:
        """Their positions and references. Scripts save no value, or a 0 with a request to recalculate."""
        if b"<f" not in self._xml:
            return
        cells = re.findall(rb"<c( [^>]*+)>\s*<f(?:[^>]*/>|[^>]*>[^<]*</f>)\s*(?:<v>([^<]*)</v>)?", self._xml)
        has_placeholders = self._recalculates_on_load and all(value == b"0" for _, value in cells)
        for attributes, value in cells:
            is_unsaved = has_placeholders or not (value or b't="str"' in attributes)
            if is_unsaved and (match := _REFERENCE.search(attributes)):
                yield (int(match[2]), parse_column_letters(match[1])), (match[1] + match[2]).decode()

    def iter_number_formats(self) -> Iterator[tuple[CellPosition, str]]:
        """The format code of each cell that has one with digit placeholders."""
        if "xl/styles.xml" not in self._archive.namelist():
            return
        styles = self._parse_member("xl/styles.xml")
        codes = BUILT_IN_FORMATS | {
            node.attrib["numFmtId"]: node.attrib["formatCode"] for node in styles.iterfind("{*}numFmts/*")
        }
        by_style = {
            str(index).encode(): code
            for index, node in enumerate(styles.iterfind("{*}cellXfs/*"))
            if "0" in (code := codes.get(node.get("numFmtId", ""), "")) or "#" in code
        }
        pattern = rb'<c (?=[^>]*?\bs="(\d+)")[^>]*?\br="([A-Z]+)(\d+)"'
        for style, letters, line in re.findall(pattern, self._xml) if by_style else ():
            if style in by_style:
                yield (int(line), parse_column_letters(letters)), by_style[style]

    def _parse_member(self, name: str) -> ElementTree.Element:
        return ElementTree.fromstring(self._archive.read(name))
