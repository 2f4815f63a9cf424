"""The cosine of encoders that already share a space, untrained."""

from __future__ import annotations

from xmr.methods.configs import Config
from xmr.methods.registry import MethodSpec
from xmr.methods.statistics import TrainingStatistics
from xmr.model.model import Model


def build_models(config: Config, statistics: TrainingStatistics) -> list[Model]:
    return [Model.build_zero_shot(statistics.label_names)]


SPEC = MethodSpec(Config, build_models, recipes={"default": {}, "paper": {"keep": "last"}})
