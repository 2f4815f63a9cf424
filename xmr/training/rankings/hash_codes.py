"""The `hash` ranking of a method without a code loss: iterative quantization of its embedding.

Gong and Lazebnik, CVPR 2011. One rotation serves both modalities.
"""

from __future__ import annotations

import numpy as np

from xmr.data.pairs import Pairs
from xmr.methods.configs import Config
from xmr.methods.statistics import TrainingStatistics
from xmr.model import pair_metrics
from xmr.model.model import Linear, Model


def add_hash_codes(
    model: Model, config: Config, statistics: TrainingStatistics, validation: Pairs | None
) -> Model:
    """Validation decides whether each modality's mean is subtracted first."""
    projections = pair_metrics.project_pairs(model, statistics.sample)
    image, text = (vectors.spaces["embedding"] for vectors in projections)

    def fit_codes(is_centred: bool) -> Model:
        image_mean, text_mean = is_centred * image.mean(axis=0), is_centred * text.mean(axis=0)
        weight = fit_rotation(np.vstack([image - image_mean, text - text_mean]), config)
        return model.replace(
            image=model.image.replace(hash=Linear.from_arrays(weight, -image_mean @ weight)),
            text=model.text.replace(hash=Linear.from_arrays(weight, -text_mean @ weight)),
        )

    if validation is None:
        return fit_codes(is_centred=True)
    metric = pair_metrics.get_selection_metric(validation.labels)
    return max(
        map(fit_codes, (True, False)),
        key=lambda model: (
            pair_metrics.evaluate_ranking(model, validation, "hash", metrics=[metric])[metric] or 0
        ),
    )


def fit_rotation(rows: np.ndarray, config: Config) -> np.ndarray:
    """[dimensions, hash_bits] semi-orthogonal W that locally minimizes |sign(rows W) - rows W|^2."""
    axes = np.linalg.eigh(rows.T @ rows).eigenvectors[:, -config.hash_bits :]
    reduced = rows @ axes

    def orthogonalize_matrix(matrix: np.ndarray) -> np.ndarray:
        left, _, right = np.linalg.svd(matrix, full_matrices=False)
        return left @ right

    shape = reduced.shape[1], config.hash_bits
    rotation = orthogonalize_matrix(
        np.random.default_rng(config.seed).standard_normal(shape, dtype=np.float32)
    )
    for _ in range(config.hash_iterations):
        rotation = orthogonalize_matrix(reduced.T @ np.sign(reduced @ rotation))
    return np.asarray(axes @ rotation)
