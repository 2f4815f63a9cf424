"""SCM: semantic correlation maximization, with sequential learning (Zhang and Li, AAAI 2014). Reconstructed.

Linear projections whose signs agree with S = 2 cos(y_i, y_j) - 1. Each bit is the top generalized
eigenvector for the residual of the earlier bits. Without `hash_bits`, the embedding omits the sign.
"""

from __future__ import annotations

import numpy as np

from xmr.methods.configs import PLAIN_CLOSED_FORM, ClosedFormConfig, PositiveGrid, Width
from xmr.methods.linear_algebra import compute_principal_components
from xmr.methods.registry import MethodSpec
from xmr.methods.statistics import TrainingStatistics
from xmr.model.model import Linear, Model, normalize_rows


class SCMConfig(ClosedFormConfig):
    embedding_size: Width = 64  # the number of projections without `hash_bits`
    ridges: PositiveGrid = (0.01, 0.1, 1.0)


def solve_projections(
    image: np.ndarray, text: np.ndarray, labels: np.ndarray, bit_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """[features, bits] for each modality's whitened rows X and Y.

    Bit k is the top singular pair of X' (bit_count * S - sum_{j<k} sign(X a_j) sign(Y b_j)') Y. That matrix
    is kept as the product `left @ right.T`, so S is never formed.
    """
    basis = np.hstack([normalize_rows(labels.astype(np.float64)), np.ones((len(labels), 1))])
    left, right = image.T @ basis * bit_count * np.r_[[2] * labels.shape[1], -1], text.T @ basis
    image_columns, text_columns = [], []
    for _ in range(bit_count):
        right_basis, triangle = np.linalg.qr(right)
        reduced = left @ triangle.T
        direction = np.linalg.eigh(reduced.T @ reduced).eigenvectors[:, -1]
        image_columns.append(normalize_rows((reduced @ direction)[None])[0])
        text_columns.append(right_basis @ direction)
        left = np.column_stack([left, -image.T @ np.sign(image @ image_columns[-1])])
        right = np.column_stack([right, text.T @ np.sign(text @ text_columns[-1])])
    return np.column_stack(image_columns), np.column_stack(text_columns)


def build_models(config: SCMConfig, statistics: TrainingStatistics) -> list[Model]:
    statistics = statistics.select_labelled()
    image_axes, image_variance, image = compute_principal_components(statistics.scale_sample("image"))
    text_axes, text_variance, text = compute_principal_components(statistics.scale_sample("text"))
    bit_count, models = config.hash_bits or config.embedding_size, []
    for ridge in config.ridges:
        image_scale, text_scale = (
            (v.astype(np.float64) + ridge) ** -0.5 for v in (image_variance, text_variance)
        )
        left, right = solve_projections(
            image * image_scale, text * text_scale, statistics.sample.labels, bit_count
        )
        model = statistics.build_linear_model(
            Linear.from_arrays(image_axes * image_scale @ left),
            Linear.from_arrays(text_axes * text_scale @ right),
        )
        models.append(model.add_sign_codes(config.hash_bits))
    return models


SPEC = MethodSpec(
    SCMConfig,
    build_models,
    recipes={"default": {}, "paper": PLAIN_CLOSED_FORM | {"ridges": [1e-3]}},
    search_space={"embedding_size": [8, 16, 32, 64, 128]},
)
