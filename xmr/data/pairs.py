"""Labelled features in memory: what training, evaluation and indexing work on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Pairs:
    """`n` items, each with one image and one or more texts, `m` texts in all."""

    ids: np.ndarray  # [n] str
    labels: np.ndarray  # [n, labels] bool; all false for an unlabelled item
    image: np.ndarray  # [n, image dimension] float32
    text: np.ndarray  # [m, text dimension] float32, grouped by item
    text_counts: np.ndarray  # [n] int64, each at least 1
    text_keys: np.ndarray  # [m] int64, equal for identical texts

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def text_starts(self) -> np.ndarray:
        """[n] the row of each item's first text."""
        return np.cumsum(self.text_counts) - self.text_counts

    @property
    def text_owners(self) -> np.ndarray:
        """[m] the item of each text."""
        return np.repeat(np.arange(len(self)), self.text_counts)

    def take(self, items: np.ndarray) -> Pairs:
        """The items at these positions, in this order."""
        counts = self.text_counts[items]
        shift = self.text_starts[items] - (np.cumsum(counts) - counts)
        texts = np.repeat(shift, counts) + np.arange(counts.sum())
        return Pairs(
            self.ids[items],
            self.labels[items],
            self.image[items],
            self.text[texts],
            counts,
            self.text_keys[texts],
        )

    @staticmethod
    def join(parts: Sequence[Pairs]) -> Pairs:
        return Pairs(
            *(np.concatenate(columns) for columns in zip(*(vars(p).values() for p in parts), strict=True))
        )
