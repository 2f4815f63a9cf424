"""One name for each label, however its rows spell it."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable

from xmr.core.errors import TooLarge
from xmr.data.sources.record import normalize_name

MAX_DISTINCT_LABELS = 10_000


class LabelSpellings:
    def __init__(self) -> None:
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._normalize = functools.cache(normalize_name)

    def count_labels(self, labels: Iterable[str]) -> list[str]:
        """Returns the labels' keys, which `get_names` turns into names."""
        keys = []
        for label in labels:
            keys.append(key := self._normalize(label))
            self._counts[key][label] += 1
        if len(self._counts) > MAX_DISTINCT_LABELS:
            raise TooLarge(
                f"There are more than {MAX_DISTINCT_LABELS:,} labels. Is --labels the right column?"
            )
        return keys

    def get_names(self) -> dict[str, str]:
        """The most frequent spelling of each key."""
        return {key: " ".join(counts.most_common(1)[0][0].split()) for key, counts in self._counts.items()}
