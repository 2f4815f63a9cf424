"""Selects the `default` ranking: the best order by labels that keeps nearly all of `item`'s recall.

Recall falls as a gallery grows, so for recall the validation queries search training items too.
The order by labels is scored on validation items alone, since the model has seen the training labels.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from xmr.core.metrics import SortedScores
from xmr.data.pairs import Pairs
from xmr.methods.configs import RankingConfig
from xmr.methods.statistics import TrainingStatistics
from xmr.model import pair_metrics
from xmr.model.model import Model, Vectors
from xmr.model.ranking import BALANCED_FOCUS, Ranker
from xmr.training.rankings.selection import select_candidate

SPACES = ("labels", "item")
CANDIDATE_COUNT = 40  # from each space; it approximates the top 10 of any blend


@dataclass(frozen=True)
class CandidateLists:
    """The likely results of each query of both directions."""

    similarities: dict[str, np.ndarray]  # [queries, candidates]
    partners: np.ndarray  # [queries, candidates] bool

    def compute_recall(self, scores: np.ndarray) -> float:
        return float(SortedScores(scores, self.partners).compute_recall(self.partners.nonzero(), 10).mean())


def select_ranker(
    model: Model, config: RankingConfig, statistics: TrainingStatistics, validation: Pairs
) -> Ranker:
    vectors = pair_metrics.project_pairs(model, validation)
    distractors = statistics.sample.take(
        np.arange(min(len(statistics.sample), config.recall_gallery_size - len(validation)))
    )
    image, text = map(Vectors.join, zip(vectors, pair_metrics.project_pairs(model, distractors), strict=True))
    candidates = _find_candidates(
        pair_metrics.build_searches(
            validation, vectors, (Pairs.join([validation, distractors]), (image, text))
        )
    )
    item_recall = candidates.compute_recall(candidates.similarities["item"])
    item_std = max(float((image.spaces["item"][:500] @ text.spaces["item"][:500].T).std()), 1e-3)

    def build_ranker(tau: float, weight: float, focus: float = BALANCED_FOCUS) -> Ranker:
        return Ranker(
            spaces=SPACES,
            default_focus=focus,
            slope=config.focus_slope / item_std,
            weight=weight,
            tau=tau * item_std,
        )

    if item_recall < config.min_item_recall:
        return build_ranker(config.focus_taus[0], weight=config.fallback_focus_weight, focus=0)

    def has_enough_recall(candidate: Ranker) -> bool:
        return (
            candidates.compute_recall(candidate.score(candidates.similarities))
            >= config.min_recall_fraction * item_recall
        )

    def find_min_weight(tau: float) -> Ranker:
        """A weight above the minimum for recall only lowers mAP."""
        return next(
            filter(has_enough_recall, (build_ranker(tau, weight) for weight in config.focus_weights)),
            build_ranker(tau, config.focus_weights[-1]),
        )

    searches = pair_metrics.build_searches(validation, vectors)
    metric = pair_metrics.get_selection_metric(validation.labels)

    def compute_error(candidate: Ranker) -> float:
        return 1 - pair_metrics.compute_mean_metric(searches, candidate, "default", metric)

    rankers = [find_min_weight(tau) for tau in config.focus_taus]
    return select_candidate(
        list(filter(has_enough_recall, rankers)) or rankers[-1:], compute_error, len(validation), config
    )


def _find_candidates(searches: dict[str, pair_metrics.PairSearch]) -> CandidateLists:
    parts = []
    for search in searches.values():
        similarities = search.compute_similarities(SPACES, slice(None))
        labels, item = similarities["labels"], similarities["item"]
        size = min(CANDIDATE_COUNT, item.shape[1] // 2)
        by_item = np.argpartition(-item, size)[:, :size]
        remaining = -labels
        np.put_along_axis(remaining, by_item, np.inf, axis=1)
        columns = np.hstack([by_item, np.argpartition(remaining, size)[:, :size]])
        partners = (search.query_texts @ search.text_items).astype(bool).toarray()
        parts.append([np.take_along_axis(matrix, columns, axis=1) for matrix in (labels, item, partners)])
    labels, item, partners = map(np.vstack, zip(*parts, strict=True))
    return CandidateLists({"labels": labels, "item": item}, partners)
