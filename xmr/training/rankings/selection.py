"""Selection among settings on a validation set that may be small."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from xmr.data.pairs import Pairs
from xmr.methods.configs import RankingConfig
from xmr.training.dataset_scan import hash_ids, select_one_text


def select_candidate[T](
    candidates: Sequence[T], compute_error: Callable[[T], float], item_count: int, config: RankingConfig
) -> T:
    """The first candidate, unless another's error is lower by a margin that shrinks with `item_count`.

    With a few hundred items, always taking the lowest error did worse than always taking the first.
    """
    errors = [compute_error(candidate) for candidate in candidates]
    errors[0] *= 1 - config.selection_margin / item_count**0.5
    return candidates[errors.index(min(errors))]


def sample_queries(validation: Pairs, config: RankingConfig) -> Pairs:
    """A fixed sample with one text for each item. Scoring a candidate costs the square of its size."""
    return select_one_text(validation.take(np.argsort(hash_ids(validation.ids))[: config.selection_queries]))
