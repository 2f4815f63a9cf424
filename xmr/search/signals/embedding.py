"""The cosine in the trained method's common space, against the item's other modality."""

from __future__ import annotations

from xmr.core.encoder_spec import Modality
from xmr.search.signals.base import QueryPart, Scorer, SearchContext
from xmr.search.signals.vectors import create_vector_scorer


def create_scorer(part: QueryPart, context: SearchContext) -> Scorer | None:
    if (
        not context.model.text.tower or context.choose_space("text", "image") == "embedding"
    ):  # the same as `image`
        return None
    owner: Modality = "image" if part.modality == "text" else "text"
    return create_vector_scorer(part, context, owner, "embedding", retrieves=False)
