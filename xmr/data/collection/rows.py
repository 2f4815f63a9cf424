"""The columns of a collection's table, and the hashes of its rows."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
from pydantic import BaseModel

from xmr.core.encoder_spec import MODALITIES, EncoderSpec
from xmr.data.item import ENCODED_ITEM_SCHEMA, FEATURES_TYPE, ITEM_SCHEMA

READY = "ready"
IN_MEMORY_PREFIX = "memory:"
SETTINGS_KEY = "settings"  # the row whose metadata is `CollectionSettings`; it is marked as deleted
STALE_PREFIX = "stale:"  # on a content hash, it makes the next sync write the row again
FEATURE_COLUMNS = ("image_features", "text_features")

# Features and thumbnails are stored only where the feature cache cannot recompute them: for ready
# features, for an image whose original is gone, and for items that format 1 stored.
CONTENT_SCHEMA = pa.schema(
    [
        *ITEM_SCHEMA,
        ENCODED_ITEM_SCHEMA.field("thumbnail"),
        ("image_features", FEATURES_TYPE),
        ("text_features", FEATURES_TYPE),
        ("image_encoder", pa.string()),  # `compute_encoder_key` of the stored features; null without any
        ("text_encoder", pa.string()),
        ("projections", pa.large_binary()),  # see `xmr.model.stored_projections`
        ("content_hash", pa.string()),
    ]
)
# A row of a source or a dataset, whose images are not in the collection yet.
INCOMING_SCHEMA = CONTENT_SCHEMA.append(pa.field("image_uris", pa.list_(pa.string())))
TABLE_SCHEMA = pa.schema(
    [
        # A hash of the id, so that an erased item's row holds no id. Without the metadata, Lance lets
        # concurrent writers insert one key twice.
        pa.field("key", pa.string(), False, {"lance-schema:unenforced-primary-key": "true"}),
        *CONTENT_SCHEMA,
        ("origin", pa.string()),
        ("deleted", pa.bool_()),
        ("source_hash", pa.string()),
        ("version", pa.int64()),  # of the commit that wrote the row
        ("checksum", pa.uint32()),  # of all other columns: Lance's files have none
    ]
)


class SourceRecord(BaseModel):
    """The last sync."""

    uri: str
    options: dict[str, Any] | None  # fields of `SourceOptions`; None if format 1 did not record them
    read_at: float  # Unix time when reading began

    @property
    def is_in_memory(self) -> bool:
        return self.uri.startswith(IN_MEMORY_PREFIX)

    def matches(self, uri: str) -> bool:
        """Whether `uri` is this source. All in-memory tables count as one source."""
        if self.is_in_memory:
            return uri.startswith(IN_MEMORY_PREFIX)
        return os.path.realpath(uri) == os.path.realpath(self.uri)


class CollectionSettings(BaseModel):
    source: SourceRecord | None = None
    erased_version: int = 0  # an index of an earlier version may hold erased items
    problems: list[str] = []  # found by the migration


def hash_id(item_id: str) -> str:
    return hashlib.blake2b(item_id.encode(), digest_size=16).hexdigest()


def compute_encoder_key(spec: EncoderSpec) -> str:
    if spec.kind == READY:
        return READY
    return hash_id(json.dumps(spec.model_dump(exclude_defaults=True), sort_keys=True))


def build_content_rows(items: pa.Table | pa.RecordBatch) -> pa.Table:
    """`CONTENT_SCHEMA`, or `INCOMING_SCHEMA` if `items` has `image_uris`.

    `items` has `ITEM_SCHEMA` and any other content columns. Features without an encoder are ready features.
    """
    items = pa.table(items)
    columns = {name: items[name] for name in items.column_names}
    for modality in MODALITIES:
        if f"{modality}_features" in columns and f"{modality}_encoder" not in columns:
            features = serialize_features(columns[f"{modality}_features"].cast(FEATURES_TYPE))
            columns[f"{modality}_encoder"] = pa.array([READY if f else None for f in features], pa.string())
    rows = fill_columns(columns, CONTENT_SCHEMA)
    ready_features = [
        [
            features if encoder == READY else b""
            for features, encoder in zip(
                serialize_features(rows[f"{modality}_features"]),
                rows[f"{modality}_encoder"].to_pylist(),
                strict=True,
            )
        ]
        for modality in MODALITIES
    ]
    hashes = []
    values = (rows[name].to_pylist() for name in ("texts", "labels", "metadata", "image_keys"))
    for texts, labels, metadata, image_keys, image, text in zip(*values, *ready_features, strict=True):
        fields = json.dumps([texts, sorted(labels), json.loads(metadata), image_keys], sort_keys=True)
        hashes.append(hashlib.blake2b(b"".join([fields.encode(), image, text]), digest_size=16).hexdigest())
    rows = replace_columns(rows, content_hash=hashes)
    return rows.append_column("image_uris", columns["image_uris"]) if "image_uris" in columns else rows


def spool_rows(tables: Iterable[pa.Table], schema: pa.Schema = CONTENT_SCHEMA) -> pa.Table:
    """Concatenate `tables` in a memory-mapped temporary file, since they may exceed the memory."""
    with tempfile.NamedTemporaryFile() as file:
        with pa.ipc.new_file(file.name, schema) as writer:
            for table in tables:
                writer.write_table(table.select(schema.names))
        return pa.ipc.open_file(pa.memory_map(file.name)).read_all()


def split_rows(rows: pa.Table, row_count: int) -> Iterator[pa.Table]:
    return (rows.slice(start, row_count) for start in range(0, len(rows), row_count))


def fill_columns(columns: dict[str, Any], schema: pa.Schema) -> pa.Table:
    """A table of `schema`. A column that `columns` lacks is null, or empty if it holds lists."""
    row_count = len(next(iter(columns.values())))
    defaults = {
        field.name: pa.repeat(pa.scalar([] if pa.types.is_list(field.type) else None, field.type), row_count)
        for field in schema
        if field.name not in columns
    }
    return pa.table(columns | defaults, schema=schema)


def replace_columns(table: pa.Table, **columns: Any) -> pa.Table:
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns, schema=table.schema)


def compute_row_checksums(rows: pa.Table) -> list[int]:
    """`rows` has `TABLE_SCHEMA`."""
    binary_names = ("thumbnail", "projections")
    plain_names = [n for n in TABLE_SCHEMA.names if n not in (*FEATURE_COLUMNS, *binary_names, "checksum")]
    plain_rows = zip(*(rows[name].to_pylist() for name in plain_names), strict=True)
    checksums = [zlib.crc32(json.dumps(values).encode()) for values in plain_rows]
    for column in (
        *(serialize_features(rows[name]) for name in FEATURE_COLUMNS),
        *(rows[name].to_pylist() for name in binary_names),
    ):
        checksums = [zlib.crc32(value or b"", crc) for value, crc in zip(column, checksums, strict=True)]
    return checksums


def serialize_features(column: pa.ChunkedArray) -> list[memoryview]:
    """The bytes of each row of a `FEATURES_TYPE` column, without a copy."""
    rows = []
    for chunk in column.chunks:
        values = chunk.values.values.to_numpy(zero_copy_only=False).view("u1").data
        offsets = (4 * chunk.values.offsets.to_numpy().astype("i8")[chunk.offsets.to_numpy()]).tolist()
        rows += [values[start:end] for start, end in itertools.pairwise(offsets)]
    return rows
