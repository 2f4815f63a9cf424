"""The constants that change a fitted search. Each run logs them."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict


class SearchFitConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    retrieval_encoder: str = "intfloat/e5-small-v2"
    max_gallery_items: int = 20_000  # a sample of the items, and all judged ones
    max_judged_queries: int = 5000
    generated_queries: int = 200  # each costs a text encoding
    masking_period: int = 3  # every third of them also occurs without its words
    candidates: int = 100  # per query
    min_judged_queries: int = 20  # to fit an adapter or a calibration on them
    # The L2 penalty towards the prior weights: in total, and per generated query, as more add no realism.
    judged_penalties: tuple[float, ...] = (1000.0, 100.0, 10.0)  # cross-validation chooses
    generated_penalty: float = 0.5
    folds: int = 5
    # `has_match` is false for this fraction of unrelated queries, or for fewer if `max_missed_fraction`
    # of the answerable ones would be missed.
    rejected_fraction: float = 0.85
    max_missed_fraction: float = 0.05
    adapter_shrinkage: float = 1.0
    adapter_sharpness: float = 1.0
    adapter_ridge: float = 0.02
    adapter_landmarks: int = 3000
