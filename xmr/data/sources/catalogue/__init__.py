"""A table of items: CSV, TSV, JSON Lines, JSON, Parquet, xlsx, or a table in memory."""

from __future__ import annotations

from collections.abc import Callable

from xmr.core.storage import Location
from xmr.data.sources.catalogue import delimited, json_lines, parquet, workbook
from xmr.data.sources.catalogue.columns import map_columns
from xmr.data.sources.catalogue.rows import RowParser
from xmr.data.sources.catalogue.table import Table
from xmr.data.sources.files import get_suffix
from xmr.data.sources.options import SourceOptions
from xmr.data.sources.record import ReadReport, Source

MAX_NOTED_COLUMNS = 8
TableReader = Callable[[Location, SourceOptions, ReadReport], Table]

READERS: dict[str, TableReader] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), delimited.open_table),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), json_lines.open_table),
    **dict.fromkeys((".parquet", ".pq"), parquet.open_table),
    **dict.fromkeys((".xlsx", ".xlsm"), workbook.open_table),
}


def open_source(location: Location, options: SourceOptions) -> Source | None:
    open_table, report = READERS.get(get_suffix(location)), ReadReport()
    if open_table is None or (location.is_directory() and open_table is not parquet.open_table):
        return None
    return build_source(open_table(location, options, report), location.parent, options, report)


def build_source(table: Table, directory: Location, options: SourceOptions, report: ReadReport) -> Source:
    """Relative image paths start at `options.image_folder`, or else at `directory`."""
    mapping = map_columns(table, options)
    report.columns = mapping.get_names()
    if names := mapping.unused_names:
        listing = ", ".join(name[:40] for name in names[:MAX_NOTED_COLUMNS])
        listing += ", ..." if names[MAX_NOTED_COLUMNS:] else ""
        message = f"{{other column is|other columns are}} not stored without --metadata: {listing}"
        report.counts[message] = len(names)
    image_directory = Location.of(options.image_folder) if options.image_folder else directory
    parser = RowParser(table, mapping, image_directory, options)
    return Source(lambda: parser.parse_rows(report), report=report)
