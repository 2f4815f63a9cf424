"""Clusters items by how alike they score.

Queries come from the other modality, so the directions in which items differ most need not be those that
decide a ranking. With M the queries' second moment, the expected squared difference between two items' scores
is their squared distance after multiplying by M^(1/2). Items are reduced and clustered in that space.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import faiss
import numpy as np

from xmr.search.ann.common import BLOCK_ROWS, sample_rows

KEPT_VARIANCE = 0.997
RIDGE = 0.02  # keeps some precision in directions that the sample queries do not use
TRAINING_ROWS_PER_CLUSTER = 32


@dataclass(frozen=True)
class Clusters:
    centre: np.ndarray
    item_projection: np.ndarray  # [dimension, reduced]
    query_projection: np.ndarray  # the same; together they keep inner products, but for a constant per query
    centroids: faiss.Index
    sample: np.ndarray  # reduced

    @classmethod
    def fit(cls, vectors: np.ndarray, queries: np.ndarray, count: int) -> Clusters:
        sample = sample_rows(vectors, count * TRAINING_ROWS_PER_CLUSTER)
        centre = sample.mean(axis=0)
        item_projection, query_projection = _fit_projections(sample - centre, queries)
        reduced = (sample - centre) @ item_projection
        means = faiss.Kmeans(reduced.shape[1], count, niter=10, min_points_per_centroid=1)
        means.train(reduced)
        return cls(centre, item_projection, query_projection, means.index, reduced)

    def iter_reduced_blocks(self, vectors: np.ndarray) -> Iterator[np.ndarray]:
        """The reduced vectors, a bounded number at a time."""
        for start in range(0, len(vectors), BLOCK_ROWS):
            yield (
                vectors[start : start + BLOCK_ROWS] @ self.item_projection
                - self.centre @ self.item_projection
            )


def _fit_projections(centred: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    moments, axes = np.linalg.eigh((queries.T @ queries).astype(np.float64))
    weights = np.sqrt(moments / (moments.mean() or 1) + RIDGE)
    weighted = centred @ (axes * weights).astype(np.float32)
    variances, components = np.linalg.eigh((weighted.T @ weighted).astype(np.float64))
    dropped = int(np.searchsorted(np.cumsum(variances), (1 - KEPT_VARIANCE) * variances.sum()))
    width = 8 * max(1, math.ceil((len(variances) - dropped) / 8))
    kept = components[:, -width:]
    # A rotation distributes the variance evenly over the codes, which all have the same few bits.
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(width, width)))[0][: kept.shape[1]]
    item_projection, query_projection = (axes * scale @ kept @ rotation for scale in (weights, 1 / weights))
    return item_projection.astype(np.float32), query_projection.astype(np.float32)
