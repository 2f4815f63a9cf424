"""Solvers that the closed-form methods and the rankings share. No PyTorch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import scipy.linalg
import scipy.optimize
from scipy import sparse
from scipy.special import expit, log_softmax

from xmr.methods.statistics import TrainingStatistics
from xmr.model.model import Linear, compute_kernel_matrix, normalize_rows

MAX_COMPONENTS = 512  # features over twice as wide are first reduced to this, which bounds the cubic cost
KMEANS_ITERATIONS = 5
LBFGS_ITERATIONS = 100
NYSTROM_JITTER = 1e-3  # landmarks may be almost collinear


def compute_principal_components(centred: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The axes [features, components], the variance along each, and the rows projected onto them."""
    basis = None
    if centred.shape[1] > 2 * MAX_COMPONENTS:
        # A randomized range finder (Halko, Martinsson and Tropp, 2011), started from the first rows.
        basis = np.linalg.qr(centred.T @ (centred @ centred[:MAX_COMPONENTS].T)).Q
        centred = centred @ basis
    variance, axes = scipy.linalg.eigh(centred.T @ centred / len(centred), driver="evd")
    return axes if basis is None else basis @ axes, variance.clip(min=0), centred @ axes


def fit_canonical_projections(
    statistics: TrainingStatistics, size: int, ridges: Sequence[float]
) -> list[tuple[Linear, Linear]]:
    """For each ridge, the projections of scaled image and text features onto their canonical directions.

    Each direction is weighted by its correlation, so that weak directions add little noise to a cosine.
    """
    image_axes, image_variance, image = compute_principal_components(statistics.scale_sample("image"))
    text_axes, text_variance, text = compute_principal_components(statistics.scale_sample("text"))
    covariance = image.T @ text / len(image)
    projections = []
    for ridge in ridges:
        image_scale, text_scale = (image_variance + ridge) ** -0.5, (text_variance + ridge) ** -0.5
        whitened = image_scale[:, None] * covariance * text_scale
        left, correlation, right = scipy.linalg.svd(whitened, full_matrices=False)
        image_weight = (image_axes * image_scale) @ (left * correlation)[:, :size]
        text_weight = (text_axes * text_scale) @ (right.T * correlation)[:, :size]
        projections.append((Linear.from_arrays(image_weight), Linear.from_arrays(text_weight)))
    return projections


def fit_landmarks(
    rows: np.ndarray, max_centres: int, min_cluster_size: int, direction_count: int
) -> np.ndarray:
    """[features, landmarks] unit columns: spherical k-means centres, and random orthonormal directions.

    Each centre is the mean of at least `min_cluster_size` distinct rows, so no item's features are stored.
    The directions span what the centres miss of the kernel's linear term.
    """
    rows = normalize_rows(rows)
    rows = rows[list({row.tobytes(): index for index, row in enumerate(rows)}.values())]
    centres = rows[: min(len(rows) // min_cluster_size, max_centres)]
    for _ in range(KMEANS_ITERATIONS if len(centres) else 0):
        nearest = (rows @ centres.T).argmax(axis=1)
        members = sparse.csr_array((np.ones(len(rows), np.float32), (nearest, np.arange(len(rows)))))
        centres = normalize_rows((members @ rows)[np.bincount(nearest) >= min_cluster_size])
    shape = rows.shape[1], max(min(direction_count, rows.shape[1]), 1)
    directions = np.linalg.qr(np.random.default_rng(0).standard_normal(shape, dtype=np.float32)).Q
    return np.hstack([centres.T, directions])


def compute_nystrom_features(
    rows: np.ndarray, landmarks: np.ndarray, sharpness: float
) -> tuple[np.ndarray, np.ndarray]:
    """F = K(rows, landmarks) W, and W, such that F F' approximates K(rows, rows)."""
    gram = compute_kernel_matrix(landmarks.T.astype(np.float64), landmarks, sharpness)
    factor = scipy.linalg.cholesky(gram + NYSTROM_JITTER * np.eye(len(gram)))
    whitening = scipy.linalg.lapack.dtrtri(factor)[0].astype(np.float32)
    return compute_kernel_matrix(rows, landmarks, sharpness) @ whitening, whitening


def compute_log_loss(logits: np.ndarray, targets: np.ndarray, exclusive: bool) -> tuple[float, np.ndarray]:
    """The summed cross-entropy (softmax if `exclusive`, else per column), and its gradient in `logits`."""
    if exclusive:
        log_probabilities = log_softmax(logits, axis=1)
        gradient = np.exp(log_probabilities.clip(min=-30)) * targets.sum(axis=1, keepdims=True) - targets
        return -float((targets * log_probabilities).sum(dtype=np.float64)), gradient
    loss = (np.logaddexp(0, logits) - targets * logits).sum(dtype=np.float64)
    return float(loss), expit(logits.clip(min=-30)) - targets


def fit_logistic_regression(rows: np.ndarray, targets: np.ndarray, ridge: float, exclusive: bool) -> Linear:
    """Minimizes the summed cross-entropy + ridge * |weight|^2 / 2. The bias is not penalized."""
    mean, targets = rows.mean(axis=0), targets.astype(np.float32)
    inputs = np.hstack([rows - mean, np.ones((len(rows), 1))], dtype=np.float32)

    def compute_objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weight = flat.reshape(inputs.shape[1], -1)
        loss, gradient = compute_log_loss(inputs @ weight.astype(np.float32), targets, exclusive)
        gradient = (inputs.T @ gradient).astype(np.float64)
        gradient[:-1] += ridge * weight[:-1]
        return loss + ridge * np.square(weight[:-1]).sum() / 2, gradient.ravel()

    start = np.zeros(inputs.shape[1] * targets.shape[1])
    options = {"maxiter": LBFGS_ITERATIONS, "ftol": 1e-6}
    solution = scipy.optimize.minimize(compute_objective, start, jac=True, method="L-BFGS-B", options=options)
    weight = solution.x.reshape(inputs.shape[1], -1)
    return Linear.from_arrays(weight[:-1], weight[-1] - mean @ weight[:-1])
