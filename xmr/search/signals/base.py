"""What a signal receives and returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from xmr.core.encoder_spec import Modality
from xmr.model.model import Kernel, Linear, Model, ModelComponent
from xmr.search.gallery import Gallery
from xmr.search.segment import Segment
from xmr.search.spaces import FEATURES, Spaces, resolve_space

FeatureColumns = dict[str, np.ndarray]  # by name, one value per item


@dataclass(frozen=True)
class QueryPart:
    """One encoded text or image of a query."""

    modality: Modality
    spaces: Spaces  # one vector each
    text: str | None = None


class QueryAdapter(ModelComponent):
    """Maps a query's features to a vector whose inner product with an item's predicts their relevance."""

    whitening: Linear
    kernel: Kernel

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return self.kernel(self.whitening(features)).astype(np.float32)


@dataclass(frozen=True)
class SearchContext:
    gallery: Gallery
    model: Model
    aligned: bool  # the image and text encoders share a space
    adapters: Mapping[Modality, QueryAdapter] = field(default_factory=dict)

    def choose_space(self, query: Modality, target: Modality) -> str | None:
        """The space in which one modality best finds the exact item in another, if there is one."""
        if query == target:
            return FEATURES
        if "item" in self.model.ranker.spaces:
            return resolve_space(self.model, "item")
        if self.aligned:
            return FEATURES
        return "embedding" if self.model.text.tower else None


class Scorer(Protocol):
    """One signal for one query."""

    def find_candidates(self, segment: Segment, mask: np.ndarray, depth: int) -> np.ndarray:
        """Positions in `mask` that very likely include the signal's top `depth`."""

    def score_items(self, segment: Segment, positions: np.ndarray) -> FeatureColumns:
        """Scores that do not depend on the segment.

        A column named `raw` has an arbitrary scale, which the fusion standardizes, and is NaN for an item
        that lacks the signal's input. The fusion takes any other column as it is.
        """


def select_top(scores: np.ndarray, count: int) -> np.ndarray:
    """The indexes of the `count` highest scores, in any order."""
    return np.arange(len(scores)) if len(scores) <= count else np.argpartition(scores, -count)[-count:]
