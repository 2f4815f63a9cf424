"""Learns from example queries, such as shoppers' photos, which items similar queries are after.

1. Whitening by the within-item covariance of the examples removes what varies among queries for one item,
   such as lighting and background.
2. Kernel ridge regression maps a whitened query to one score per item.
3. Least squares expresses those scores as an inner product with the items' own features, so the model needs
   no item ids and applies to any version of the collection.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import scipy.linalg
from scipy import sparse

from xmr.model.model import Kernel, Linear, compute_kernel_matrix, normalize_rows
from xmr.search.segment import Segment
from xmr.search.signals.base import QueryAdapter
from xmr.search.spaces import FEATURES
from xmr.training.search.candidates import TrainingQuery
from xmr.training.search.settings import SearchFitConfig

ITEM_RIDGE = 1e-4  # item vectors have unit length


class AdapterFitter:
    def __init__(self, segment: Segment, space: str, config: SearchFitConfig) -> None:
        self.config, self.item_count = config, len(segment)
        rows = segment.vectors[space].astype(np.float64)
        gram = rows.T @ rows + ITEM_RIDGE * np.eye(rows.shape[1])
        owners = segment.get_owners(space)
        membership = sparse.csr_array(
            (np.ones(len(rows)), (owners, np.arange(len(rows)))), (len(segment), len(rows))
        )
        # [items, width] row i has an inner product near 1 with item i, and near 0 with the others.
        self.item_duals = scipy.linalg.solve(gram, (membership @ rows).T, assume_a="pos").T

    def fit(self, queries: Sequence[TrainingQuery]) -> QueryAdapter:
        """Each of `queries` has a relevant item."""
        queries = queries[: self.config.adapter_landmarks]
        features = np.array([query.part.spaces[FEATURES] for query in queries], dtype=np.float64)
        best_items = np.array([query.relevant[query.gains.argmax()] for query in queries])
        whitening = _fit_whitening(features, best_items, self.config.adapter_shrinkage)
        whitened = whitening(features)
        landmarks = normalize_rows(whitened).T
        system = compute_kernel_matrix(whitened, landmarks, self.config.adapter_sharpness)
        system[np.diag_indices_from(system)] += self.config.adapter_ridge
        targets = np.array(
            [query.gains / query.gains.max() @ self.item_duals[query.relevant] for query in queries]
        )
        output = Linear.from_arrays(scipy.linalg.solve(system, targets, assume_a="pos"))
        sharpness = self.config.adapter_sharpness
        kernel = Kernel(
            landmarks=np.ascontiguousarray(landmarks, np.float32), sharpness=sharpness, output=output
        )
        return QueryAdapter(whitening=whitening, kernel=kernel)


def _fit_whitening(features: np.ndarray, classes: np.ndarray, shrinkage: float) -> Linear:
    _, classes, counts = np.unique(classes, return_inverse=True, return_counts=True)
    sums = np.zeros((len(counts), features.shape[1]))
    np.add.at(sums, classes, features)
    residuals = features - (sums / counts[:, None])[classes]
    variances, axes = np.linalg.eigh(residuals.T @ residuals)
    variances = variances.clip(min=0) / (variances.mean() or 1)
    weight = axes / np.sqrt(variances + shrinkage)
    return Linear.from_arrays(weight, -features.mean(axis=0) @ weight)
