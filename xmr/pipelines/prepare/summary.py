"""What a user should know of a dataset before training on it."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np
import pyarrow.compute as pc

from xmr.data.dataset import Dataset, build_label_matrix
from xmr.data.sources.record import format_count
from xmr.model.pair_metrics import compute_relevant_fraction, get_selection_metric
from xmr.pipelines.prepare import get_rejects_file

MAX_CHANCE_ITEMS = 5000
MIN_EVALUATION_ITEMS = 10  # with fewer, every item is among the first ten results


def summarize_dataset(dataset: Dataset) -> dict[str, Any]:
    manifest, split = dataset.manifest, dataset.evaluation_split
    names = manifest.label_names
    label_counts, counts = np.zeros(len(names), dtype=np.int64), Counter[str]()
    stride = -(-manifest.splits[split] // MAX_CHANCE_ITEMS) or 1
    samples = [np.zeros((0, len(names)), dtype=bool)]
    for batch in dataset.iter_batches(("labels", "split", "images", "text", "is_pair")):
        labels = build_label_matrix(batch["labels"], names)
        label_counts += labels.sum(axis=0)
        image_counts, text_counts = (
            pc.list_value_length(batch[name]).to_numpy() for name in ("images", "text")
        )
        counts.update(
            images=int(image_counts.sum()),
            unlabelled=int((~labels.any(axis=1)).sum()),
            without_image=int(((image_counts == 0) & (text_counts > 0)).sum()),
            without_text=int(((image_counts > 0) & (text_counts == 0)).sum()),
        )
        is_evaluated = pc.and_(pc.equal(batch["split"], split), batch["is_pair"])
        samples.append(labels[is_evaluated.to_numpy(zero_copy_only=False)][::stride].copy())
    sample = np.concatenate(samples)
    is_judged = sample.any() and manifest.pair_counts[split] >= MIN_EVALUATION_ITEMS
    return {
        "dataset": manifest.name,
        "items": sum(manifest.splits.values()),
        "pictures": counts["images"],
        "rejected": manifest.rejected,
        "labels": len(names),
        "splits": manifest.splits,
        "label_counts": dict(zip(names, label_counts.tolist(), strict=True)),
        "unlabelled": counts["unlabelled"],
        "overlaps": manifest.overlaps,
        "chance_map": compute_relevant_fraction(sample, sample) if sample.any() else None,
        "selected_by": get_selection_metric(sample) if is_judged else None,
        "columns": manifest.columns,
        "notes": [*manifest.notes, *_describe_training(dataset, counts)],
        "fingerprint": manifest.fingerprint,
        "folder": dataset.directory.uri,
        "rejects": get_rejects_file(manifest.name).uri if manifest.rejected else None,
    }


def _describe_training(dataset: Dataset, counts: Counter[str]) -> list[str]:
    manifest, split = dataset.manifest, dataset.evaluation_split
    if not any(manifest.pair_counts.values()):
        return ["No item has both an image and a text or labels, so search uses the pretrained encoders."]
    notes = [
        format_count(message, counts[key])
        for key, message in (
            ("without_image", "{item has|items have} no image. Search uses the texts; training needs both."),
            ("without_text", "{item has|items have} no text. In training, label names stand in for texts."),
        )
        if counts[key]
    ]
    if not manifest.label_names:
        notes.append(
            "There are no labels, so training learns only to match each image with its own texts, "
            "and is judged by recall. --labels COLUMN names a column of labels."
        )
    if not manifest.splits["train"]:
        notes.append("Training needs train items, and the source gives none.")
    elif split == "val":
        notes.append("There are no test items, so training reports on validation.")
    if (count := manifest.pair_counts[split]) < MIN_EVALUATION_ITEMS:
        notes.append(format_count(f"{{{split} item is|{split} items are}} too few to judge a model.", count))
    return notes
