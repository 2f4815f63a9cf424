"""A queries file: a table with a row for each query and each item that was judged or clicked for it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.data.fields import parse_number
from xmr.data.sources.catalogue import READERS
from xmr.data.sources.catalogue.cells import parse_text
from xmr.data.sources.catalogue.column_names import get_column_key
from xmr.data.sources.catalogue.paths import ImagePaths
from xmr.data.sources.files import get_suffix
from xmr.data.sources.options import SourceOptions
from xmr.data.sources.record import ReadReport

COLUMNS = ("query", "query_image", "id", "relevance", "clicks", "query_type")
MAX_QUERY_CHARACTERS = 20_000


@dataclass(frozen=True)
class JudgedQuery:
    text: str | None
    image: Location | None
    type: str
    gains: dict[str, float] = field(default_factory=dict)  # by id, all positive; empty if nothing is relevant


def read_judged_queries(file: Location) -> list[JudgedQuery]:
    """An item's gain is its `relevance`, or log2(1 + its `clicks`), or else 1."""
    if (open_table := READERS.get(get_suffix(file))) is None or not file.exists():
        raise UserError(
            f"{file} is not a queries file. Give an existing CSV, JSON Lines, Parquet or xlsx file."
        )
    table = open_table(file, SourceOptions(text_columns=",".join(COLUMNS)), ReadReport())
    keys = [get_column_key(name) for name in table.header]
    positions = {name: keys.index(get_column_key(name)) for name in COLUMNS if get_column_key(name) in keys}
    if "id" not in positions or not positions.keys() & {"query", "query_image"}:
        raise UserError(
            f"{file} needs the columns `id`, and `query` or `query_image`. "
            f"Its columns: {', '.join(repr(name[:40]) for name in table.header[:50])}."
        )
    grade_column = next((name for name in ("relevance", "clicks") if name in positions), None)
    paths, queries = ImagePaths(file.parent), dict[tuple[str, str], JudgedQuery]()
    for row in table.read_rows(positions.values()):
        try:
            if row.problem:
                raise UserError(row.problem)
            cells = {name: parse_text(row.cells[position]) for name, position in positions.items()}
            key = " ".join(cells.get("query", "").split()), cells.get("query_image", "")
            grade_cell = cells.get(grade_column or "", "1" if cells["id"] else "")
            grade = _parse_grade(grade_cell, grade_column) if cells["id"] or grade_cell else 0
            if grade and not cells["id"]:
                raise UserError(f"The row has a `{grade_column}` but no `id`. If it is a total, delete it.")
            if key not in queries:
                queries[key] = _create_query(*key, cells.get("query_type", ""), paths)
            if grade:
                gains, combine = queries[key].gains, sum if grade_column == "clicks" else max
                gains[cells["id"]] = combine([gains.get(cells["id"], 0), grade])
        except UserError as error:
            raise UserError(f"Line {row.line} of {file}: {error}") from error
    if not any(query.gains for query in queries.values()):
        raise UserError(f"No query in {file} has a relevant item.")
    for query in queries.values() if grade_column == "clicks" else ():
        query.gains.update({item_id: math.log2(1 + clicks) for item_id, clicks in query.gains.items()})
    return list(queries.values())


def _create_query(text: str, image_path: str, query_type: str, paths: ImagePaths) -> JudgedQuery:
    if not (text or image_path) or len(text) > MAX_QUERY_CHARACTERS:
        raise UserError(
            f"A row needs a `query` of up to {MAX_QUERY_CHARACTERS:,} characters, or a `query_image`."
        )
    image: Any = paths.locate(image_path) if image_path else None
    if image is not None and not (isinstance(image, Location) and image.get_info().is_file):
        raise UserError(f"The `query_image` {image_path!r} is not a file on a disk or S3.")
    return JudgedQuery(text or None, image, query_type)


def _parse_grade(cell: str, column: str | None) -> float:
    """In `1,200` and `1.200`, the mark groups thousands of clicks, but is a relevance's decimal point."""
    readings = [reading for reading in parse_number(cell) if reading >= 0]
    if not readings:
        raise UserError(f"The `{column}` {cell[:40]!r} is not a number of at least 0.")
    return max(readings) if column == "clicks" else min(readings)
