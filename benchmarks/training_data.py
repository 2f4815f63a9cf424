"""Datasets of the benchmarks' sizes: real or recombined labels, with features synthesized from them."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import get_data_directory
from xmr.core import workspace
from xmr.core.encoder_spec import EncoderPair, EncoderSpec
from xmr.data.dataset import BATCH_ROWS, SPLITS, Dataset, DatasetManifest, build_item_schema


def sample_coco_labels(count: int) -> np.ndarray:
    """15,000 real rows drawn again, a fifth of them with one more label, so that new sets keep appearing."""
    with np.load(get_data_directory() / "coco" / "labels_15000.npz") as file:
        real = file["labels"] > 0
    rng = np.random.default_rng(0)
    labels = real[rng.integers(len(real), size=count)]
    rows = np.flatnonzero(rng.random(count) < 0.2)
    labels[rows, rng.choice(real.shape[1], len(rows), p=real.sum(axis=0) / real.sum())] = True
    return labels


def write_synthetic_dataset(
    name: str, labels: np.ndarray, widths: tuple[int, int], test: int = 2000
) -> Dataset:
    """Features are a random view of the labels plus noise, cut off at 0 like VGG's. The last rows test."""
    rng = np.random.default_rng(0)
    names = np.array([f"label{i}" for i in range(labels.shape[1])])
    views = [rng.standard_normal((len(names), width), dtype=np.float32) for width in widths]
    image, text = (EncoderSpec(kind="ready", dimension=width) for width in widths)
    manifest = DatasetManifest(
        name=name,
        fingerprint=name,
        source="synthetic",
        encoders=EncoderPair(image=image, text=text),
        label_names=names.tolist(),
        label_vectors=rng.normal(size=(len(names), 300)).tolist(),
        splits=dict(zip(SPLITS, (len(labels) - test, 0, test), strict=True)),
    )
    dataset, schema = (
        Dataset(workspace.get_dataset_directory(name) / name, manifest),
        build_item_schema(manifest.encoders),
    )

    def build_features(members: np.ndarray, view: np.ndarray) -> pa.Array:
        noise = rng.random((len(members), view.shape[1]), dtype=np.float32) - 0.5
        values = np.maximum(members.astype(np.float32) @ view + 60 * noise, 0)
        return pa.FixedSizeListArray.from_arrays(values.ravel(), view.shape[1])

    with (
        (dataset.directory / "items" / "0.parquet").create() as file,
        pq.ParquetWriter(
            file, schema, compression="none", use_dictionary=False, write_statistics=False
        ) as writer,
    ):
        for start in range(0, len(labels), BATCH_ROWS):
            members = labels[start : start + BATCH_ROWS]
            rows, count = np.arange(start, start + len(members)), len(members)
            columns = {
                "id": rows.astype(str),
                "split": np.where(rows < len(labels) - test, "train", "test"),
                "text": [[]] * count,
                "labels": [names[row].tolist() for row in members],
                "metadata": ["{}"] * count,
                "image": [None] * count,
                "thumbnail": [None] * count,
                "image_features": build_features(members, views[0]),
                "text_features": pa.ListArray.from_arrays(
                    np.arange(count + 1), build_features(members, views[1])
                ),
            }
            writer.write_table(pa.table(columns, schema=schema))
    dataset.publish()
    return dataset
