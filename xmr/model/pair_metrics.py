"""How well a model ranks a set of pairs, in both directions.

Every image and every text is a query. The gallery holds items, as search results do: one with several
texts scores as its best text. An item is relevant if it shares a label with the query.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from xmr.core.metrics import SortedScores, compute_ideal_dcg, compute_random_average_precision
from xmr.data.pairs import Pairs
from xmr.model.model import Model, Vectors
from xmr.model.ranking import RANKINGS, Ranker

DIRECTIONS = ("i2t", "t2i")
METRICS = ("map", "map@5", "map@25", "map@50", "ndcg@10", "recall@1", "recall@10")
MAX_RELEVANT_FRACTION = 0.9  # when nearly all items are relevant, every ranking has a high mAP
BLOCK_SCORES = 2**18  # a block of queries has about this many scores, so that it stays in the cache
MAX_CACHED_SCORES = 2**23  # up to this many are computed once, for both directions and all rankings
MIN_BLOCK_QUERIES = 64  # with fewer, reading a large gallery takes longer than multiplying by it

Ranking = str | float  # one of RANKINGS, or a focus
Metrics = dict[str, float | None]  # None where no query has a value
PerQuery = dict[str, np.ndarray]  # NaN for a query without labels, or for recall without a partner


@dataclass(frozen=True)
class PairSearch:
    """The queries of one modality, the gallery of the other, and the relevance data."""

    queries: Vectors
    gallery: Vectors
    query_labels: np.ndarray  # [queries, labels]
    gallery_labels: np.ndarray  # [items, labels]
    item_starts: np.ndarray  # [items] each item's first row in `gallery`
    query_texts: sparse.csr_array  # [queries, distinct texts]; an item with one of them is a partner
    text_items: sparse.csr_array  # [distinct texts, items]
    get_cached_products: Callable[[str], np.ndarray] | None = None  # all inner products of a space, if cached

    def compute_similarities(self, spaces: Sequence[str], rows: np.ndarray | slice) -> dict[str, np.ndarray]:
        return {space: self._compute_products(space, rows) for space in spaces}

    def _compute_products(self, space: str, rows: np.ndarray | slice) -> np.ndarray:
        if self.get_cached_products:
            products = np.ascontiguousarray(self.get_cached_products(space)[rows])
        else:
            products = self.queries.spaces[space][rows] @ self.gallery.spaces[space].T
        if space == "hash":  # rounding errors would break ties between equal Hamming distances
            bit_count = self.queries.spaces[space].shape[1]
            return np.rint(products * bit_count) / bit_count
        return products

    def compute_scores(self, ranker: Ranker, ranking: Ranking, rows: np.ndarray | slice) -> np.ndarray:
        """[rows, items]"""
        if isinstance(ranking, str) and ranking != "default":
            return self.reduce_to_items(self.compute_similarities([ranking], rows)[ranking])
        focus = None if isinstance(ranking, str) else ranking
        return self.reduce_to_items(
            ranker.score(self.compute_similarities(ranker.get_spaces(focus), rows), focus)
        )

    def reduce_to_items(self, scores: np.ndarray) -> np.ndarray:
        if scores.shape[1] == len(self.item_starts):
            return scores
        return np.maximum.reduceat(scores, self.item_starts, axis=1)

    def iterate_blocks(self, part_index: int = 0, part_count: int = 1) -> Iterator[RelevanceJudgments]:
        """The queries, a bounded number at a time. Each worker takes one part."""
        first, end = (len(self.queries) * edge // part_count for edge in (part_index, part_index + 1))
        step = max(BLOCK_SCORES // len(self.gallery), MIN_BLOCK_QUERIES)
        gallery_labels = self.gallery_labels.T.astype(np.float32)
        for start in range(first, end, step):
            yield RelevanceJudgments(self, slice(start, min(start + step, end)), gallery_labels)

    def evaluate_per_query(
        self, ranker: Ranker, ranking: Ranking, metrics: Sequence[str] = METRICS
    ) -> PerQuery:
        return join_blocks(
            [
                block.compute_metrics(self.compute_scores(ranker, ranking, block.rows), metrics)
                for block in self.iterate_blocks()
            ]
        )


class RelevanceJudgments:
    """The relevance data of a block of queries, computed lazily."""

    def __init__(self, search: PairSearch, rows: slice, gallery_labels: np.ndarray) -> None:
        self.rows = rows
        self._search = search
        self._labels = search.query_labels[rows].astype(np.float32)
        self._gallery_labels = gallery_labels
        self._relevant = self._labels @ gallery_labels > 0

    @functools.cached_property
    def _gains(self) -> np.ndarray:
        """The Jaccard overlap of label sets."""
        shared = self._labels @ self._gallery_labels
        either = self._labels.sum(axis=1, keepdims=True) + self._gallery_labels.sum(axis=0) - shared
        return shared / np.maximum(either, 1)

    @functools.cached_property
    def _partners(self) -> tuple[np.ndarray, np.ndarray]:
        return (self._search.query_texts[self.rows] @ self._search.text_items).nonzero()

    def compute_metrics(self, scores: np.ndarray, metrics: Sequence[str]) -> PerQuery:
        ranked = SortedScores(scores, self._relevant)
        return {metric: self._compute_metric(ranked, *metric.split("@")) for metric in metrics}

    def _compute_metric(self, ranked: SortedScores, name: str, cutoff: str = "") -> np.ndarray:
        if name == "recall":
            has_partner = np.bincount(self._partners[0], minlength=len(self._labels)) > 0
            return np.where(has_partner, ranked.compute_recall(self._partners, int(cutoff)), np.nan)
        if name == "ndcg":
            values = ranked.compute_dcg(self._gains, int(cutoff)) / compute_ideal_dcg(
                self._gains, int(cutoff)
            ).clip(1e-12)
        else:
            values = ranked.compute_average_precision(int(cutoff) if cutoff else None)
        return np.where(self._labels.any(axis=1), values, np.nan)


Projection = tuple[Vectors, Vectors]  # of the images and of the texts


def project_pairs(model: Model, pairs: Pairs) -> Projection:
    return model.project(pairs.image, "image"), model.project(pairs.text, "text")


def build_searches(
    pairs: Pairs, vectors: Projection, gallery: tuple[Pairs, Projection] | None = None
) -> dict[str, PairSearch]:
    """Both directions. The gallery is the pairs themselves unless another is given."""
    items, item_vectors = gallery or (pairs, vectors)
    distinct, texts = np.unique(np.concatenate([pairs.text_keys, items.text_keys]), return_inverse=True)
    query_texts, item_texts = np.split(texts, [len(pairs.text_keys)])

    def build_incidence(owners: np.ndarray, text_indices: np.ndarray) -> sparse.csr_array:
        return sparse.csr_array(
            (np.ones(len(text_indices)), (owners, text_indices)), shape=(owners[-1] + 1, len(distinct))
        )

    @functools.cache
    def compute_products(space: str) -> np.ndarray:
        return vectors[0].spaces[space] @ vectors[1].spaces[space].T

    is_cached = gallery is None and len(vectors[0]) * len(vectors[1]) <= MAX_CACHED_SCORES
    text_items = build_incidence(items.text_owners, item_texts).T.tocsr()
    return {
        "i2t": PairSearch(
            queries=vectors[0],
            gallery=item_vectors[1],
            query_labels=pairs.labels,
            gallery_labels=items.labels,
            item_starts=items.text_starts,
            query_texts=build_incidence(pairs.text_owners, query_texts),
            text_items=text_items,
            get_cached_products=compute_products if is_cached else None,
        ),
        "t2i": PairSearch(
            queries=vectors[1],
            gallery=item_vectors[0],
            query_labels=pairs.labels[pairs.text_owners],
            gallery_labels=items.labels,
            item_starts=np.arange(len(items)),
            query_texts=build_incidence(np.arange(len(query_texts)), query_texts),
            text_items=text_items,
            get_cached_products=(lambda space: compute_products(space).T) if is_cached else None,
        ),
    }


def join_blocks(blocks: Sequence[PerQuery]) -> PerQuery:
    return {metric: np.concatenate([block[metric] for block in blocks]) for metric in blocks[0]}


def summarize_directions(directions: dict[str, PerQuery]) -> Metrics:
    """Each metric as the mean of both directions, and each mAP also by direction."""
    summary: Metrics = {}
    for metric in directions["i2t"]:
        means = {direction: _compute_mean(values[metric]) for direction, values in directions.items()}
        summary[metric] = _compute_mean(np.array(list(means.values()), dtype=float))
        if metric.startswith("map"):
            summary |= {f"{metric}_{direction}": mean for direction, mean in means.items()}
    return summary


def evaluate_searches(
    searches: dict[str, PairSearch], ranker: Ranker, ranking: Ranking, metrics: Sequence[str] = METRICS
) -> Metrics:
    return summarize_directions(
        {name: search.evaluate_per_query(ranker, ranking, metrics) for name, search in searches.items()}
    )


def compute_mean_metric(
    searches: dict[str, PairSearch], ranker: Ranker, ranking: Ranking, metric: str
) -> float:
    """One metric over both directions, for selection among candidates."""
    return evaluate_searches(searches, ranker, ranking, [metric])[metric] or 0.0


def _compute_mean(values: np.ndarray) -> float | None:
    return None if np.isnan(values).all() else float(np.nanmean(values))


def _build_model_searches(model: Model, pairs: Pairs, gallery: Pairs | None) -> dict[str, PairSearch]:
    return build_searches(
        pairs, project_pairs(model, pairs), (gallery, project_pairs(model, gallery)) if gallery else None
    )


def evaluate_rankings(model: Model, pairs: Pairs, gallery: Pairs | None = None) -> dict[str, Metrics | None]:
    """Every metric of each ranking; None for one of `RANKINGS` that the model lacks, or without pairs."""
    results: dict[str, Metrics | None] = dict.fromkeys(RANKINGS)
    if len(pairs):
        searches = _build_model_searches(model, pairs, gallery)
        results |= {ranking: evaluate_searches(searches, model.ranker, ranking) for ranking in model.rankings}
    return results


def evaluate_per_query(
    model: Model,
    pairs: Pairs,
    ranking: Ranking = "default",
    gallery: Pairs | None = None,
    metrics: Sequence[str] = METRICS,
) -> dict[str, PerQuery]:
    """By direction and metric: "i2t" has a value for each item, "t2i" one for each text."""
    searches = _build_model_searches(model, pairs, gallery)
    return {
        name: search.evaluate_per_query(model.ranker, ranking, metrics) for name, search in searches.items()
    }


def evaluate_ranking(
    model: Model,
    pairs: Pairs,
    ranking: Ranking = "default",
    gallery: Pairs | None = None,
    metrics: Sequence[str] = METRICS,
) -> Metrics:
    return summarize_directions(evaluate_per_query(model, pairs, ranking, gallery, metrics))


def compute_relevant_fraction(query_labels: np.ndarray, gallery_labels: np.ndarray) -> float | None:
    """The mean fraction of the gallery that is relevant to a labelled query."""
    relevant_counts = _count_relevant_items(query_labels, gallery_labels)
    return float(relevant_counts.mean() / len(gallery_labels)) if len(relevant_counts) else None


def compute_random_map(query_labels: np.ndarray, gallery_labels: np.ndarray) -> float | None:
    """The expected mAP of a random order over the labelled queries, or None without any.

    For the AP of label `i` alone, pass `labels[:, [i]]`.
    """
    relevant_counts = _count_relevant_items(query_labels, gallery_labels)
    if not len(relevant_counts):
        return None
    return float(compute_random_average_precision(relevant_counts, len(gallery_labels)).mean())


def _count_relevant_items(query_labels: np.ndarray, gallery_labels: np.ndarray) -> np.ndarray:
    """[labelled queries] in no particular order."""
    if not query_labels.any() or not len(gallery_labels):
        return np.zeros(0)
    query_sets, query_counts = _count_label_sets(query_labels[query_labels.any(axis=1)])
    gallery_sets, gallery_counts = _count_label_sets(gallery_labels)
    blocks = np.array_split(query_sets, len(query_sets) * len(gallery_sets) // BLOCK_SCORES + 1)
    relevant = np.concatenate([(block @ gallery_sets.T > 0) @ gallery_counts for block in blocks])
    return np.repeat(relevant, query_counts)


def _count_label_sets(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    _, first, counts = np.unique(np.packbits(labels, axis=1), axis=0, return_index=True, return_counts=True)
    return labels[first].astype(np.float32), counts


def get_selection_metric(labels: np.ndarray) -> str:
    """The metric that discriminates between models on items with these labels."""
    fraction = compute_relevant_fraction(labels, labels[labels.any(axis=1)])
    return "recall@10" if fraction is None else "ndcg@10" if fraction > MAX_RELEVANT_FRACTION else "map"


def describe_gallery(pairs: Pairs, gallery: Pairs | None = None) -> dict[str, Any]:
    """The context of the metrics. "chance" is the expected mAP of a random order."""
    items = gallery or pairs
    return {
        "chance": compute_random_map(pairs.labels, items.labels),
        "gallery": len(items),
        "queries": len(pairs),
        "unlabelled": int((~pairs.labels.any(axis=1)).sum()),
        "selected_by": get_selection_metric(pairs.labels),
    }


def compute_selection_score(model: Model, pairs: Pairs) -> tuple[float, float]:
    """The `default` ranking's score on `get_selection_metric`, and its recall@10."""
    metric = get_selection_metric(pairs.labels)
    summary = evaluate_ranking(model, pairs, metrics=(metric, "recall@10"))
    return summary[metric] or 0.0, summary["recall@10"] or 0.0
