"""A pandas or Arrow table, or a Hugging Face or Ray dataset. Those libraries are never imported here."""

from __future__ import annotations

import io
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from xmr.core.errors import UserError
from xmr.data.sources.catalogue.parquet import BATCH_ROWS, build_arrow_table
from xmr.data.sources.catalogue.table import Table, TableRow, parse_header


def open_table(source: Any) -> Table:
    if hasattr(source, "itertuples"):
        return _open_data_frame(source)
    if hasattr(source, "iter_batches") and hasattr(source, "materialize"):
        return _open_ray_dataset(source.materialize())  # it is read more than once
    if hasattr(source, "with_format"):
        return _open_hugging_face_datasets(source if isinstance(source, Mapping) else {"": source})
    if hasattr(source, "__arrow_c_stream__") or isinstance(source, pa.RecordBatch):
        table = pa.table(source)
        return build_arrow_table([table.schema], lambda names: table.select(names).to_batches(BATCH_ROWS))
    raise UserError(
        f"source has the type {type(source).__name__}. Pass a path, an s3:// URI, "
        "a pandas or Arrow table, or a Hugging Face or Ray dataset."
    )


def _open_data_frame(frame: Any) -> Table:
    if any(frame.index.names) and not set(frame.index.names) & set(frame.columns):
        frame = frame.reset_index()  # a named index, such as the SKU, is a column

    def read_rows(positions: Collection[int]) -> Iterator[TableRow]:
        columns: list[Any] = [[None] * len(frame)] * frame.shape[1]
        for position in positions:
            column = frame.iloc[:, position]
            columns[position] = map(_convert_cell, column.astype(object).where(column.notna(), None).tolist())
        return (TableRow(line, cells) for line, cells in enumerate(zip(*columns, strict=True), 1))

    return Table(parse_header(frame.columns), read_rows)


def _open_ray_dataset(dataset: Any) -> Table:
    def read_batches(_: list[str]) -> Iterator[pa.Table]:
        return iter(dataset.iter_batches(batch_size=BATCH_ROWS, batch_format="pyarrow"))

    table = build_arrow_table(
        [pa.schema((name, pa.null()) for name in dataset.columns() or ())], read_batches
    )

    def read_rows(positions: Collection[int]) -> Iterator[TableRow]:
        return (TableRow(row.line, _convert_cell(row.cells)) for row in table.read_rows(positions))

    return replace(table, read_rows=read_rows)


def _open_hugging_face_datasets(datasets: Mapping[str, Any]) -> Table:
    """The keys of a `DatasetDict` with several splits become the split column."""
    if any(dataset.features is None for dataset in datasets.values()):
        raise UserError("source is a streaming dataset without features. Load it with streaming=False.")
    schemas = [dataset.features.arrow_schema for dataset in datasets.values()]
    adds_split = len(datasets) > 1 and "split" not in schemas[0].names

    def read_batches(_: list[str]) -> Iterator[pa.Table]:
        for split, dataset in datasets.items():
            for batch in dataset.with_format("arrow").iter(BATCH_ROWS):
                yield batch.append_column("split", [[str(split)] * len(batch)]) if adds_split else batch

    return build_arrow_table(schemas + [pa.schema({"split": pa.string()})] * adds_split, read_batches)


def _convert_cell(cell: Any) -> Any:
    """To the types that a file's reader gives. Pixels become the bytes of a PNG file."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, np.ndarray) and cell.ndim > 1 and cell.dtype == np.uint8:
        cell = Image.fromarray(cell)
    if isinstance(cell, Image.Image):
        file = io.BytesIO()
        image = cell.convert("RGB") if cell.mode in ("CMYK", "YCbCr", "HSV", "LAB", "F") else cell
        image.save(file, "PNG", compress_level=1, exif=cell.getexif())
        return file.getvalue()
    if isinstance(cell, np.ndarray | list | tuple):
        return list(map(_convert_cell, cell))
    if isinstance(cell, np.generic):
        return cell.item()
    return os.fspath(cell) if isinstance(cell, os.PathLike) else cell
