"""A text search of 100,000 whole items, beside one of their images alone. Both encode their query.

The items are synthesized from the shop's products, and the queries are the shop's.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from types import SimpleNamespace

import numpy as np

import xmr
from benchmarks.harness import Row, get_data_directory, measure_min_seconds, measure_usage
from benchmarks.relevance import OPTIONS
from benchmarks.search_models import enlarge_retriever
from xmr.core.storage import Location
from xmr.data.dataset import Dataset
from xmr.data.sources.judged_queries import read_judged_queries
from xmr.pipelines.search_data import build_search_data
from xmr.search.gallery import Gallery
from xmr.search.retriever import Retriever
from xmr.training.search.settings import SearchFitConfig

QUERIES = 30
VARIANTS = {
    "plain": {},
    "with a filter that 30% pass": {"filter": {"gender": "Women"}},
    "with a filter that 1% pass": {"filter": {"year": {"$gte": 2017}}},
    "with three facets": {"facets": ["labels", "gender", "year"]},
    "at offset 500": {"offset": 500},
}


def run(quick: bool) -> Iterator[Row]:
    directory, size = get_data_directory() / "shop", 60_000 if quick else 100_000
    result = xmr.run_pipeline(directory / "products.csv", "shop", **OPTIONS["shop"])
    small = xmr.load(f"shop/{result['version']}")
    texts = [query.text for query in read_judged_queries(Location.of(directory / "queries.csv"))]
    texts = texts[:: max(len(texts) // QUERIES, 1)]
    yield from _compare_with_vector_search(small, texts, {"plain": {}})
    items = build_search_data(Dataset.open("shop"), None, SearchFitConfig()).items
    with measure_usage() as usage:
        large = enlarge_retriever(small, items, size)
    yield Row(f"Synthesizing and indexing {size:,} items", "s", usage.seconds, peak_mb=usage.peak_mb)
    yield from _compare_with_vector_search(large, texts, VARIANTS)
    gallery = Gallery.from_segment(dataclasses.replace(large.gallery.views[0].segment, ann_indexes={}))
    exact = Retriever(SimpleNamespace(**vars(large.index) | {"gallery": gallery}), large.encoders)
    recalls = [
        len(set.intersection(*({r["id"] for r in each.search(text)["results"]} for each in (large, exact))))
        / 10
        for text in texts
    ]
    yield Row(f"Recall@10 of exact hybrid search in {size:,} items", "", float(np.mean(recalls)))


def _compare_with_vector_search(retriever: Retriever, texts: list[str], variants: dict) -> Iterator[Row]:
    def search_texts(**options: object) -> None:
        for text in texts:
            retriever.search(text, **options)

    retriever.warm_up()
    for name, options in variants.items():
        seconds = measure_min_seconds(
            functools.partial(search_texts, **options),
            functools.partial(search_texts, target="image", focus=1, **options),
        )
        yield Row(
            f"One search in {len(retriever.gallery):,} items, {name}",
            "ms",
            *(1000 * each / len(texts) for each in seconds),
            "vector search",
            lower_is_better=True,
            target=0.5,
        )
