"""The models of datasets that a supervised method cannot train on."""

from __future__ import annotations

from xmr.data.dataset import DatasetManifest
from xmr.data.pairs import Pairs
from xmr.methods.configs import RankingConfig
from xmr.methods.statistics import TrainingStatistics
from xmr.model.model import ModalityProjector, Model
from xmr.model.ranking import Ranker
from xmr.training.rankings.pair_space import fit_pair_projections

MIN_TRAINING_PAIRS = 2


def build_untrained_model(manifest: DatasetManifest) -> Model:
    """The encoders' own cosine. Encoders that are not aligned get disjoint columns of one space, so
    scores within a modality are their cosines and scores across modalities are 0.
    """
    encoders = manifest.encoders
    if encoders.aligned:
        return Model.build_zero_shot(manifest.label_names)
    return Model(
        label_names=manifest.label_names,
        image=ModalityProjector(padding=(0, encoders.text.dimension)),
        text=ModalityProjector(padding=(encoders.image.dimension, 0)),
    )


def fit_pair_model(config: RankingConfig, statistics: TrainingStatistics, validation: Pairs | None) -> Model:
    """The `item` ranking alone, which needs no labels."""
    image, text = fit_pair_projections(config, statistics, validation)
    model = (
        statistics.build_linear_model(image, text)
        if image and text
        else Model.build_zero_shot(statistics.label_names)
    )
    return model.replace(ranker=Ranker(spaces=("item",), default_focus=1))
