"""A Parquet file, or a directory of them named like one."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.data.sources.catalogue.table import Table, TableRow
from xmr.data.sources.files import BUFFER_BYTES
from xmr.data.sources.options import SourceOptions
from xmr.data.sources.record import ReadReport

BATCH_ROWS = 64  # a row may hold a whole photo


def open_table(location: Location, options: SourceOptions, report: ReadReport) -> Table:
    files = [location]
    if location.is_directory():
        files = [file for file in location.list_children() if not file.name.startswith("_")]
    schemas = []
    for file in files:
        with _open_file(file) as reader:
            schemas.append(reader.schema_arrow)

    def read_batches(names: list[str]) -> Iterator[pa.RecordBatch]:
        for file in files:
            with _open_file(file) as reader:
                yield from reader.iter_batches(BATCH_ROWS, columns=names)

    return build_arrow_table(schemas, read_batches)


def build_arrow_table(
    schemas: list[pa.Schema], read_batches: Callable[[list[str]], Iterable[pa.RecordBatch | pa.Table]]
) -> Table:
    """`read_batches` takes the needed column names. A batch may lack a column that only others have."""
    header = list(dict.fromkeys(name for schema in schemas for name in schema.names))

    def read_rows(positions: Collection[int]) -> Iterator[TableRow]:
        lines, names = itertools.count(1), {header[position] for position in positions}
        for batch in read_batches([name for name in header if name in names]):
            present = names.intersection(batch.schema.names)
            columns = [batch[name].to_pylist() if name in present else [None] * len(batch) for name in header]
            for cells in zip(*columns, strict=True):
                yield TableRow(next(lines), cells)

    class_names = {header.index(k): v for schema in schemas for k, v in _read_class_names(schema).items()}
    return Table(header, read_rows, class_names)


def _read_class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Hugging Face stores a `ClassLabel`, or a list of them, as numbers with the names in the schema."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
    except (KeyError, TypeError, ValueError):
        return {}
    class_names = {}
    for name in schema.names:
        feature = features.get(name) or {}
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if feature.get("_type") == "ClassLabel" and feature.get("names"):
            class_names[name] = feature["names"]
    return class_names


@contextlib.contextmanager
def _open_file(file: Location) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(file.open(), pre_buffer=False, buffer_size=BUFFER_BYTES) as reader:
            yield reader
    except pa.ArrowInvalid as error:
        raise UserError(f"{file} is not a valid Parquet file: {error}") from error
