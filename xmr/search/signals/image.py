"""The similarity of the query to an item's images."""

from __future__ import annotations

from xmr.search.signals.base import QueryPart, Scorer, SearchContext
from xmr.search.signals.vectors import create_vector_scorer


def create_scorer(part: QueryPart, context: SearchContext) -> Scorer | None:
    return create_vector_scorer(part, context, "image", context.choose_space(part.modality, "image"))
