"""The stage after the last epoch: the `labels`, `item` and `default` rankings.

Each is fitted on a bounded sample of the training split, with its settings selected on validation.
"""

from __future__ import annotations

from xmr.core.errors import UserError
from xmr.data.pairs import Pairs
from xmr.methods.configs import RankingConfig
from xmr.methods.statistics import TrainingStatistics
from xmr.model.model import Model
from xmr.training.rankings.calibration import calibrate_head
from xmr.training.rankings.focus import select_ranker
from xmr.training.rankings.label_sets import add_label_sets
from xmr.training.rankings.pair_space import fit_pair_projections
from xmr.training.rankings.selection import sample_queries


def add_rankings(
    model: Model, config: RankingConfig, statistics: TrainingStatistics, validation: Pairs | None
) -> Model:
    if validation is None:
        raise UserError("heads=true needs validation pairs. Set keep=best, which holds some out of train.")
    queries = sample_queries(validation, config)
    image_pair, text_pair = fit_pair_projections(config, statistics, validation)
    model = model.replace(
        image=calibrate_head(model.image, "image", config, statistics, queries).replace(pair=image_pair),
        text=calibrate_head(model.text, "text", config, statistics, queries).replace(pair=text_pair),
    )
    model = add_label_sets(model, config, statistics, queries)
    return model.replace(ranker=select_ranker(model, config, statistics, queries))
