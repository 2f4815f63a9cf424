"""Combines the signals' scores into one, and that into a probability of relevance."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from pydantic import BaseModel, ConfigDict
from scipy.special import expit

from xmr.core.encoder_spec import Modality
from xmr.search.signals import LABEL_SIGNALS, SIGNALS
from xmr.search.signals.base import FeatureColumns, QueryAdapter, QueryPart, Scorer, SearchContext

BALANCED_FOCUS = 0.5
MIN_DEVIATION = 1e-4

# By the query's modality. The fit starts from these and is regularized towards them.
PRIOR_WEIGHTS: dict[Modality, dict[str, float]] = {
    "text": {
        "image": 0.5,
        "text": 0.25,
        "retrieval": 0.4,
        "embedding": 0.1,
        "labels": 0.2,
        "labels.raw": 2.0,
        "keywords.bm25": 1.5,
        "keywords.words": 1.5,
        "keywords.variants": 1.0,
        "keywords.all_words": 0.0,
        "keywords.idf_sum": 1.5,
        "keywords.numbers": 0.5,
        "keywords.bigrams": 0.5,
        "keywords.code": 2.0,
        "keywords.id": 100.0,
        "examples.score": 0.0,
    },
    # Without judged queries, the pretrained encoders' summed cosines: training must not make them worse.
    "image": {
        "image.raw": 12.0,
        "text.raw": 12.0,
        "embedding": 0.0,
        "labels.raw": 0.0,
        "examples.score": 0.0,
    },
}


class Calibration(BaseModel):
    """A logistic regression from feature columns to the probability that an item is relevant."""

    weights: dict[str, float]
    bias: float
    threshold: float = 0.0  # `has_match` is whether the first result's relevance reaches it

    def predict(self, columns: FeatureColumns) -> np.ndarray:
        return np.asarray(expit(compute_weighted_sum(columns, self.weights) + self.bias))


class SearchSettings(BaseModel):
    """What is fitted for search. A model stores it as `Model.search`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    weights: dict[Modality, dict[str, float]] = PRIOR_WEIGHTS
    calibrations: dict[str, Calibration] = {}  # by "MODALITY.TARGET"
    adapters: dict[Modality, QueryAdapter] = {}

    def get_calibration(self, modality: Modality, target: str) -> Calibration:
        """Without a fitted one, relevance is 0.5 at three standard deviations above the mean score."""
        if fitted := self.calibrations.get(f"{modality}.{target}"):
            return fitted
        weights = {"image": 0.5, "text": 0.5, "keywords.all_words": 3.0} if target == "all" else {target: 1.0}
        return Calibration(weights=weights, bias=-3)


class PartScorer:
    """The signals that apply to one part of a query."""

    def __init__(self, part: QueryPart, context: SearchContext, names: tuple[str, ...] = tuple(SIGNALS)):
        self.part, self.gallery = part, context.gallery
        created = ((name, SIGNALS[name](part, context)) for name in names)
        self.scorers: dict[str, Scorer] = {name: scorer for name, scorer in created if scorer}

    def compute_columns(self, indexes: np.ndarray) -> FeatureColumns:
        """`SIGNAL` holds a `raw` score standardized over the collection, and `SIGNAL.NAME` all others."""
        sample = self.gallery.reference_sample
        indexes = np.concatenate([sample, indexes])
        columns: FeatureColumns = {}
        for segment, selected, positions in self.gallery.split_indexes(indexes):
            for signal, scorer in self.scorers.items():
                for name, values in scorer.score_items(segment, positions).items():
                    if (key := f"{signal}.{name}") not in columns:
                        columns[key] = np.empty(len(indexes), dtype=np.float32)
                    columns[key][selected] = values
        raw = {key.removesuffix(".raw"): values for key, values in columns.items() if key.endswith(".raw")}
        if raw:
            standardized, filled = _standardize(np.array(list(raw.values())), len(sample))
            columns |= dict(zip(raw, standardized, strict=True))
            columns |= {f"{signal}.raw": values for signal, values in zip(raw, filled, strict=True)}
        return {name: values[len(sample) :] for name, values in columns.items()}


def _standardize(scores: np.ndarray, sample_count: int) -> tuple[np.ndarray, np.ndarray]:
    """[signals, items] the z-scores against the first `sample_count` items, and `scores` without NaN.

    An item that lacks a signal, such as one without an image, gets the mean of its other z-scores.
    """
    missing = np.isnan(scores)
    present = ~missing[:, :sample_count]
    counts = present.sum(axis=1, keepdims=True, dtype=np.float32)
    sample = np.where(present, scores[:, :sample_count], 0)
    mean = sample.sum(axis=1, keepdims=True) / counts.clip(min=1)
    deviation = np.sqrt((np.square(sample - mean) * present).sum(axis=1, keepdims=True) / counts.clip(min=1))
    # A signal that is constant on the sample has no scale to standardize by.
    deviation[deviation < MIN_DEVIATION] = 1
    standardized = (scores - mean) / deviation
    if not missing.any():
        return standardized, scores
    others = np.nansum(standardized, axis=0) / (~missing).sum(axis=0, dtype=np.float32).clip(min=1)
    standardized = np.where(missing, others, standardized)
    return standardized, mean + standardized * deviation


def compute_weighted_sum(columns: FeatureColumns, weights: Mapping[str, float]) -> np.ndarray:
    total = np.zeros(len(next(iter(columns.values()))), dtype=np.float32)
    for name, weight in weights.items():
        if weight and name in columns:
            total += np.float32(weight) * columns[name]
    return total


def apply_focus(
    weights: Mapping[str, float], signals: Mapping[str, object], focus: float | None
) -> dict[str, float]:
    """At 0 only the label signals count, at `BALANCED_FOCUS` the fitted weights, and at 1 only the others."""
    if focus is None or not any(name in signals for name in LABEL_SIGNALS):
        return dict(weights)
    other_scale, label_scale = min(focus / BALANCED_FOCUS, 1), min((1 - focus) / (1 - BALANCED_FOCUS), 1)
    scaled = {
        name: w * (label_scale if name.partition(".")[0] in LABEL_SIGNALS else other_scale)
        for name, w in weights.items()
    }
    # The fit may give the label signals no weight, and a low focus must still rank by them.
    return scaled | {name: scaled.get(name, 0) + (1 - other_scale) for name in LABEL_SIGNALS}
