"""`xmr export`: the vectors of the served items, for other systems."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from xmr import tracking
from xmr.core.encoder_spec import MODALITIES
from xmr.core.errors import UserError
from xmr.core.progress import print_status
from xmr.core.storage import Location
from xmr.data.collection.rows import CONTENT_SCHEMA
from xmr.model import migration
from xmr.model.bundle import Bundle
from xmr.pipelines.indexing import encode_rows
from xmr.search.item_encoder import ItemEncoder


def export_vectors(model: str, output_path: str | os.PathLike[str]) -> dict[str, Any]:
    """Write one Parquet file, whole or not at all. It has `id`, and `MODALITY_SPACE` for each space."""
    version, output_file = tracking.resolve_version(model), Location.of(output_path)
    if output_file.is_directory():
        raise UserError(f"output_path={output_file} is a directory. Name a file, such as vectors.parquet.")
    encoder, collection = ItemEncoder(Bundle.open(version.bundle)), migration.open_collection(version)
    collection.require()
    encode_rows(encoder, collection, lambda: collection.read_snapshot().read_items())
    empty, _ = encoder.encode(CONTENT_SCHEMA.empty_table(), collection.locate_image)
    schema, item_count = _project_rows(encoder, empty).schema, 0
    with output_file.create() as file, pq.ParquetWriter(file, schema, use_dictionary=False) as writer:
        for rows in collection.read_snapshot().read_items():
            encoded, errors = encoder.encode(rows, collection.locate_image)
            writer.write_table(_project_rows(encoder, encoded))
            item_count += len(encoded)
            for item_id, cause in errors.items():
                print_status(f"Left out {item_id!r}: {cause}")
    return {
        "model": version.name,
        "version": version.version,
        "item_count": item_count,
        "columns": schema.names,
        "output_path": str(output_file),
    }


def _project_rows(encoder: ItemEncoder, rows: pa.Table) -> pa.Table:
    columns = {"id": rows["id"]}
    for modality in MODALITIES:
        lists = rows[f"{modality}_features"]
        offsets = np.append(0, np.cumsum(pc.list_value_length(lists).to_numpy())).astype(np.int32)
        features = pc.list_flatten(pc.list_flatten(lists)).to_numpy()
        vectors = encoder.model.project(features.reshape(-1, encoder.encoders[modality].dimension), modality)
        for space, matrix in vectors.spaces.items():
            values = pa.FixedSizeListArray.from_arrays(matrix.astype(np.float32).ravel(), matrix.shape[1])
            columns[f"{modality}_{space}"] = pa.ListArray.from_arrays(offsets, values)
    return pa.table(columns)
