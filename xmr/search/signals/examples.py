"""The relevance that judged queries predict for queries like them. See `training.search.adapter`."""

from __future__ import annotations

import numpy as np

from xmr.search.segment import Segment
from xmr.search.signals.base import FeatureColumns, QueryPart, Scorer, SearchContext
from xmr.search.signals.vectors import VectorScorer
from xmr.search.spaces import FEATURES


class ExampleScorer(VectorScorer):
    def score_items(self, segment: Segment, positions: np.ndarray) -> FeatureColumns:
        # Not standardized: for a query unlike all examples every score is near 0, and other signals decide.
        return {"score": np.nan_to_num(self.score_best_rows(segment, positions))}


def create_scorer(part: QueryPart, context: SearchContext) -> Scorer | None:
    space = f"{part.modality}.{FEATURES}"
    if part.modality not in context.adapters or space not in context.gallery.spaces:
        return None
    return ExampleScorer(space, context.adapters[part.modality](part.spaces[FEATURES][None])[0])
