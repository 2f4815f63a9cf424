"""Fits `relevance` and the threshold of `has_match`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from xmr.search.fusion import Calibration
from xmr.training.search.candidates import CUTOFF, CandidateList
from xmr.training.search.settings import SearchFitConfig

PENALTY = 10.0  # on the weights of standardized columns
MIN_EXAMPLES = 20  # of relevant and of irrelevant results


def fit_calibration(
    lists: Sequence[CandidateList], ranking: Mapping[str, float], names: list[str], config: SearchFitConfig
) -> Calibration | None:
    """Logistic regression on the columns `names`, over the results that `ranking` would show."""
    orders = [each.rank(ranking) for each in lists]
    shown = [np.concatenate([order[:CUTOFF], order[CUTOFF::CUTOFF]]) for order in orders]
    matrix = np.concatenate([each.build_matrix(names)[rows] for each, rows in zip(lists, shown, strict=True)])
    is_relevant = np.concatenate([each.gains[rows] > 0 for each, rows in zip(lists, shown, strict=True)])
    if min(is_relevant.sum(), (~is_relevant).sum()) < MIN_EXAMPLES:
        return None
    weights, bias = _fit_logistic(matrix, is_relevant)
    calibration = Calibration(weights=dict(zip(names, weights.tolist(), strict=True)), bias=bias)
    # A first result's relevance is the highest of its page.
    tops = np.array(
        [calibration.predict(each.columns)[o[:CUTOFF]].max() for each, o in zip(lists, orders, strict=True)]
    )
    is_answerable = np.array([each.ideal_dcg > 0 for each in lists])
    if not is_answerable.all():
        rejecting = np.quantile(tops[~is_answerable], config.rejected_fraction)
        calibration.threshold = float(
            min(rejecting, np.quantile(tops[is_answerable], config.max_missed_fraction))
        )
    return calibration


def _fit_logistic(matrix: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, float]:
    """With non-negative weights, so that relevance follows the ranking."""
    mean, scale = matrix.mean(axis=0), matrix.std(axis=0).clip(min=1e-3)
    inputs = np.hstack([(matrix - mean) / scale, np.ones((len(matrix), 1))])
    penalties = np.append(np.full(matrix.shape[1], PENALTY), 0)

    def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = inputs @ weights
        loss = np.logaddexp(0, logits).sum() - targets @ logits + penalties @ weights**2 / 2
        return loss, (expit(logits) - targets) @ inputs + penalties * weights

    bounds = [(0, None)] * matrix.shape[1] + [(None, None)]
    fitted = minimize(compute_loss, np.zeros(len(penalties)), jac=True, method="L-BFGS-B", bounds=bounds).x
    return fitted[:-1] / scale, float(fitted[-1] - fitted[:-1] @ (mean / scale))
