"""What a method may read of the training split. Its size does not grow with the number of items."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.special import logit

from xmr.core.encoder_spec import Modality
from xmr.data.pairs import Pairs
from xmr.model.model import Linear, ModalityProjector, Model, Scaler

VARIANCE_FLOOR = 0.05  # a fraction of the mean variance; without it a rare word would dominate
OUTLIER_DISTANCE = 10.0  # from the median row, in multiples of the 90th percentile of that distance
MAX_NEGATIVE_FRACTION = 0.005  # of the rows; up to this, negative values count as outliers
MIN_CLIP_LIMIT = 8.0  # standard deviations


@dataclass(frozen=True)
class TrainingStatistics:
    label_names: list[str]
    label_vectors: np.ndarray | None  # [labels, any]
    label_sets: np.ndarray  # [sets, labels] bool: distinct, not empty, the most frequent first
    set_counts: np.ndarray  # [sets] items with exactly that set
    sample: Pairs  # of bounded size, in random order, with one text for each item
    aligned: bool

    @property
    def exclusive(self) -> bool:
        """No item has more than one label."""
        return bool(self.label_sets.sum(axis=1).max() == 1)

    @functools.cached_property
    def cooccurrence(self) -> np.ndarray:
        """[labels, labels] the number of items that have both."""
        sets = sparse.csr_array(self.label_sets)
        return (sets.T @ sets.multiply(self.set_counts[:, None])).toarray(order="C")

    @property
    def label_frequencies(self) -> np.ndarray:
        """[labels] the fraction of labelled items that have each, smoothed so that none is 0 or 1."""
        return ((self.cooccurrence.diagonal() + 0.5) / (self.set_counts.sum() + 1)).astype(np.float32)

    @property
    def prior_logits(self) -> np.ndarray:
        """[labels] the logits of a classifier that ignores its input."""
        return np.log(self.label_frequencies) if self.exclusive else logit(self.label_frequencies)

    @functools.cached_property
    def scalers(self) -> dict[Modality, Scaler]:
        return {"image": fit_scaler(self.sample.image), "text": fit_scaler(self.sample.text)}

    def scale_sample(self, modality: Modality) -> np.ndarray:
        return self.scalers[modality](getattr(self.sample, modality))

    def select_labelled(self) -> TrainingStatistics:
        """A copy whose sample has only labelled pairs, with the same scalers."""
        labelled = replace(self, sample=self.sample.take(np.flatnonzero(self.sample.labels.any(axis=1))))
        vars(labelled)["scalers"] = self.scalers
        return labelled

    def build_linear_model(self, image: Linear, text: Linear) -> Model:
        """A model whose embeddings are these projections of the scaled features."""
        return Model(
            label_names=self.label_names,
            image=ModalityProjector(scaler=self.scalers["image"], tower=[image]),
            text=ModalityProjector(scaler=self.scalers["text"], tower=[text]),
        )


def fit_scaler(features: np.ndarray) -> Scaler:
    """Standardizes by the moments of the inlier rows, and clips outputs to the range of those rows."""
    max_negative_rows = min(math.ceil(MAX_NEGATIVE_FRACTION * len(features)), len(features) // 10)
    root = bool((features.min(axis=1) < 0).sum() <= max_negative_rows)
    values = _drop_outliers(np.sqrt(features.clip(min=0)) if root else features)
    mean, variance = values.mean(axis=0), values.var(axis=0, dtype=np.float64)
    scale = np.sqrt(variance + (VARIANCE_FLOOR * variance.mean() or 1)).astype(np.float32)
    limit = float((np.maximum(values.max(axis=0) - mean, mean - values.min(axis=0)) / scale).max())
    return Scaler(root=root, mean=mean, scale=scale, limit=max(limit, MIN_CLIP_LIMIT))


def fit_clipper(features: np.ndarray) -> Scaler:
    """The identity up to twice the largest inlier magnitude, for `standardize=false`."""
    ones = np.ones(features.shape[1], dtype=np.float32)
    limit = 2 * float(np.abs(_drop_outliers(features)).max()) or 1.0
    return Scaler(root=False, mean=0 * ones, scale=ones, limit=limit)


def _drop_outliers(rows: np.ndarray) -> np.ndarray:
    """Whole rows, since in sparse features every non-zero value is extreme within its own column."""
    offsets = rows - np.median(rows[:501], axis=0)
    distances = np.sqrt(np.einsum("ij,ij->i", offsets, offsets, dtype=np.float64))
    nonzero = distances[distances > 0]
    if not len(nonzero):
        return rows
    return rows[distances <= OUTLIER_DISTANCE * np.quantile(nonzero, 0.9, method="lower")]
