"""From texts, images, features or an item to the parts of a query."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from xmr.core.encoder_spec import Modality
from xmr.model.model import Model, normalize_rows
from xmr.search.encoding import Encoders
from xmr.search.segment import Segment
from xmr.search.signals.base import QueryPart
from xmr.search.spaces import RETRIEVAL, project_features


def build_parts(
    model: Model,
    modality: Modality,
    features: np.ndarray,
    texts: Sequence[str] | None = None,
    retrieval_features: np.ndarray | None = None,
) -> list[QueryPart]:
    """One part per row of `features`."""
    spaces = project_features(model, features, modality)
    if retrieval_features is not None:
        spaces[RETRIEVAL] = normalize_rows(retrieval_features)
    return [
        QueryPart(modality, {name: rows[row] for name, rows in spaces.items()}, texts[row] if texts else None)
        for row in range(len(features))
    ]


def encode_parts(
    model: Model, encoders: Encoders, modality: Modality, inputs: Sequence[Any], with_retrieval: bool = True
) -> list[QueryPart]:
    """`inputs` are texts or decoded images."""
    if not inputs:
        return []
    features = encoders.encode(inputs, modality)
    if modality == "image":
        return build_parts(model, modality, features)
    spec = encoders.specs.retrieval if with_retrieval else None
    retrieval = encoders.encode(inputs, "text", spec) if spec else None
    return build_parts(model, modality, features, inputs, retrieval)


def read_item_part(segment: Segment, position: int, modality: Modality) -> QueryPart | None:
    """The item's first image or first text as a query, if it has one."""
    start, end = segment.get_starts(modality)[position : position + 2]
    if start == end:
        return None
    prefix = f"{modality}."
    spaces = {
        key.removeprefix(prefix): rows[start]
        for key, rows in segment.vectors.items()
        if key.startswith(prefix)
    }
    texts = segment.read_item(position).texts
    return QueryPart(modality, spaces, texts[0] if texts and modality == "text" else None)
