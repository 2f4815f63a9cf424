"""Inner products with one stored space, which all signals but keywords are built on."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from xmr.core.encoder_spec import Modality
from xmr.search.ann import compute_row_products, pack_bitmap
from xmr.search.segment import Segment
from xmr.search.signals.base import FeatureColumns, QueryPart, SearchContext, select_top

NO_CANDIDATES = np.empty(0, dtype=np.int64)


@dataclass(frozen=True)
class VectorScorer:
    """An item with several images or texts scores as its best one."""

    space: str  # a key of `Segment.vectors`
    query: np.ndarray
    retrieves: bool = True  # False only rescores the candidates of other signals

    def find_candidates(self, segment: Segment, mask: np.ndarray, depth: int) -> np.ndarray:
        if not self.retrieves or self.space not in segment.vectors:
            return NO_CANDIDATES
        owners = segment.get_owners(self.space)
        row_mask = mask if segment.has_one_row_per_item(self.space) else mask[owners]
        if index := segment.ann_indexes.get(self.space):
            allowed, row_count = None if row_mask.all() else pack_bitmap(row_mask), depth
            while row_count < len(owners) // 4:
                rows = index.find_candidates(self.query, row_count, allowed)
                positions = np.unique(owners[rows])
                if len(positions) >= depth or len(rows) < row_count:
                    return self._select_best(segment, positions, depth)
                row_count *= 4  # a few items with many rows filled the list
        return self._select_best(segment, np.unique(owners[row_mask]), depth)

    def _select_best(self, segment: Segment, positions: np.ndarray, depth: int) -> np.ndarray:
        return np.asarray(positions[select_top(self.score_best_rows(segment, positions), depth)])

    def score_rows(self, segment: Segment, rows: np.ndarray) -> np.ndarray:
        if not len(rows):
            return np.empty(0, dtype=np.float32)
        vectors = segment.vectors[self.space]
        if len(rows) > len(vectors) // 2:
            return np.asarray((vectors @ self.query)[rows])
        return np.asarray(compute_row_products(self.query[None], vectors, rows[None])[0])

    def score_best_rows(self, segment: Segment, positions: np.ndarray) -> np.ndarray:
        rows, counts = list_rows(segment, self.space, positions)
        return reduce_rows(self.score_rows(segment, rows), counts)

    def score_items(self, segment: Segment, positions: np.ndarray) -> FeatureColumns:
        return {"raw": self.score_best_rows(segment, positions)}


def list_rows(segment: Segment, space: str, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The items' rows in `space`, and how many each item has. None stands for one each."""
    if space not in segment.vectors:
        return NO_CANDIDATES, np.zeros(len(positions), dtype=np.int64)
    if segment.has_one_row_per_item(space):
        return positions, None
    starts = segment.get_starts(space)
    counts = starts[positions + 1] - starts[positions]
    return np.repeat(starts[positions] - (np.cumsum(counts) - counts), counts) + np.arange(
        counts.sum()
    ), counts


def reduce_rows(scores: np.ndarray, counts: np.ndarray | None) -> np.ndarray:
    """Each item's highest score, or NaN if it has no rows."""
    if counts is None:
        return scores
    best = np.full(len(counts), np.nan, dtype=np.float32)
    if len(scores):
        best[counts > 0] = np.maximum.reduceat(scores, (np.cumsum(counts) - counts)[counts > 0])
    return best


def create_vector_scorer(
    part: QueryPart, context: SearchContext, owner: Modality, space: str | None, retrieves: bool = True
) -> VectorScorer | None:
    """None unless both the query and some item have a vector in `space`."""
    if space is None or space not in part.spaces or f"{owner}.{space}" not in context.gallery.spaces:
        return None
    return VectorScorer(f"{owner}.{space}", part.spaces[space], retrieves)
