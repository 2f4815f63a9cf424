"""`Retriever.search` of images in a million items, beside FAISS flat indexes over the same vectors.

The gallery is synthesized from the emoji set's training pairs, and a trained model projects it. The queries
are the real test texts, which neither the model, the gallery nor the index's tuning has seen.
"""

from __future__ import annotations

import time
from collections.abc import Iterator

import faiss
import numpy as np
import pyarrow.compute as pc

from benchmarks.harness import Row, measure_usage
from benchmarks.search_models import enlarge_retriever, register_model, train_on_features
from xmr.pipelines.search_data import build_search_data
from xmr.search.retriever import Retriever
from xmr.search.spaces import resolve_space
from xmr.training.search.settings import SearchFitConfig

K = 10
QUERIES = 200
FLAT_QUERIES = 20  # a scan takes the same time whatever the query
FLAT_CANDIDATES = 100  # from each space, where a focus needs both


def run(quick: bool) -> Iterator[Row]:
    dataset, model = train_on_features("emoji")
    size, queries = 60_000 if quick else 1_000_000, dataset.read("test").text[:QUERIES]
    small = Retriever.open(register_model("emoji", model, dataset))
    yield from _compare_with_flat(small, queries, [None], target=None)
    items = build_search_data(dataset, None, SearchFitConfig()).items
    items = items.filter(pc.field("id").isin(dataset.read("train").ids))
    with measure_usage() as usage:
        large = enlarge_retriever(small, items, size)
    yield Row(f"Synthesizing and indexing {size:,} items", "s", usage.seconds, peak_mb=usage.peak_mb)
    yield from _compare_with_flat(large, queries, [0.0, None, 1.0], target=None if quick else 20)


def _compare_with_flat(
    retriever: Retriever, queries: np.ndarray, focuses: list[float | None], target: float | None
) -> Iterator[Row]:
    model, segment = retriever.model, retriever.gallery.views[0].segment
    vectors = {
        space: segment.vectors[f"image.{resolve_space(model, space)}"] for space in model.ranker.spaces
    }
    projected = model.project(queries, "text").spaces
    similarities = {space: projected[space] @ rows.T for space, rows in vectors.items()}

    def search_xmr(query: np.ndarray, focus: float | None) -> list[str]:
        response = retriever.search(features=query, k=K, focus=focus, target="image")
        return [result["id"] for result in response["results"]]

    def search_flat(query: np.ndarray, focus: float | None) -> np.ndarray:
        own, spaces = model.project(query[None], "text").spaces, model.ranker.get_spaces(focus)
        depth = K if len(spaces) == 1 else FLAT_CANDIDATES
        rows = np.unique(
            [faiss.knn(own[s], vectors[s], depth, faiss.METRIC_INNER_PRODUCT)[1] for s in spaces]
        )
        scores = model.ranker.score({space: vectors[space][rows] @ own[space][0] for space in spaces}, focus)
        return rows[np.argsort(-scores)[:K]]

    for focus in focuses:
        recalls = []
        for number, query in enumerate(queries):
            scores = model.ranker.score({space: rows[number] for space, rows in similarities.items()}, focus)
            expected = segment.get_ids(np.argpartition(scores, -K)[-K:])
            recalls.append(len({*search_xmr(query, focus)} & {*expected}) / K)
        milliseconds = []
        for search, timed_queries in ((search_xmr, queries), (search_flat, queries[:FLAT_QUERIES])):
            start = time.perf_counter()
            for query in timed_queries:
                search(query, focus)
            milliseconds.append(1000 * (time.perf_counter() - start) / len(timed_queries))
        focus_name = f"default ({model.ranker.default_focus:g})" if focus is None else f"{focus:g}"
        name = f"{len(retriever.gallery):,} items at focus {focus_name}"
        yield Row(
            f"One search in {name}", "ms", *milliseconds, "FAISS flat", lower_is_better=True, target=target
        )
        yield Row(f"Recall@10 in {name}", "", float(np.mean(recalls)), target=0.95)
