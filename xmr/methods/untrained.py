"""The control without trained towers: all four rankings, fitted directly on the scaled features.

The label head is a logistic regression, and the embedding is a canonical correlation.
"""

from __future__ import annotations

from xmr.methods.configs import PLAIN_CLOSED_FORM, ClosedFormConfig
from xmr.methods.linear_algebra import fit_canonical_projections
from xmr.methods.registry import MethodSpec
from xmr.methods.statistics import TrainingStatistics
from xmr.model.model import Model


def build_models(config: ClosedFormConfig, statistics: TrainingStatistics) -> list[Model]:
    projections = fit_canonical_projections(statistics, config.item_size, config.item_ridges)
    return [statistics.build_linear_model(image, text) for image, text in projections]


SPEC = MethodSpec(ClosedFormConfig, build_models, recipes={"default": {}, "paper": PLAIN_CLOSED_FORM})
