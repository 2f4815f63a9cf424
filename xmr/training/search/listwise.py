"""A linear ranker, fitted with ListNet's top-one loss (Cao et al., ICML 2007)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.optimize import minimize

from xmr.training.search.candidates import CandidateList

# How far a weight may move, relative to the others. These columns span a small range, so theirs are large.
WEIGHT_SCALES = {"image.raw": 20.0, "text.raw": 20.0, "examples.score": 50.0}


def fit_weights(
    lists: Sequence[CandidateList], prior: Mapping[str, float], penalty: float
) -> dict[str, float]:
    """Minimizes the queries' summed CE(gains / sum(gains), softmax(X w)), plus
    penalty / 2 * |(w - prior) / scale|^2.

    Weights are non-negative: more evidence of any kind must never lower an item's rank.
    """
    lists = [each for each in lists if each.gains.any()]
    if not lists:
        return dict(prior)
    names, start = list(prior), np.array(list(prior.values()))
    matrix = np.concatenate([each.build_matrix(names) for each in lists])
    targets = np.concatenate([each.gains / each.gains.sum() for each in lists])
    sizes = np.array([len(each.gains) for each in lists])
    starts = np.cumsum(sizes) - sizes
    penalties = penalty / np.array([WEIGHT_SCALES.get(name, 1.0) for name in names]) ** 2

    def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        scores = matrix @ weights
        log_probabilities = scores - np.repeat(np.logaddexp.reduceat(scores, starts), sizes)
        shift = weights - start
        loss = -targets @ log_probabilities + penalties @ shift**2 / 2
        return loss, (np.exp(log_probabilities) - targets) @ matrix + penalties * shift

    result = minimize(compute_loss, start, jac=True, method="L-BFGS-B", bounds=[(0, None)] * len(names))
    return dict(zip(names, result.x.round(4).tolist(), strict=True))
