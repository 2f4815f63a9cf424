"""Queries with known relevant items, and their candidates as feature matrices."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from xmr.search.fusion import compute_weighted_sum
from xmr.search.signals.base import FeatureColumns, QueryPart, select_top

CUTOFF = 10
_DISCOUNTS = 1 / np.log2(np.arange(CUTOFF) + 2)


@dataclass(frozen=True)
class TrainingQuery:
    part: QueryPart
    relevant: np.ndarray  # gallery indexes; empty if no item is relevant
    gains: np.ndarray  # of those
    source: int | None = None  # the item that an image query was taken from, which is not a result


@dataclass(frozen=True)
class CandidateList:
    columns: FeatureColumns
    gains: np.ndarray
    indexes: np.ndarray
    ideal_dcg: float

    @classmethod
    def select(
        cls, query: TrainingQuery, columns: FeatureColumns, weights: Mapping[str, float], count: int
    ) -> CandidateList:
        """`columns` cover the gallery. Keeps the top `count` under `weights`, and each signal's own best."""
        scores = compute_weighted_sum(columns, weights)
        tops = [
            select_top(values, CUTOFF) for name, values in columns.items() if name in weights and values.any()
        ]
        indexes = np.unique(np.concatenate([select_top(scores, count), *tops]))
        indexes = indexes[indexes != query.source]
        gains = np.zeros(len(scores), dtype=np.float32)
        gains[query.relevant] = query.gains
        selected = {name: values[indexes] for name, values in columns.items()}
        return cls(selected, gains[indexes], indexes, compute_dcg(np.sort(query.gains)[::-1]))

    def rank(self, weights: Mapping[str, float]) -> np.ndarray:
        return np.argsort(-compute_weighted_sum(self.columns, weights), kind="stable")

    def compute_ndcg(self, weights: Mapping[str, float]) -> float:
        return compute_dcg(self.gains[self.rank(weights)]) / self.ideal_dcg

    def build_matrix(self, names: list[str]) -> np.ndarray:
        """[candidates, names], with zeros for a column that this query lacks."""
        zeros = np.zeros(len(self.gains))
        return np.stack([self.columns.get(name, zeros) for name in names], axis=1).astype(np.float64)


def compute_dcg(gains: np.ndarray) -> float:
    """Of the first `CUTOFF` gains, in rank order."""
    return float(gains[:CUTOFF] @ _DISCOUNTS[: len(gains)])
