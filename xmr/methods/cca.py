"""Regularized canonical correlation analysis, in closed form. It uses no labels."""

from __future__ import annotations

from typing import Literal

from xmr.methods.configs import Config, Positive, PositiveGrid, Width, make_log_range
from xmr.methods.linear_algebra import fit_canonical_projections
from xmr.methods.registry import MethodSpec
from xmr.methods.statistics import TrainingStatistics
from xmr.model.model import Model


class CCAConfig(Config):
    epochs: Literal[0] = 0
    embedding_size: Width = 256
    ridge: Positive | None = None  # None: validation selects from `ridges`
    ridges: PositiveGrid = (0.01, 0.1, 1.0, 10.0)


def build_models(config: CCAConfig, statistics: TrainingStatistics) -> list[Model]:
    ridges = config.ridges if config.ridge is None else [config.ridge]
    projections = fit_canonical_projections(statistics, config.embedding_size, ridges)
    return [statistics.build_linear_model(image, text) for image, text in projections]


SPEC = MethodSpec(
    CCAConfig,
    build_models,
    recipes={"default": {}, "paper": {"keep": "last", "ridge": 0.1}},
    search_space={"ridge": make_log_range(0.001, 100.0), "embedding_size": [8, 16, 32, 64, 128, 256]},
)
