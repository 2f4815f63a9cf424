"""Search in the `labels` space, where few items ever rank high.

Its vectors are mixtures of a few pure ones, and the best scores differ by less than any compressed code can
tell. But an inner product is largest on the convex hull, so the same few items rank first for
nearly every query. The index lists those, by the best rank that each reached for a sample of queries.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

import faiss
import numpy as np
import safetensors.numpy

from xmr.model.model import normalize_rows
from xmr.search.ann.common import (
    BLOCK_ROWS,
    TUNING_K,
    AnnSettings,
    compute_kth_scores,
    compute_row_products,
    sample_rows,
)

DEPTH = 512  # ranks kept for each sample query
TARGET_RECALL = 0.995  # users' queries are less like the sample than the tuning queries are
ROUNDS = 4
ROUND_QUERIES = 512  # from each set


@dataclass(frozen=True)
class FrontierIndex:
    vectors: np.ndarray  # the whole gallery
    rows: np.ndarray  # those that reached a rank within `DEPTH`, the best rank first
    ends: np.ndarray  # [DEPTH + 1] how many of them reached each rank
    settings: AnnSettings

    @classmethod
    def build(cls, vectors: np.ndarray, query_sets: list[np.ndarray]) -> FrontierIndex:
        queries = np.concatenate([_sample_diverse_queries(each) for each in query_sets])
        top_rows = faiss.knn(queries, vectors, min(DEPTH, len(vectors)), faiss.METRIC_INNER_PRODUCT)[1]
        rows, first = np.unique(top_rows.T, return_index=True)
        rows = rows[np.argsort(first)]
        ends = np.searchsorted(np.sort(first), np.arange(DEPTH + 1) * len(queries))
        return cls(vectors, rows, ends, _tune(vectors, rows, ends, query_sets))

    def save(self, stem: Path) -> None:
        arrays = {"rows": self.rows, "ends": self.ends}
        safetensors.numpy.save_file(arrays, f"{stem}.safetensors")

    @classmethod
    def load(cls, stem: Path, settings: AnnSettings, vectors: np.ndarray) -> FrontierIndex:
        return cls(vectors, settings=settings, **safetensors.numpy.load_file(f"{stem}.safetensors"))

    def find_candidates(self, query: np.ndarray, k: int, allowed: np.ndarray | None) -> np.ndarray:
        """Rows in `allowed` that very likely include the top `k`."""
        size = unfiltered_count = k
        depth = math.ceil(self.settings.depth * max(k / TUNING_K, 1))
        while depth <= DEPTH:
            rows = self.rows[: self.ends[depth]]
            # Filtered afterwards, since the best of the allowed rows need not be listed.
            rows = _select_top(
                rows, compute_row_products(query[None], self.vectors, rows[None])[0], unfiltered_count
            )
            if allowed is not None:
                rows = rows[allowed[rows >> 3] >> (rows & 7) & 1 > 0]
            if len(rows) >= k:
                return rows
            depth, unfiltered_count = 2 * depth, 2 * unfiltered_count
        if allowed is None:
            return _select_top(np.arange(len(self.vectors)), self.vectors @ query, size)
        rows = np.flatnonzero(np.unpackbits(allowed, bitorder="little").view(bool))
        return _select_top(rows, compute_row_products(query[None], self.vectors, rows[None])[0], size)


def _select_top(rows: np.ndarray, scores: np.ndarray, count: int) -> np.ndarray:
    return rows if len(rows) <= count else rows[np.argpartition(scores, -count)[-count:]]


def _sample_diverse_queries(queries: np.ndarray) -> np.ndarray:
    """A sample that favours queries unlike those drawn so far, so that rare labels are covered too."""
    random = np.random.default_rng(1)
    gaps = np.full(len(queries), 2, np.float32)  # 1 - the cosine with the nearest drawn query
    drawn: list[np.ndarray] = []
    for _ in range(ROUNDS):
        if drawn:
            directions = normalize_rows(drawn[-1]).T
            for start in range(0, len(queries), BLOCK_ROWS):
                block = slice(start, start + BLOCK_ROWS)
                gaps[block] = np.minimum(
                    gaps[block], 1 - (normalize_rows(queries[block]) @ directions).max(axis=1)
                )
        priorities = gaps.clip(min=1e-6) / random.exponential(size=len(gaps))
        drawn.append(queries[np.sort(_select_top(np.arange(len(gaps)), priorities, ROUND_QUERIES))])
    return np.concatenate(drawn)


def _tune(
    vectors: np.ndarray, rows: np.ndarray, ends: np.ndarray, query_sets: list[np.ndarray]
) -> AnnSettings:
    """The least depth at which every set of queries reaches the target. Past `DEPTH`, searches are exact."""
    top_rows = vectors[rows]
    found = []  # for each set, the index in `rows` of each query's top results
    for queries in (sample_rows(each, ROUND_QUERIES) for each in query_sets):
        indexes = np.full((len(queries), TUNING_K), len(rows))
        for query, threshold, own in zip(queries, compute_kth_scores(queries, vectors), indexes, strict=True):
            hits = np.flatnonzero(top_rows @ query >= threshold)[:TUNING_K]
            own[: len(hits)] = hits
        found.append(indexes)
    for depth in range(2 * TUNING_K, DEPTH + 1):
        recall = min(float((indexes < ends[depth]).mean()) for indexes in found)
        if recall >= TARGET_RECALL:
            return AnnSettings(kind="frontier", recall=recall, depth=depth)
    return AnnSettings(kind="frontier", recall=1, depth=DEPTH + 1)
