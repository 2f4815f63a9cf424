"""Writes a version of a dataset."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

from xmr.core import progress, workspace
from xmr.core.checksums import FileChecksum
from xmr.data.dataset import (
    ADDED_COLUMNS,
    BATCH_ROWS,
    SPLITS,
    DamagedDataset,
    Dataset,
    DatasetManifest,
    build_item_schema,
    write_item_file,
)
from xmr.data.sources.items import SourceItems
from xmr.pipelines.prepare.features import DatasetFeatures, FeatureBatch, is_pair

FLOATS_PER_FILE = 2 << 20  # approximate: training streams one file at a time


def write_dataset(name: str, items: SourceItems, features: DatasetFeatures, **fields: Any) -> Dataset:
    """Write a complete version, or reuse an equal and intact one. `fields` go into its manifest."""
    content_hash, location_hash = hashlib.sha256(), hashlib.sha256()
    item_counts: Counter[str] = Counter()
    pair_counts: Counter[str] = Counter()
    used_labels: set[str] = set()
    for item in items:
        content = (item.id, item.split, item.image_keys, item.texts, item.feature_keys, item.labels)
        content_hash.update(json.dumps((*content, item.metadata)).encode())
        location_hash.update(json.dumps((item.image_uris, item.has_own_id)).encode())
        item_counts[item.split] += 1
        pair_counts[item.split] += is_pair(item)
        used_labels.update(item.labels)
    label_names = items.source.label_names or sorted(used_labels)
    label_vectors = features.get_label_vectors(label_names)
    # Those from an encoder follow from the names, and differ in their last digits between machines.
    given_vectors = None if features.identity else label_vectors
    settings = (features.encoders.model_dump(), features.identity, items.source.benchmark)
    content_hash.update(json.dumps((*settings, label_names, given_vectors), sort_keys=True).encode())
    manifest = DatasetManifest(
        name=name,
        fingerprint=content_hash.hexdigest()[:16],
        benchmark=items.source.benchmark,
        encoders=features.encoders,
        label_names=label_names,
        label_vectors=label_vectors,
        splits={split: item_counts[split] for split in SPLITS},
        pair_counts={split: pair_counts[split] for split in SPLITS},
        rejected=len(items.rejects),
        rejected_ids=sorted({reject.id for reject in items.rejects if reject.id}),
        **fields,
    )
    version = f"{manifest.fingerprint}-{location_hash.hexdigest()[:6]}"
    dataset = Dataset(workspace.get_dataset_directory(name) / version, manifest)
    manifest.checksums = _find_intact_checksums(dataset) or _write_items(dataset, features)
    dataset.write_manifest()
    return dataset


def _find_intact_checksums(dataset: Dataset) -> dict[str, FileChecksum] | None:
    with contextlib.suppress(DamagedDataset):
        stored = Dataset.at(dataset.directory)
        if stored.verify_files():
            return stored.manifest.checksums
    return None


def _write_items(dataset: Dataset, features: DatasetFeatures) -> dict[str, FileChecksum]:
    encoders = dataset.manifest.encoders
    schema = pa.schema([*build_item_schema(encoders), *ADDED_COLUMNS.items()])
    file_rows = min(
        BATCH_ROWS, max(1, FLOATS_PER_FILE // (encoders.image.dimension + encoders.text.dimension))
    )
    checksums = {}

    def write_batch(index: int, batch: FeatureBatch) -> None:
        path, table = f"items/{index:06}.parquet", pa.table(_build_columns(batch), schema=schema)
        checksums[path] = write_item_file(dataset.directory / path, table)
        update(index * file_rows + len(table))

    # One file is written while the next is gathered.
    total = sum(dataset.manifest.splits.values())
    with progress.show_progress("Writing", total) as update, ThreadPoolExecutor(1) as writer:
        pending = writer.submit(update, 0)
        for index, batch in enumerate(features.iter_batches(file_rows)):
            pending.result()
            pending = writer.submit(write_batch, index, batch)
        pending.result()
    return checksums


def _build_columns(batch: FeatureBatch) -> dict[str, object]:
    items = batch.items
    text_offsets = np.cumsum([0, *batch.text_counts], dtype=np.int32)
    return {
        "id": [item.id for item in items],
        "split": [item.split for item in items],
        "text": [item.texts for item in items],
        "labels": [item.labels for item in items],
        "metadata": [json.dumps(item.metadata, ensure_ascii=False) for item in items],
        "image": [next(iter(item.image_uris), None) for item in items],
        "thumbnail": batch.thumbnails,
        "image_features": batch.image,
        "text_features": pa.ListArray.from_arrays(text_offsets, batch.text),
        "images": [list(zip(item.image_keys, item.image_uris, strict=True)) for item in items],
        "has_own_id": [item.has_own_id for item in items],
        "is_pair": list(map(is_pair, items)),
    }
