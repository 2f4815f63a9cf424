"""The test items that the report's curves and galleries use: a bounded number, so that it is quick."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from xmr.data.pairs import Pairs
from xmr.model import pair_metrics
from xmr.model.model import Model
from xmr.model.pair_metrics import PairSearch, Projection, Ranking

MAX_ITEMS = 1000
MAX_TEXTS = 2500


def sample_pairs(pairs: Pairs) -> Pairs:
    """A seeded sample. Its order is random too, so a stable sort breaks ties fairly."""
    order = np.random.default_rng(0).permutation(len(pairs))[:MAX_ITEMS]
    item_count = np.count_nonzero(np.cumsum(pairs.text_counts[order]) <= MAX_TEXTS)
    return pairs.take(order[: max(item_count, 2)])


@dataclass(frozen=True)
class ReportSample:
    """Items that one model searches among themselves."""

    model: Model
    pairs: Pairs
    vectors: Projection
    searches: dict[str, PairSearch]  # by direction

    @classmethod
    def of(cls, model: Model, pairs: Pairs) -> ReportSample:
        vectors = pair_metrics.project_pairs(model, pairs)
        return cls(model, pairs, vectors, pair_metrics.build_searches(pairs, vectors))

    def compute_scores(self, direction: str, ranking: Ranking = "default") -> np.ndarray:
        return self.searches[direction].compute_scores(self.model.ranker, ranking, slice(None))

    def evaluate_per_query(self, ranking: Ranking, *metrics: str) -> dict[str, pair_metrics.PerQuery]:
        return {
            name: one.evaluate_per_query(self.model.ranker, ranking, metrics)
            for name, one in self.searches.items()
        }

    def compute_relevance(self, direction: str) -> np.ndarray:
        """[queries, items] bool"""
        search = self.searches[direction]
        return search.query_labels.astype(np.float32) @ search.gallery_labels.T.astype(np.float32) > 0
