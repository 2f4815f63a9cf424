"""The `labels` space: vectors whose inner product is the probability that two items share a label.

The inner product of label probabilities counts shared labels as if they were independent. But labels occur
in sets, and one shared label makes an item relevant. So the probabilities become a distribution `a` over the
training split's label sets, and the score is a' R b, where R says which sets intersect. A factorization of R
turns that into an inner product.
"""

from __future__ import annotations

import functools

import numpy as np

from xmr.data.pairs import Pairs
from xmr.methods.configs import RankingConfig
from xmr.methods.statistics import TrainingStatistics
from xmr.model import pair_metrics
from xmr.model.model import LabelSets, Linear, Model, Vectors, compute_log_odds
from xmr.model.ranking import Ranker
from xmr.training.rankings.selection import select_candidate

SetSettings = tuple[float, float] | None  # the sharpness and the prior discount; None for no sets


def add_label_sets(
    model: Model, config: RankingConfig, statistics: TrainingStatistics, validation: Pairs
) -> Model:
    """Keeps the plain probabilities where they rank `validation` better."""
    assert model.image.head and model.text.head
    sets, counts = _get_frequent_sets(statistics, config.ranking_sets)
    if len(sets) > 2 * config.ranking_sets:
        return model
    metric = pair_metrics.get_selection_metric(validation.labels)
    probabilities = [vectors.spaces["labels"] for vectors in pair_metrics.project_pairs(model, validation)]
    # Independent labels give a large set a low prior, although each of `sets` is known to occur.
    prior = sets @ compute_log_odds(statistics.label_frequencies)
    width = sets.shape[1] + config.ranking_extra_width
    get_factors = functools.cache(functools.partial(factorize_overlap, sets, counts, width))

    def build_components(settings: SetSettings, overlap_weight: float) -> list[LabelSets | None]:
        if settings is None:
            return [None, None]
        sharpness, discount = settings
        logits = Linear(weight=sharpness * sets.T.copy(), bias=-sharpness * discount * prior)
        return [LabelSets(logits=logits, vectors=vectors) for vectors in get_factors(overlap_weight)]

    @functools.cache
    def compute_error(settings: SetSettings, overlap_weight: float) -> float:
        image, text = (
            Vectors({"labels": component(rows) if component else rows})
            for component, rows in zip(build_components(settings, overlap_weight), probabilities, strict=True)
        )
        searches = pair_metrics.build_searches(validation, (image, text))
        return 1 - pair_metrics.compute_mean_metric(searches, Ranker(), "labels", metric)

    # mAP ignores how much two sets overlap, so take the largest overlap weight that costs almost no mAP.
    weights = config.overlap_weights if metric == "map" else (1.0,)
    candidates = [*(config.set_scalings[::-1] if statistics.exclusive else config.set_scalings), None]
    settings = select_candidate(
        candidates, lambda settings: compute_error(settings, weights[-1]), len(validation), config
    )
    max_error = compute_error(settings, weights[-1]) + config.overlap_tolerance
    image, text = build_components(
        settings, next(w for w in weights if compute_error(settings, w) <= max_error)
    )
    return model.replace(
        image=model.image.replace(head=model.image.head.replace(sets=image)),
        text=model.text.replace(head=model.text.head.replace(sets=text)),
    )


def _get_frequent_sets(statistics: TrainingStatistics, max_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The most frequent sets with their counts, and a singleton for each label that is in none of them."""
    sets, counts = statistics.label_sets[:max_count], statistics.set_counts[:max_count]
    missing = np.flatnonzero(~sets.any(axis=0))
    sets = np.vstack([sets, missing[:, None] == np.arange(sets.shape[1])])
    return sets.astype(np.float32), np.concatenate([counts, np.ones(len(missing))], dtype=np.float32)


def factorize_overlap(
    sets: np.ndarray, counts: np.ndarray, width: int, overlap_weight: float
) -> tuple[np.ndarray, np.ndarray]:
    """A and B [sets, width] with A B' close to R, most accurately for frequent sets:

        R = (1 - overlap_weight) * [the sets intersect] + overlap_weight * their Jaccard overlap

    R has negative eigenvalues, so B is A with some columns negated. Within one modality the inner product is
    then a different, positive semi-definite similarity of label sets.
    """
    shared, sizes = sets @ sets.T, sets.sum(axis=1)
    target = (1 - overlap_weight) * (shared > 0) + overlap_weight * shared / (sizes[:, None] + sizes - shared)
    weights = counts[:, None] ** 0.25
    values, vectors = np.linalg.eigh((weights * target * weights.T).astype(np.float32))
    largest = np.argsort(-np.abs(values))[:width]
    factor = np.ascontiguousarray(vectors[:, largest] * np.sqrt(np.abs(values[largest])) / weights)
    return factor, factor * np.sign(values[largest])
