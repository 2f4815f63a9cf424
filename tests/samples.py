"""Small seeded datasets, written without Ray."""

import hashlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from xmr.core import workspace
from xmr.core.encoder_spec import EncoderPair, EncoderSpec
from xmr.data.dataset import SPLITS, Dataset, DatasetManifest, build_item_schema
from xmr.model import pair_metrics


def make_synthetic_arrays(items=240, labels=5, seed=0, noise=0.5):
    """The arrays of a ready-features `.npz`. Both modalities show an item's labels and its own traits."""
    rng = np.random.default_rng(seed)
    members = rng.random((items, labels)) < 0.1
    members[np.arange(items), rng.integers(labels, size=items)] = True
    hidden = np.hstack([2.0 * members, 0.7 * rng.normal(size=(items, 6))])

    def project_features(width):
        signal = hidden @ rng.normal(size=(hidden.shape[1], width))
        return (signal + noise * rng.normal(size=signal.shape)).astype(np.float32)

    return {
        "image": project_features(24),
        "text": project_features(16),
        "labels": members.astype(np.uint8),
        "split": np.resize(np.array(["train"] * 4 + ["val", "test"]), items),
        "label_names": np.array([f"label{i}" for i in range(labels)]),
        "label_vectors": rng.normal(size=(labels, 12)).astype(np.float32),
    }


def publish_arrays(name, arrays=None):
    """Store such arrays as a dataset in the workspace."""
    arrays = make_synthetic_arrays() if arrays is None else dict(arrays)
    image, text, names = arrays["image"], arrays["text"], arrays["label_names"]
    encoders = EncoderPair(
        image=EncoderSpec(kind="ready", dimension=image.shape[1]),
        text=EncoderSpec(kind="ready", dimension=text.shape[1]),
        aligned=bool(arrays.get("aligned", False)),
    )
    count = len(image)
    columns = {
        "id": [str(i) for i in range(count)],
        "split": arrays["split"].tolist(),
        "text": [[]] * count,
        "labels": [names[row > 0].tolist() for row in arrays["labels"]],
        "metadata": ["{}"] * count,
        "image": [None] * count,
        "thumbnail": [None] * count,
        "image_features": list(image.astype(np.float32)),
        "text_features": [[row] for row in text.astype(np.float32)],
    }
    fingerprint = hashlib.sha256(b"".join(np.asarray(a).tobytes() for a in arrays.values())).hexdigest()[:16]
    manifest = DatasetManifest(
        name=name,
        fingerprint=fingerprint,
        source="arrays",
        encoders=encoders,
        label_names=names.tolist(),
        label_vectors=arrays["label_vectors"].tolist() if "label_vectors" in arrays else None,
        splits={split: columns["split"].count(split) for split in SPLITS},
    )
    dataset = Dataset(workspace.get_dataset_directory(name) / fingerprint, manifest)
    with (dataset.directory / "items" / "0.parquet").create() as file:
        pq.write_table(pa.table(columns, schema=build_item_schema(encoders)), file)
    dataset.publish()
    return dataset


def compute_all_scores(model, pairs, direction, ranking="default"):
    """[queries, items], as the offline evaluation has them."""
    search = pair_metrics.build_searches(pairs, pair_metrics.project_pairs(model, pairs))[direction]
    return search.compute_scores(model.ranker, ranking, slice(None))
