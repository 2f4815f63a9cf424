"""A dataset's items as rows of a collection. The original images may be gone since it was prepared."""

from __future__ import annotations

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from xmr.core.encoder_spec import MODALITIES
from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.data.collection.rows import (
    CONTENT_SCHEMA,
    READY,
    STALE_PREFIX,
    build_content_rows,
    compute_encoder_key,
    replace_columns,
)
from xmr.data.collection.store import Collection
from xmr.data.dataset import Dataset
from xmr.data.feature_cache import compute_content_key
from xmr.data.item import FEATURES_TYPE
from xmr.data.sources.files import read_ahead
from xmr.data.sources.image_files import read_image

COLUMNS = ("id", "text", "labels", "metadata", "images", "thumbnail", "image_features", "text_features")


def read_dataset_rows(dataset: Dataset) -> Iterator[pa.Table]:
    """Batches of `INCOMING_SCHEMA`, with the dataset's thumbnails and features."""
    written_at = (dataset.directory / "manifest.json").get_info().mtime.timestamp()
    for batch in dataset.iter_batches(COLUMNS):
        images = batch["images"].to_pylist()
        uris = [[image["uri"] for image in row] for row in images]
        keys = [[image["key"] for image in row] for row in images]
        is_stale = [False] * len(batch)
        if [None] in keys:  # format 1 has one image per item, and no keys
            files = list(read_ahead(_hash_file, [row[0] for row in uris]))
            keys = [[key] for key, _ in files]
            is_stale = [modified_at > written_at for _, modified_at in files]  # its features may be outdated
        first_images = batch["image_features"]
        offsets = pc.cumulative_sum(
            pa.array([False, *first_images.is_valid().to_pylist()], pa.bool_()).cast("int32")
        )
        columns = {
            "id": batch["id"],
            "texts": batch["text"],
            "labels": batch["labels"],
            "metadata": batch["metadata"],
            "image_keys": pa.array(keys, pa.list_(pa.string())),
            "image_uris": pa.array(uris, pa.list_(pa.string())),
            "thumbnail": batch["thumbnail"].cast(pa.large_binary()),
            "image_features": pa.ListArray.from_arrays(offsets, first_images.drop_null()).cast(FEATURES_TYPE),
            "text_features": batch["text_features"].cast(FEATURES_TYPE),
        }
        for modality in MODALITIES:
            columns[f"{modality}_encoder"] = pa.repeat(
                compute_encoder_key(dataset.manifest.encoders[modality]), len(batch)
            )
        rows = build_content_rows(pa.table(columns))
        yield _mark_stale(rows, is_stale)


def store_dataset_images(rows: pa.Table, collection: Collection, keep_features: bool) -> pa.Table:
    """Copy the images of `rows`, from `read_dataset_rows`, and return the rows as `CONTENT_SCHEMA`.

    An item whose first image is gone gets its thumbnail as its image, and keeps the original's features.
    Features that the feature cache can recompute are dropped, unless `keep_features` is true.
    """

    def store_item_images(item: dict) -> tuple[list[str], bool]:
        images = zip(item["image_keys"], item["image_uris"], strict=True)
        keys = [key for key, uri in images if not collection.copy_image(key, Location(uri))]
        if keys[:1] == item["image_keys"][:1]:
            return keys, False
        collection.store_images({(key := compute_content_key(item["thumbnail"])): item["thumbnail"]})
        return [key], True

    items = rows.select(["image_keys", "image_uris", "thumbnail"]).to_pylist()
    stored_keys, uses_thumbnail = zip(*read_ahead(store_item_images, items), strict=True)
    is_incomplete = [keys != item["image_keys"] for keys, item in zip(stored_keys, items, strict=True)]
    rows = _mark_stale(
        replace_columns(rows.select(CONTENT_SCHEMA.names), image_keys=stored_keys), is_incomplete
    )
    if keep_features or rows["image_encoder"][0].as_py() == READY:
        return rows
    has_no_input = [
        not (keys or texts) for keys, texts in zip(stored_keys, rows["texts"].to_pylist(), strict=True)
    ]
    columns = {"thumbnail": pc.if_else(pa.array(uses_thumbnail), rows["thumbnail"], None)}
    for modality, is_kept in (
        ("image", pc.or_(pa.array(uses_thumbnail), pa.array(has_no_input))),
        ("text", pa.array(has_no_input)),
    ):
        features, encoder = f"{modality}_features", f"{modality}_encoder"
        columns[features] = pc.if_else(is_kept, rows[features], pa.scalar([], FEATURES_TYPE))
        columns[encoder] = pc.if_else(is_kept, rows[encoder], None)
    return replace_columns(rows, **columns)


def _mark_stale(rows: pa.Table, is_stale: list[bool]) -> pa.Table:
    hashes = zip(rows["content_hash"].to_pylist(), is_stale, strict=True)
    return replace_columns(rows, content_hash=[STALE_PREFIX * stale + value for value, stale in hashes])


def _hash_file(uri: str) -> tuple[str, float]:
    """The content key and the modification time. The key is empty if the file is unreadable."""
    try:
        return compute_content_key(read_image(Location(uri))), Location(uri).get_info().mtime.timestamp()
    except UserError:
        return "", 0.0
