"""From a query's scorer to its ordered results.

Results come in tiers of fixed sizes, each ranked among the items that earlier tiers left. So the order does
not depend on `k` or `offset`, and pages neither repeat nor skip an item, also with approximate indexes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xmr.search.ann import SERVED_DEPTH
from xmr.search.gallery import Gallery
from xmr.search.scoring import QueryScorer
from xmr.search.signals.base import Scorer

TIER_SIZES = (SERVED_DEPTH, 1000, 10_000)  # then all remaining items
MAX_EXACT_ITEMS = 5000  # a filter that passes no more than these is searched exactly


class RankedItems(NamedTuple):
    indexes: np.ndarray  # in the gallery
    scores: np.ndarray
    relevances: np.ndarray

    def take(self, selected: np.ndarray | slice) -> RankedItems:
        return RankedItems(*(column[selected] for column in self))

    @staticmethod
    def concatenate(tiers: list[RankedItems]) -> RankedItems:
        empty = RankedItems(np.empty(0, dtype=np.int64), np.empty(0), np.empty(0))
        return RankedItems(*map(np.concatenate, zip(empty, *tiers, strict=True)))


def find_candidates(scorers: list[Scorer], gallery: Gallery, mask: np.ndarray, depth: int) -> np.ndarray:
    """The union of the scorers' candidates in `mask`, as ascending indexes. A small segment gives all."""
    found = []
    for view, offset in zip(gallery.views, gallery.offsets, strict=False):
        segment, allowed = view.segment, mask[offset : offset + len(view.segment)]
        if segment.ann_indexes and np.count_nonzero(allowed) > max(MAX_EXACT_ITEMS, depth):
            positions = np.unique(
                np.concatenate([s.find_candidates(segment, allowed, depth) for s in scorers])
            )
            if len(positions) >= depth:
                found.append(offset + positions)
                continue
        found.append(offset + np.flatnonzero(allowed))
    return np.concatenate(found)


def rank_tiers(
    scorer: QueryScorer, gallery: Gallery, mask: np.ndarray, groups: np.ndarray | None = None
) -> Iterator[RankedItems]:
    """The items in `mask`, best first. With `groups` [gallery size], only the best item of each group."""
    remaining, max_relevance = mask.copy(), 1.0
    candidates, scores = np.empty(0, dtype=np.int64), np.empty(0, dtype=np.float32)
    for size in (*TIER_SIZES, gallery.size):
        if not remaining.any():
            return
        # Earlier candidates stay, since a score can depend on the best match.
        extended = find_candidates(scorer.scorers, gallery, remaining, scorer.oversampling * size)
        if len(candidates):
            extended = np.union1d(candidates, extended)
        if len(extended) > len(candidates):
            candidates, scores = extended, scorer.score_items(extended)
        eligible = np.flatnonzero(remaining[candidates] & ~np.isnan(scores))
        top = eligible[_sort_top(scores[eligible], candidates[eligible], size, gallery)]
        if not len(top):
            return
        if groups is not None:
            top = top[np.sort(np.unique(groups[candidates[top]], return_index=True)[1])]
        indexes = candidates[top]
        # A result is at least as relevant as any after it, so that `min_relevance` cuts the list once.
        relevances = np.maximum.accumulate(scorer.compute_relevance(indexes)[::-1])[::-1].clip(
            max=max_relevance
        )
        yield RankedItems(indexes, scores[top], relevances)
        max_relevance = relevances[-1]
        remaining[indexes if groups is None else np.isin(groups, groups[indexes])] = False


def _sort_top(scores: np.ndarray, indexes: np.ndarray, count: int, gallery: Gallery) -> np.ndarray:
    """The order of the `count` highest scores. Ids break ties."""
    top = np.arange(len(scores))
    if len(scores) > count:
        top = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    top = top[np.argsort(-scores[top])]
    if (np.diff(scores[top]) == 0).any():
        ids = np.empty(len(top), dtype=object)
        for segment, selected, positions in gallery.split_indexes(indexes[top]):
            ids[selected] = segment.get_ids(positions)
        keys = pa.table({"score": scores[top], "id": pa.array(ids, pa.string())})
        top = top[pc.sort_indices(keys, [("score", "descending"), ("id", "ascending")]).to_numpy()]
    return top[:count]
