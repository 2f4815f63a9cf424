"""Approximate inner-product search. An index proposes candidate rows, and callers rescore them exactly."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import faiss
import numpy as np

from xmr.search.ann.binary import BinaryIndex
from xmr.search.ann.common import (
    SCORE_TOLERANCE,
    TUNING_K,
    AnnSettings,
    compute_row_products,
    pack_bitmap,
)
from xmr.search.ann.frontier import FrontierIndex
from xmr.search.ann.quantized import QuantizedIndex

__all__ = [
    "AnnIndex",
    "AnnSettings",
    "build_ann_index",
    "compute_row_products",
    "load_ann_index",
    "pack_bitmap",
]

AnnIndex = FrontierIndex | QuantizedIndex | BinaryIndex

SERVED_DEPTH = 50  # the `k` with which a search asks for its first page's candidates
HELD_OUT_QUERIES = 200  # from each query set


def build_ann_index(vectors: np.ndarray, query_sets: list[np.ndarray], space: str) -> AnnIndex | None:
    """None if no index reaches the target recall for every query set. All arrays may be memory-mapped."""
    if space == "hash":
        return BinaryIndex.build(vectors)
    # Even rows fit and tune the index, and odd rows measure it.
    index = (FrontierIndex if space == "labels" else QuantizedIndex).build(
        vectors, [rows[::2] for rows in query_sets]
    )
    if index is None:
        return None
    recall = min(_measure_recall(index, vectors, rows) for rows in query_sets if len(rows) > 1)
    return replace(index, settings=index.settings.model_copy(update={"recall": recall}))


def _measure_recall(index: AnnIndex, vectors: np.ndarray, query_set: np.ndarray) -> float:
    """A query that is itself a row of `vectors` would find itself, so the best match is not counted."""
    queries = np.ascontiguousarray(query_set[1 :: 2 * max(len(query_set) // (2 * HELD_OUT_QUERIES), 1)])
    skipped = int(query_set is vectors)
    exact = faiss.knn(queries, vectors, TUNING_K + skipped, metric=faiss.METRIC_INNER_PRODUCT)[1]
    thresholds = compute_row_products(queries, vectors, exact).min(axis=1) - SCORE_TOLERANCE
    hits = [
        np.count_nonzero(vectors[index.find_candidates(query, SERVED_DEPTH, None)] @ query >= threshold)
        for query, threshold in zip(queries, thresholds, strict=True)
    ]
    return float(np.clip(np.array(hits) - skipped, 0, TUNING_K).mean() / TUNING_K)


def load_ann_index(stem: Path, settings: AnnSettings, vectors: np.ndarray) -> AnnIndex:
    if settings.kind == "frontier":
        return FrontierIndex.load(stem, settings, vectors)
    return (BinaryIndex if settings.kind == "binary" else QuantizedIndex).load(stem, settings)
