"""JFSSL: joint feature selection and subspace learning (Wang et al., TPAMI 2016). Reconstructed.

    sum over modalities of (|X U - Y|^2 / n + sparsity * |U|_2,1) + graph * trace(F' L F) / n

F stacks both modalities' X U. L is the Laplacian of a graph that joins nearest neighbours within a modality,
and items across modalities by the cosine of their labels. Y is centred, since the features are.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from xmr.methods.configs import (
    PLAIN_CLOSED_FORM,
    ClosedFormConfig,
    PositiveGrid,
    Size,
    Weight,
    make_log_range,
)
from xmr.methods.registry import MethodSpec
from xmr.methods.statistics import TrainingStatistics
from xmr.model.model import Linear, Model, normalize_rows


class JFSSLConfig(ClosedFormConfig):
    sparsities: PositiveGrid = (0.003, 0.01, 0.03)
    graph: Weight = 0.1
    neighbours: Size = 5
    iterations: Size = 6


BLOCK_ROWS = 1024  # of the neighbour search


def compute_neighbour_penalty(rows: np.ndarray, neighbour_count: int) -> np.ndarray:
    """X' L X in one modality: the sum of (x_i - x_j)(x_i - x_j)' / neighbour_count over neighbours j."""
    unit, count = normalize_rows(rows), min(neighbour_count, len(rows) - 1)
    penalty = np.zeros((rows.shape[1],) * 2)
    for start in range(0, len(rows), BLOCK_ROWS):
        block = slice(start, start + BLOCK_ROWS)
        # Each row is among its own nearest count + 1, and adds 0.
        for neighbours in np.argpartition(-unit[block] @ unit.T, count)[:, : count + 1].T:
            differences = rows[block] - rows[neighbours]
            penalty += differences.T @ differences
    return penalty / max(count, 1)


def solve_projections(
    config: JFSSLConfig, features: Sequence[np.ndarray], labels: np.ndarray
) -> Iterator[list[np.ndarray]]:
    """Both modalities' U [features, labels] for each sparsity, by iteratively reweighted least squares."""
    count, unit_labels = len(labels), normalize_rows(labels.astype(np.float32))
    # The cross-modal edges are `unit_labels @ unit_labels.T` at a mean degree of 1, and are never formed.
    degrees = unit_labels @ unit_labels.sum(axis=0)
    factors = [rows.T @ unit_labels / (degrees.mean() * count) ** 0.5 for rows in features]
    row_weights = 1 + config.graph * degrees[:, None] / degrees.mean()
    systems = [
        (rows.T @ (row_weights * rows) + config.graph * compute_neighbour_penalty(rows, config.neighbours))
        / count
        for rows in features
    ]
    targets = [rows.T @ (labels - labels.mean(axis=0)) / count for rows in features]
    for sparsity in config.sparsities:
        weights = [np.zeros_like(target) for target in targets]
        for iteration, (own, other) in itertools.product(range(config.iterations), ((0, 1), (1, 0))):
            norms = np.linalg.norm(weights[own], axis=1) if iteration else np.full(len(weights[own]), 0.05)
            coupling = config.graph * factors[own] @ (factors[other].T @ weights[other])
            system = systems[own] + np.diag(sparsity / (2 * norms.clip(min=1e-8)))
            weights[own] = cho_solve(cho_factor(system), targets[own] + coupling)
        yield weights


def build_models(config: JFSSLConfig, statistics: TrainingStatistics) -> list[Model]:
    statistics = statistics.select_labelled()
    features = statistics.scale_sample("image"), statistics.scale_sample("text")
    return [
        statistics.build_linear_model(Linear.from_arrays(image), Linear.from_arrays(text))
        for image, text in solve_projections(config, features, statistics.sample.labels)
    ]


SPEC = MethodSpec(
    JFSSLConfig,
    build_models,
    recipes={"default": {}, "paper": PLAIN_CLOSED_FORM | {"sparsities": [0.01]}},
    search_space={"graph": make_log_range(0.001, 3.0), "neighbours": [3, 5, 10, 20]},
)
