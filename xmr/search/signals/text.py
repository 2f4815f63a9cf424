"""The similarity of the query to an item's texts, by the model's own text encoder."""

from __future__ import annotations

from xmr.search.signals.base import QueryPart, Scorer, SearchContext
from xmr.search.signals.vectors import create_vector_scorer
from xmr.search.spaces import RETRIEVAL


def create_scorer(part: QueryPart, context: SearchContext) -> Scorer | None:
    space = context.choose_space(part.modality, "text")
    # The retrieval encoder finds the same candidates, and more of the relevant ones.
    return create_vector_scorer(part, context, "text", space, retrieves=RETRIEVAL not in part.spaces)
