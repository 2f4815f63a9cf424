"""Approximate search among dense vectors: clusters of 4-bit codes, tuned for recall when they are built."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path

import faiss
import numpy as np
import safetensors.numpy

from xmr.search.ann.clusters import Clusters
from xmr.search.ann.common import (
    TUNING_K,
    AnnSettings,
    compute_kth_scores,
    compute_row_products,
    limit_threads,
    sample_rows,
    untyped_faiss,
)

TARGET_RECALL = 0.97
SAMPLE_QUERIES = 1000  # from each set
TUNING_QUERIES = 200  # of those
CANDIDATE_COUNTS = (32, 64, 128, 256, 512, 1024, 2048, 4096)
RESCORING_COST = 100  # of one row, in codes scanned
DEVIATION_WEIGHT = 3.0  # a cluster is ranked by its centroid's score plus this many standard deviations


@dataclass(frozen=True)
class QuantizedIndex:
    lists: faiss.IndexIVFPQFastScan
    projection: np.ndarray  # [dimension, reduced], for queries
    centroids: np.ndarray  # [clusters, reduced]
    deviations: np.ndarray  # [clusters] of the members' scores for a unit query
    settings: AnnSettings

    @classmethod
    def build(cls, vectors: np.ndarray, query_sets: list[np.ndarray]) -> QuantizedIndex | None:
        count = round(math.sqrt(len(vectors)))
        query_sets = [sample_rows(rows, SAMPLE_QUERIES) for rows in query_sets]
        clusters = Clusters.fit(vectors, np.concatenate(query_sets), count)
        width = clusters.centroids.d
        lists = faiss.IndexIVFPQFastScan(
            clusters.centroids, width, count, width // 2, 4, faiss.METRIC_INNER_PRODUCT
        )
        lists.by_residual = True
        lists.pq.cp.min_points_per_centroid = 1  # or FAISS prints warnings
        lists.train(clusters.sample)
        for reduced in clusters.iter_reduced_blocks(vectors):
            lists.add(reduced)
        distances, nearest = clusters.centroids.search(clusters.sample, 1)
        distances, nearest = distances[:, 0], nearest[:, 0]
        variances = np.bincount(nearest, distances, count) / np.maximum(np.bincount(nearest, None, count), 1)
        deviations = np.sqrt(variances / width).astype(np.float32)
        centroids = clusters.centroids.reconstruct_n(0, count)
        untuned = cls(
            lists, clusters.query_projection, centroids, deviations, AnnSettings(kind="quantized", recall=0)
        )
        settings = untuned._tune(
            vectors, [rows[:: max(1, len(rows) // TUNING_QUERIES)] for rows in query_sets]
        )
        return replace(untuned, settings=settings) if settings else None

    def save(self, stem: Path) -> None:
        faiss.write_index(self.lists, f"{stem}.faiss")
        arrays = {"projection": self.projection, "centroids": self.centroids, "deviations": self.deviations}
        safetensors.numpy.save_file(arrays, f"{stem}.safetensors")

    @classmethod
    def load(cls, stem: Path, settings: AnnSettings) -> QuantizedIndex:
        arrays = safetensors.numpy.load_file(f"{stem}.safetensors")
        return cls(untyped_faiss.read_index(f"{stem}.faiss"), settings=settings, **arrays)

    def find_candidates(self, query: np.ndarray, k: int, allowed: np.ndarray | None) -> np.ndarray:
        """Rows in `allowed` that very likely include the top `k`."""
        growth = math.sqrt(max(k / TUNING_K, 1))  # later results lie in more clusters, and closer together
        size = round(self.settings.candidate_count * growth) + 2 * max(k - TUNING_K, 0)
        probes = round(self.settings.probes * growth)
        if allowed is not None:  # scan as many allowed rows as a search without a filter does
            probes = round(probes * self.lists.ntotal / max(int(np.bitwise_count(allowed).sum()), 1))
        while True:
            rows = self._search(query[None], probes, size, allowed)[0]
            if rows[-1] >= 0 or probes >= self.lists.nlist:
                return rows[rows >= 0]  # FAISS pads with -1
            probes *= 4

    def _search(
        self, queries: np.ndarray, probes: int, size: int, allowed: np.ndarray | None = None
    ) -> np.ndarray:
        """[queries, size] rows, padded with -1."""
        reduced = np.ascontiguousarray(queries @ self.projection, np.float32)
        centres = reduced @ self.centroids.T
        upper_bounds = (
            centres + DEVIATION_WEIGHT * np.linalg.norm(reduced, axis=1, keepdims=True) * self.deviations
        )
        probed = np.ascontiguousarray(np.argsort(-upper_bounds, axis=1)[:, :probes], np.int64)
        offsets = np.take_along_axis(centres, probed, axis=1)  # the codes are of residuals, and add to these
        scores, rows = np.empty((len(queries), size), np.float32), np.empty((len(queries), size), np.int64)
        selector = {} if allowed is None else {"sel": untyped_faiss.IDSelectorBitmap(allowed)}
        settings = untyped_faiss.SearchParametersIVF(nprobe=probed.shape[1], **selector)
        given, *others = map(untyped_faiss.swig_ptr, (reduced, probed, offsets, scores, rows))
        with limit_threads(len(queries)):
            # The Python wrapper of this call takes no settings.
            self.lists.search_preassigned_c(len(queries), given, size, *others, False, settings)  # type: ignore[attr-defined]
        return rows

    def _tune(self, vectors: np.ndarray, query_sets: list[np.ndarray]) -> AnnSettings | None:
        """The cheapest settings with which every set of queries reaches the target."""
        queries, ends = np.concatenate(query_sets), np.cumsum([len(rows) for rows in query_sets])
        thresholds = compute_kth_scores(queries, vectors)
        chosen, budget = None, math.inf
        for probes in np.unique(
            np.geomspace(max(1, self.lists.nlist // 128), self.lists.nlist, 15).astype(int)
        ):
            scanned = probes * self.lists.ntotal / self.lists.nlist
            if not (sizes := [size for size in CANDIDATE_COUNTS if scanned + RESCORING_COST * size < budget]):
                break
            found = self._search(queries, probes, sizes[-1])
            hits = (found >= 0) & (compute_row_products(queries, vectors, np.maximum(found, 0)) >= thresholds)
            for size in sizes:
                recalls = np.minimum(hits[:, :size].sum(axis=1), TUNING_K) / TUNING_K
                recall = min(float(part.mean()) for part in np.split(recalls, ends[:-1]))
                if recall >= TARGET_RECALL:
                    chosen = AnnSettings(
                        kind="quantized", recall=recall, probes=int(probes), candidate_count=size
                    )
                    budget = scanned + RESCORING_COST * size
                    break
        return chosen
