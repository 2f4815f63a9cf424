"""What both kinds of index use."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Literal

import faiss
import numpy as np
from pydantic import BaseModel

untyped_faiss: Any = faiss  # its type stubs lack the calls that take raw pointers and keyword settings

TUNING_K = 10
BLOCK_ROWS = 16_384  # of a gallery, in memory at once
SCORE_TOLERANCE = 1e-6  # scores closer than this count as equal


class AnnSettings(BaseModel):
    kind: Literal["frontier", "quantized", "binary"]
    recall: float  # recall@10 on held-out queries
    depth: int = (
        0  # frontier: the rank that a row must have reached, to be a candidate for the top `TUNING_K`
    )
    probes: int = 0  # quantized: clusters to scan
    candidate_count: int = 0  # quantized: rows to rescore for the top `TUNING_K`


def pack_bitmap(mask: np.ndarray) -> np.ndarray:
    """The rows that a search may return, as FAISS takes them."""
    return np.packbits(mask, bitorder="little")


def sample_rows(rows: np.ndarray, count: int) -> np.ndarray:
    """A seeded sample, read in file order."""
    chosen = np.random.default_rng(0).choice(len(rows), min(count, len(rows)), replace=False)
    return np.asarray(rows[np.sort(chosen)])


@contextlib.contextmanager
def limit_threads(queries: int) -> Iterator[None]:
    """FAISS parallelizes over queries. A surplus thread waits 8 ms for a core that NumPy's threads hold."""
    before = faiss.omp_get_max_threads()  # of the calling thread alone
    faiss.omp_set_num_threads(max(min(queries, before), 1))
    try:
        yield
    finally:
        faiss.omp_set_num_threads(before)


def compute_row_products(queries: np.ndarray, vectors: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """[queries, n] exact inner products with each query's own `rows` [queries, n], which are not copied."""
    scores = np.empty(rows.shape, dtype=np.float32)
    arrays = (scores, *(np.ascontiguousarray(a, np.float32) for a in (queries, vectors)))
    rows = np.ascontiguousarray(rows, np.int64)
    with limit_threads(len(rows)):
        untyped_faiss.fvec_inner_products_by_idx(
            *map(faiss.swig_ptr, (*arrays, rows)), vectors.shape[1], *rows.shape
        )
    return scores


def compute_kth_scores(queries: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """[queries, 1] the lowest score in the top `TUNING_K`, so that a duplicate counts as a hit."""
    best = faiss.knn(queries, vectors, TUNING_K, metric=faiss.METRIC_INNER_PRODUCT)[1]
    return compute_row_products(queries, vectors, best).min(axis=1, keepdims=True) - SCORE_TOLERANCE
