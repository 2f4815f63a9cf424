"""Calibrated label probabilities, from up to four predictors.

A logistic regression on validation stacks the linear head, the method's own classifiers and the similarity to
the label names. On small data the result is blended with kernel ridge regression, whose errors differ.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import scipy.linalg
import scipy.optimize

from xmr.core.encoder_spec import Modality
from xmr.data.pairs import Pairs
from xmr.methods import linear_algebra
from xmr.methods.configs import RankingConfig
from xmr.methods.statistics import TrainingStatistics
from xmr.model.model import Kernel, LabelHead, Linear, ModalityProjector, normalize_rows
from xmr.training.rankings.selection import select_candidate


def calibrate_head(
    projector: ModalityProjector,
    modality: Modality,
    config: RankingConfig,
    statistics: TrainingStatistics,
    validation: Pairs,
) -> ModalityProjector:
    """A `projector` without a head, from a closed-form method, first gets a logistic regression."""
    validation = validation.take(np.flatnonzero(validation.labels.any(axis=1)))
    statistics = statistics.select_labelled()
    scaled, hidden = projector.compute_activations(getattr(validation, modality))
    embedding = projector.compute_embedding(hidden)

    def compute_error(probabilities: np.ndarray) -> float:
        return float(np.square(probabilities - validation.labels).sum())

    heads = [projector.head] if projector.head else _fit_linear_heads(projector, modality, config, statistics)
    head = min(heads, key=lambda head: compute_error(head.apply_activation(head.network(hidden))))
    if not len(validation):
        return projector.replace(head=head.replace(classifier=None))

    predictors = {"network": (head.network.replace(bias=head.network.bias - statistics.prior_logits), hidden)}
    if head.classifier and config.classifier_scores:
        predictors["classifier"] = _standardize_scores(head.classifier, embedding), embedding
    if config.name_scores and (names := _build_name_scores(modality, statistics)):
        predictors["names"] = _standardize_scores(names, statistics.scale_sample(modality)), scaled
    stacked = _stack_predictors(predictors, validation.labels, config, statistics)
    head = head.replace(**{"classifier": None} | stacked)

    if (
        config.landmarks
        and len(statistics.sample) >= config.kernel_min_coverage * statistics.set_counts.sum()
    ):
        base = head.predict_probabilities(scaled, hidden, embedding)
        # A label without training items has no regression, so its probability is left as it is.
        has_items = statistics.cooccurrence.diagonal() > 0
        head = head.replace(kernel_mask=None if has_items.all() else has_items.astype(np.float32))

        def compute_blend_error(kernel: Kernel, weight: float) -> float:
            return compute_error(head.replace(kernel=kernel, kernel_share=weight).blend_kernel(base, scaled))

        kernels = _fit_kernels(statistics.scale_sample(modality), statistics.sample.labels, config)
        kernel = min(kernels, key=lambda kernel: compute_blend_error(kernel, config.kernel_weights[0]))
        weight = select_candidate(
            config.kernel_weights, lambda weight: compute_blend_error(kernel, weight), len(validation), config
        )
        head = head.replace(kernel=kernel if weight else None, kernel_share=weight)
    return projector.replace(head=head)


def _fit_linear_heads(
    projector: ModalityProjector, modality: Modality, config: RankingConfig, statistics: TrainingStatistics
) -> Iterator[LabelHead]:
    _, hidden = projector.compute_activations(getattr(statistics.sample, modality))
    labels, exclusive = statistics.sample.labels, statistics.exclusive
    for ridge in config.head_ridges:
        network = linear_algebra.fit_logistic_regression(hidden, labels, ridge, exclusive)
        yield LabelHead(network=network, exclusive=exclusive)


def _build_name_scores(modality: Modality, statistics: TrainingStatistics) -> Linear | None:
    """Inner products of centred features and centred label vectors, where the two share a space."""
    vectors, scaler = statistics.label_vectors, statistics.scalers[modality]
    shares_space = (modality == "text" or statistics.aligned) and not scaler.root
    if vectors is None or vectors.shape[1] != len(scaler.scale) or not shares_space:
        return None
    return Linear.from_arrays(scaler.scale[:, None] * normalize_rows(vectors - vectors.mean(axis=0)).T)


def _standardize_scores(scores: Linear, rows: np.ndarray) -> Linear:
    """On `rows`, each label's score gets mean 0, and all scores together a standard deviation of 1."""
    centred = scores.replace(bias=-rows.mean(axis=0) @ scores.weight)
    return centred.scale_by(1 / max(float(centred(rows).std()), 1e-6))


