"""Text against text, by an encoder trained for that. A dual encoder's text tower is weak at it."""

from __future__ import annotations

from xmr.search.signals.base import QueryPart, Scorer, SearchContext
from xmr.search.signals.vectors import create_vector_scorer
from xmr.search.spaces import RETRIEVAL


def create_scorer(part: QueryPart, context: SearchContext) -> Scorer | None:
    return create_vector_scorer(part, context, "text", RETRIEVAL)
