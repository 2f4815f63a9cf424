"""From a source's rows to rows that a collection can commit: encoded, and with their images stored."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from xmr.core.errors import UserError
from xmr.core.progress import print_status
from xmr.core.storage import Location
from xmr.core.workspace import ModelVersion
from xmr.data.collection.rows import (
    build_content_rows,
    hash_id,
    replace_columns,
    serialize_features,
    split_rows,
    spool_rows,
)
from xmr.data.collection.snapshot import BATCH_ROWS, Snapshot
from xmr.data.collection.store import Collection
from xmr.data.feature_cache import compute_text_key
from xmr.data.sources.files import read_ahead
from xmr.data.sources.items import SourceItems
from xmr.data.sources.options import COLUMN_FIELDS, SourceOptions
from xmr.data.sources.rejects import Reject
from xmr.pipelines.indexing import encode_rows
from xmr.pipelines.prepare import read_source
from xmr.search.item_encoder import ItemEncoder


@dataclasses.dataclass(frozen=True)
class SourceImporter:
    version: ModelVersion
    collection: Collection
    encoder: ItemEncoder

    @contextlib.contextmanager
    def read_source(
        self, source: Any, options: SourceOptions, defaults: dict[str, Any] | None = None
    ) -> Iterator[SourceItems]:
        """Each of `defaults` applies unless `options` sets it, or the source lacks its column."""
        defaults = {key: value for key, value in (defaults or {}).items() if key not in options.to_dict()}
        with contextlib.ExitStack() as stack:
            while True:
                try:
                    merged = dataclasses.replace(options, **defaults)
                    items = stack.enter_context(
                        read_source(source, merged, self.collection.directory / "rejects.csv")
                    )
                    break
                except UserError as error:
                    absent = [f for role, f in COLUMN_FIELDS.items() if f"--{role} COLUMN" in str(error)]
                    if not defaults.keys() & absent:
                        raise
                    for field in defaults.keys() & absent:
                        print_status(f"The source lacks the remembered column {defaults.pop(field)!r}.")
            self._check_kind(items)
            for note in items.source.report.format_notes():
                print_status(note)
            yield items

    def import_rows(self, rows: pa.Table, items: SourceItems) -> pa.Table:
        """From `INCOMING_SCHEMA` to `CONTENT_SCHEMA`. Unusable rows join `items.rejects`."""
        errors = encode_rows(self.encoder, self.collection, lambda: split_rows(rows, BATCH_ROWS))
        rows = _reject_rows(rows, errors, items)
        images = (
            (key, uri)
            for batch in split_rows(rows, BATCH_ROWS)
            for keys, uris in zip(
                batch["image_keys"].to_pylist(), batch["image_uris"].to_pylist(), strict=True
            )
            for key, uri in zip(keys, uris, strict=True)
        )
        copied = read_ahead(
            lambda image: (image[0], self.collection.copy_image(image[0], Location(image[1]))), images
        )
        rows = _reject_rows(rows, {key: cause for key, cause in copied if cause}, items)
        items.rejects.save()
        return rows.drop_columns("image_uris")

    def _check_kind(self, items: SourceItems) -> None:
        encoders = self.encoder.encoders
        expected = (
            (encoders.image.dimension, encoders.text.dimension) if self.encoder.takes_features else None
        )
        if (items.source.dimensions and tuple(items.source.dimensions)) != expected:
            kind = (
                f"ready features of {expected[0]} and {expected[1]} numbers"
                if expected
                else "images and texts"
            )
            raise UserError(f"The items of {self.version} must come as {kind}, and this source is not that.")


def assign_free_ids(batch: pa.Table, snapshot: Snapshot) -> pa.Table:
    """`batch` as `INCOMING_SCHEMA`. An id that is only a path or a row number replaces no unrelated item."""
    rows = build_content_rows(batch)
    ids, identities = rows["id"].to_pylist(), _compute_identities(rows)
    derived = [index for index, is_own in enumerate(batch["has_own_id"].to_pylist()) if not is_own]
    existing: dict[str, str] = {}
    for stored in snapshot.read_items({hash_id(ids[index]) for index in derived}) if derived else ():
        existing.update(zip(stored["id"].to_pylist(), _compute_identities(stored), strict=True))
    for index in derived:
        # A row number that is free now may belong to the source later.
        is_free = ids[index] not in existing and "image_features" not in batch.column_names
        if not is_free and existing.get(ids[index]) != identities[index]:
            ids[index] = f"{ids[index]}#{identities[index][:12]}"
    return replace_columns(rows, id=ids)


def _compute_identities(rows: pa.Table) -> list[str]:
    """A hash of what makes each row the same product: its first image, or else its features or texts."""
    columns = (
        rows["image_keys"].to_pylist(),
        serialize_features(rows["image_features"]),
        rows["texts"].to_pylist(),
    )
    return [
        keys[0] if keys else hash_id(features.hex() or json.dumps(texts))
        for keys, features, texts in zip(*columns, strict=True)
    ]


def _reject_rows(rows: pa.Table, errors: dict[str, str], items: SourceItems) -> pa.Table:
    """`errors` is by cache key. An item that has other images only loses the one that failed."""
    if not errors:
        return rows
    lines = {item.id: item.line for item in items}

    def filter_batch(batch: pa.Table) -> pa.Table:
        is_kept, image_keys, image_uris = [], [], []
        for row in batch.select(["id", "texts", "image_keys", "image_uris"]).to_pylist():
            is_valid = [key not in errors for key in row["image_keys"]]
            failed_texts = [(key, "") for key in map(compute_text_key, row["texts"]) if key in errors]
            failed_images = [
                image
                for image in zip(row["image_keys"], row["image_uris"], strict=True)
                if image[0] in errors
            ]
            for key, uri in (failed_images + failed_texts)[:1]:
                line = lines.get(row["id"]) or lines[row["id"].rpartition("#")[0]]
                items.rejects.rows.append(Reject(line, row["id"], uri, errors[key]))
            is_kept.append(not failed_texts and (any(is_valid) or not is_valid))
            image_keys.append(list(itertools.compress(row["image_keys"], is_valid)))
            image_uris.append(list(itertools.compress(row["image_uris"], is_valid)))
        return build_content_rows(
            replace_columns(batch, image_keys=image_keys, image_uris=image_uris).filter(is_kept)
        )

    kept = spool_rows(map(filter_batch, split_rows(rows, BATCH_ROWS)), rows.schema)
    items.rejects.check(items.row_count, len(items) - len(rows) + len(kept))
    return kept