def _stack_predictors(
    predictors: dict[str, tuple[Linear, np.ndarray]],
    labels: np.ndarray,
    config: RankingConfig,
    statistics: TrainingStatistics,
) -> dict[str, Linear]:
    """Rescales `predictors`, each with its validation inputs, so that their sum gives calibrated logits:

        logit = prior + sum over predictors and an intercept of (a + b * rarity) * score

    Two weights for each predictor serve all labels, so they extend to a label without training items.
    """
    counts, prior = statistics.cooccurrence.diagonal(), statistics.prior_logits
    basis = np.stack([np.ones(len(counts)), config.rare_label_count / (config.rare_label_count + counts)])
    scores = np.stack([*(linear(rows) for linear, rows in predictors.values()), np.ones(labels.shape)])
    start = np.zeros((len(scores), 2))
    start[0, 0] = 1

    def fit_gains(ridge: float) -> np.ndarray:
        """[predictors + 1, labels]"""
        ridges = np.where(start, config.weak_stacking_ridge, ridge)

        def compute_objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            offsets = flat.reshape(start.shape)
            logits = prior + np.einsum("pl,pnl->nl", (start + offsets) @ basis, scores)
            loss, gradient = linear_algebra.compute_log_loss(logits, labels, statistics.exclusive)
            gradient = np.einsum("nl,pnl->pl", gradient, scores) @ basis.T + ridges * offsets
            return loss + (ridges * offsets**2).sum() / 2, gradient.ravel()

        solution = scipy.optimize.minimize(
            compute_objective, np.zeros(start.size), jac=True, method="L-BFGS-B"
        )
        return np.asarray((start + solution.x.reshape(start.shape)) @ basis)

    all_gains = fit_gains(config.stacking_ridge)
    if not counts.all():  # the head cannot predict these labels, so they rely on the other predictors
        all_gains = np.where(counts > 0, all_gains, fit_gains(config.weak_stacking_ridge))
    *gains, intercept = all_gains
    return {
        name: Linear.from_arrays(
            linear.weight * gain, linear.bias * gain + (prior + intercept) * (name == "network")
        )
        for (name, (linear, _)), gain in zip(predictors.items(), gains, strict=True)
    }


def _fit_kernels(rows: np.ndarray, labels: np.ndarray, config: RankingConfig) -> Iterator[Kernel]:
    """A Nystrom regression of `labels` for each of `kernel_ridges`."""
    landmarks = linear_algebra.fit_landmarks(
        rows, config.landmarks, config.min_cluster_size, config.kernel_directions
    )
    inputs, whitening = linear_algebra.compute_nystrom_features(rows, landmarks, config.kernel_sharpness)
    mean = labels.mean(axis=0, dtype=np.float32)
    gram, moments = (inputs.T @ inputs).astype(np.float64), inputs.T @ (labels - mean)
    for ridge in config.kernel_ridges:
        weight = scipy.linalg.cho_solve(scipy.linalg.cho_factor(gram + ridge * np.eye(len(gram))), moments)
        output = Linear.from_arrays(whitening @ weight, mean)
        yield Kernel(landmarks=landmarks, sharpness=config.kernel_sharpness, output=output)
