"""SePH: semantics-preserving hashing (Lin et al., CVPR 2015). Reconstructed.

Training codes minimize KL(P || Q), where P is the normalized label cosine and Q a Student-t kernel of the
relaxed Hamming distance. Kernel logistic regression then predicts each bit from each modality. Items with
equal labels share a code here, so the codes are learned for label sets, weighted by their counts.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy.optimize import minimize

from xmr.core.encoder_spec import Modality
from xmr.methods.configs import (
    PLAIN_CLOSED_FORM,
    ClosedFormConfig,
    Positive,
    PositiveGrid,
    Size,
    Weight,
    Width,
    make_log_range,
)
from xmr.methods.linear_algebra import compute_nystrom_features, fit_landmarks, fit_logistic_regression
from xmr.methods.registry import MethodSpec
from xmr.methods.statistics import TrainingStatistics
from xmr.model.model import Kernel, Linear, ModalityProjector, Model, normalize_rows


class SePHConfig(ClosedFormConfig):
    embedding_size: Width = 64  # the code length without `hash_bits`
    max_sets: Size = 512  # the most frequent label sets get a code
    quantization: Weight = 0.01
    code_iterations: Size = 100
    anchors: Size = 500  # the maximum number of cluster centres, and of random directions
    anchor_sharpness: Positive = 2.0
    ridges: PositiveGrid = (0.03, 0.3)


def compute_code_loss(
    codes: np.ndarray, sets: np.ndarray, counts: np.ndarray, quantization: float
) -> tuple[float, np.ndarray]:
    """The cross-entropy of P and Q + quantization * mean((|codes| - 1)^2), and its gradient."""
    pair_counts, unit_sets = (
        np.outer(counts, counts) - np.diag(counts),
        normalize_rows(sets.astype(np.float64)),
    )
    target = pair_counts * (unit_sets @ unit_sets.T)
    target /= max(target.sum(), 1e-12)
    norms = np.square(codes).sum(axis=1)
    kernel = 1 / (1 + (norms[:, None] + norms - 2 * codes @ codes.T) / 4)
    partition = max((pair_counts * kernel).sum(), 1e-12)
    forces = (target - pair_counts * kernel / partition) * kernel
    gaps, weights = codes - np.sign(codes), quantization * counts[:, None] / (counts.sum() * codes.shape[1])
    loss = np.log(partition) - (target * np.log(kernel)).sum() + (weights * (np.abs(codes) - 1) ** 2).sum()
    return loss, forces.sum(axis=1)[:, None] * codes - forces @ codes + 2 * weights * gaps


def solve_codes(config: SePHConfig, sets: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """[sets, bits] bool"""
    # A random projection of the labels starts overlapping sets near each other.
    shape = sets.shape[1], config.hash_bits or config.embedding_size
    start = 0.01 * sets @ np.random.default_rng(config.seed).standard_normal(shape)

    def compute_objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = compute_code_loss(flat.reshape(start.shape), sets, counts, config.quantization)
        return loss, gradient.ravel()

    options = {"maxiter": config.code_iterations, "gtol": 0}
    solution = minimize(compute_objective, start.ravel(), jac=True, method="L-BFGS-B", options=options)
    return np.asarray(solution.x.reshape(start.shape) > 0)


def build_models(config: SePHConfig, statistics: TrainingStatistics) -> list[Model]:
    statistics = statistics.select_labelled()
    sets, set_indices, counts = np.unique(
        statistics.sample.labels, axis=0, return_inverse=True, return_counts=True
    )
    frequent = np.argsort(-counts, kind="stable")[: config.max_sets]
    codes = np.zeros((len(sets), config.hash_bits or config.embedding_size), dtype=bool)
    codes[frequent] = solve_codes(config, sets[frequent], counts[frequent])
    has_code = np.isin(set_indices, frequent)

    def fit_projectors(modality: Modality) -> Iterator[ModalityProjector]:
        rows, sharpness = statistics.scale_sample(modality)[has_code], config.anchor_sharpness
        anchors = fit_landmarks(rows, config.anchors, config.min_cluster_size, config.anchors)
        inputs, whitening = compute_nystrom_features(rows, anchors, sharpness)
        for ridge in config.ridges:
            logits = fit_logistic_regression(inputs, codes[set_indices[has_code]], ridge, exclusive=False)
            output = Linear.from_arrays(whitening @ logits.weight, logits.bias)
            kernel = Kernel(landmarks=anchors, sharpness=sharpness, output=output)
            yield ModalityProjector(scaler=statistics.scalers[modality], kernel=kernel)

    return [
        Model(label_names=statistics.label_names, image=image, text=text).add_sign_codes(config.hash_bits)
        for image, text in zip(fit_projectors("image"), fit_projectors("text"), strict=True)
    ]


SPEC = MethodSpec(
    SePHConfig,
    build_models,
    recipes={"default": {}, "paper": PLAIN_CLOSED_FORM | {"ridges": [0.01]}},
    search_space={"embedding_size": [16, 32, 64, 128], "anchor_sharpness": make_log_range(0.5, 8.0)},
)
