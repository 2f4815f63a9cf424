"""The expected number of labels that an item shares with the query."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from xmr.search.segment import ITEM_LABELS, Segment
from xmr.search.signals.base import FeatureColumns, QueryPart, Scorer, SearchContext
from xmr.search.signals.vectors import VectorScorer
from xmr.search.spaces import PROBABILITIES


@dataclass(frozen=True)
class LabelScorer:
    part: QueryPart

    def find_candidates(self, segment: Segment, mask: np.ndarray, depth: int) -> np.ndarray:
        # Many items have equal labels, so the candidates are those whose images show the labels best.
        return VectorScorer("image.labels", self.part.spaces["labels"]).find_candidates(segment, mask, depth)

    def score_items(self, segment: Segment, positions: np.ndarray) -> FeatureColumns:
        return VectorScorer(ITEM_LABELS, self.part.spaces[PROBABILITIES]).score_items(segment, positions)


def create_scorer(part: QueryPart, context: SearchContext) -> Scorer | None:
    return LabelScorer(part) if PROBABILITIES in part.spaces else None
