"""Encoded items and queries, to fit the search of any model that has their encoders."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from xmr.core.encoder_spec import EncoderPair, Modality
from xmr.model.model import Model
from xmr.search.gallery import Gallery
from xmr.search.query_parts import build_parts
from xmr.search.segment import Segment
from xmr.search.signals.base import QueryPart, SearchContext
from xmr.training.search.candidates import TrainingQuery

QueryKind = Literal["judged", "generated", "unrelated"]


@dataclass(frozen=True)
class QueryFeatures:
    modality: Modality
    features: np.ndarray
    texts: list[str] | None = None
    retrieval_features: np.ndarray | None = None

    def project(self, model: Model) -> list[QueryPart]:
        return build_parts(model, self.modality, self.features, self.texts, self.retrieval_features)


@dataclass(frozen=True)
class QuerySet:
    kind: QueryKind
    features: QueryFeatures
    gains: Sequence[Mapping[int, float]]  # per query, by the index of each relevant item
    sources: Sequence[int] | None = None  # see `TrainingQuery.source`

    def build_queries(self, model: Model) -> list[TrainingQuery]:
        sources: Sequence[int | None] = self.sources or [None] * len(self.gains)
        return [
            TrainingQuery(part, np.array(list(gains), dtype=int), np.array(list(gains.values())), source)
            for part, gains, source in zip(self.features.project(model), self.gains, sources, strict=True)
        ]


@dataclass(frozen=True)
class SearchData:
    items: pa.Table  # of ENCODED_ITEM_SCHEMA
    encoders: EncoderPair
    query_sets: list[QuerySet]

    def create_context(self, model: Model) -> SearchContext:
        return SearchContext(
            Gallery.from_segment(Segment.build(model, self.items)), model, self.encoders.aligned
        )

    def build_queries(self, model: Model, modality: Modality, kind: QueryKind) -> list[TrainingQuery]:
        sets = [each for each in self.query_sets if (each.features.modality, each.kind) == (modality, kind)]
        return [query for each in sets for query in each.build_queries(model)]
