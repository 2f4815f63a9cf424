"""Trains and registers models for other stages, and enlarges a gallery to any size."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.harness import get_data_directory
from xmr import tracking
from xmr.core import workspace
from xmr.data.dataset import BATCH_ROWS, Dataset
from xmr.data.item import ENCODED_ITEM_SCHEMA
from xmr.encoders.registry import choose_encoders
from xmr.model.bundle import write_bundle
from xmr.model.model import Model
from xmr.pipelines.prepare import prepare
from xmr.pipelines.sync import sync_from_dataset
from xmr.search.gallery import Gallery
from xmr.search.retriever import Retriever
from xmr.search.segment_files import read_segment, write_segment

FEATURE_COLUMNS = ("image_features", "text_features", "retrieval_features")


def train_on_features(name: str, **overrides: object) -> tuple[Dataset, Model]:
    """The default recipe, without Ray."""
    from xmr.training.config import resolve_config
    from xmr.training.data import TrainingData
    from xmr.training.loop import fit

    dataset = prepare(str(get_data_directory() / "features" / f"{name}.npz"), name)
    config = resolve_config("dscgcn", "default", overrides, dataset.manifest)
    return dataset, fit(config, TrainingData.load(dataset, config)).model


def register_model(
    name: str, model: Model, dataset: Dataset, preset: str | None = None
) -> workspace.ModelVersion:
    """`preset` names the encoders that made the ready features, so that the model can be queried by text."""
    encoders = choose_encoders(preset) if preset else dataset.manifest.encoders
    # The collection records which encoders made its features, and a model uses only its own.
    dataset = Dataset(dataset.directory, dataset.manifest.model_copy(update={"encoders": encoders}))
    run = tracking.Run.start(name, dataset.manifest, "benchmark")
    bundle = write_bundle(workspace.get_bundle_directory(name, run.id), model, encoders, {})
    sync_from_dataset(name, dataset)
    return tracking.register_version(name, bundle.directory, run.id)


def enlarge_retriever(retriever: Retriever, items: pa.Table, size: int) -> Retriever:
    """The same model over a stored index of `size` items, which are synthesized from the encoded `items`."""
    directory = Path(workspace.get_home().path) / "enlarged" / uuid.uuid4().hex
    write_segment(directory, retriever.model, _synthesize_items(items, size))
    gallery = Gallery.from_segment(read_segment(directory))
    index = SimpleNamespace(**vars(retriever.index), gallery=gallery, refresh=retriever.index.refresh)
    return Retriever(index, retriever.encoders)


def _synthesize_items(items: pa.Table, size: int) -> Iterator[pa.Table]:
    """Each has a real item's texts, labels and fields. Its features are a weighted mean of that item's and
    two others', scaled back to the real ones' variance.
    """
    rng = np.random.default_rng(0)
    features = {
        name: np.stack(pc.list_element(items[name], 0).to_numpy())
        for name in FEATURE_COLUMNS
        if len(items[name][0])
    }
    for start in range(0, size, BATCH_ROWS):
        count = min(BATCH_ROWS, size - start)
        parents = rng.integers(len(items), size=(count, 3))
        weights = np.sqrt(-np.sort(-rng.dirichlet([1, 1, 1], count))).astype(np.float32)[:, None]
        columns = {name: items[name].take(parents[:, 0]) for name in items.column_names}
        columns["id"] = pa.array([f"#{number}" for number in range(start, start + count)])
        for name, rows in features.items():
            mean = rows.mean(axis=0)
            mixed = (weights @ (rows[parents] - mean))[:, 0] + mean
            vectors = pa.FixedSizeListArray.from_arrays(mixed.ravel(), len(mean))
            columns[name] = pa.ListArray.from_arrays(np.arange(count + 1), vectors)
        yield pa.table(columns).cast(ENCODED_ITEM_SCHEMA)
