"""The `item` space: canonical correlation of the training pairs, appended to the encoders' space if any."""

from __future__ import annotations

import numpy as np

from xmr.core.encoder_spec import Modality
from xmr.data.pairs import Pairs
from xmr.methods.configs import RankingConfig
from xmr.methods.linear_algebra import fit_canonical_projections
from xmr.methods.statistics import TrainingStatistics
from xmr.model import pair_metrics
from xmr.model.model import Linear, ModalityProjector, Vectors, normalize_rows
from xmr.model.ranking import Ranker
from xmr.training.rankings.selection import sample_queries, select_candidate

Projections = tuple[Linear, Linear] | tuple[None, None]  # image and text; None keeps the encoders' space


def fit_pair_projections(
    config: RankingConfig, statistics: TrainingStatistics, validation: Pairs | None
) -> Projections:
    """From scaled features to the `item` space. Neither recall@1 nor recall@10 on `validation` is below
    that of aligned encoders alone.
    """
    if not statistics.aligned:
        candidates = fit_canonical_projections(statistics, config.item_size, config.item_ridges)
        if validation is None:
            return candidates[0]
        queries = sample_queries(validation, config)
        return select_candidate(
            candidates,
            lambda pair: (1 - _compute_recalls(pair, statistics, queries)).sum(),
            len(queries),
            config,
        )
    has_root = any(scaler.root for scaler in statistics.scalers.values())  # no linear map inverts a root
    if validation is None or len(statistics.sample) < config.residual_min_pairs or has_root:
        return None, None
    residual = _fit_residual(config, statistics)
    trained, pretrained = (
        _compute_recalls(pair, statistics, validation) for pair in (residual, (None, None))
    )
    return residual if (trained >= pretrained).all() else (None, None)


def _compute_recalls(projections: Projections, statistics: TrainingStatistics, pairs: Pairs) -> np.ndarray:
    """recall@1 and recall@10."""

    def project(modality: Modality, projection: Linear | None) -> Vectors:
        scaler, tower = (statistics.scalers[modality], [projection]) if projection else (None, [])
        return ModalityProjector(scaler=scaler, tower=tower)(getattr(pairs, modality))

    vectors = project("image", projections[0]), project("text", projections[1])
    searches, metrics = pair_metrics.build_searches(pairs, vectors), ("recall@1", "recall@10")
    summary = pair_metrics.evaluate_searches(searches, Ranker(), "embedding", metrics)
    return np.array([summary[metric] for metric in metrics])


def _fit_residual(config: RankingConfig, statistics: TrainingStatistics) -> tuple[Linear, Linear]:
    """Projections to the encoders' own vector, with a short learned vector appended."""
    sample = statistics.sample.take(np.arange(config.residual_min_pairs))

    def normalize_blocks(modality: Modality, learned: Linear) -> tuple[list[Linear], list[np.ndarray]]:
        """Both projections, scaled to a mean output norm of 1, and their unit outputs on `sample`."""
        scaler = statistics.scalers[modality]
        blocks = [
            Linear(weight=np.diag(scaler.scale), bias=(1 - config.residual_centring) * scaler.mean),
            learned,
        ]
        outputs = [block(scaler(getattr(sample, modality))) for block in blocks]
        norms = [max(float(np.linalg.norm(rows, axis=1).mean()), 1e-12) for rows in outputs]
        scaled_blocks = [block.scale_by(1 / norm) for block, norm in zip(blocks, norms, strict=True)]
        return scaled_blocks, [normalize_rows(rows) for rows in outputs]

    [(image, text)] = fit_canonical_projections(statistics, config.item_size, config.item_ridges[:1])
    image_blocks, images = normalize_blocks("image", image)
    text_blocks, texts = normalize_blocks("text", text)
    encoder_std, learned_std = (float((a @ b.T).std()) for a, b in zip(images, texts, strict=True))
    weight = (config.residual_scale * encoder_std / max(learned_std, 1e-6)) ** 0.5

    def concatenate_blocks(encoder: Linear, learned: Linear) -> Linear:
        learned = learned.scale_by(weight)
        return Linear(
            weight=np.hstack([encoder.weight, learned.weight]), bias=np.hstack([encoder.bias, learned.bias])
        )

    return concatenate_blocks(*image_blocks), concatenate_blocks(*text_blocks)
