"""A prepared dataset as a source, to encode its originals again."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence

from xmr.core.storage import Location
from xmr.data.dataset import Dataset
from xmr.data.sources.record import Source, SourceRow


def open_source(dataset: Dataset, splits: Sequence[str]) -> Source:
    def read_rows() -> Iterator[SourceRow]:
        batches = dataset.iter_batches(
            ("id", "split", "images", "text", "labels", "metadata", "has_own_id"), splits
        )
        for line, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield SourceRow(
                line,
                row["id"],
                [Location(image["uri"]) for image in row["images"]],
                row["text"],
                labels=row["labels"],
                split=row["split"],
                metadata=json.loads(row["metadata"]),
                has_own_id=row["has_own_id"],
                requires_text=False,
            )

    return Source(read_rows, dataset.manifest.label_names, dataset.manifest.benchmark)
