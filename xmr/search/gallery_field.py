"""One field across all segments of a gallery: its type, its values and their counts."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from xmr.core.errors import UserError
from xmr.data.fields import Parser, parse_boolean, parse_date, parse_number
from xmr.data.sources.record import normalize_name
from xmr.search.field_index import FieldIndex

MAX_FACET_VALUES = 1000  # the most frequent
TYPES: dict[Parser, str] = {parse_number: "number", parse_date: "date", parse_boolean: "boolean"}
_EXAMPLES: dict[Parser, str] = {parse_number: "1200 or 1.2000", parse_date: "2024-02-01"}


@dataclass(frozen=True, eq=False)
class GalleryField:
    name: str
    indexes: Sequence[FieldIndex]  # one per segment, like the next two
    alive_masks: Sequence[np.ndarray]
    offsets: np.ndarray  # of each segment's items in the gallery, and the gallery's size
    _typed_values: dict[Parser, list[np.ndarray]] = field(default_factory=dict)

    @functools.cached_property
    def live_counts(self) -> list[np.ndarray]:
        return [index.count_values(mask) for index, mask in zip(self.indexes, self.alive_masks, strict=True)]

    @functools.cached_property
    def type(self) -> str:
        return next((name for parser, name in TYPES.items() if self._is_mostly(parser)), "string")

    def _is_mostly(self, parser: Parser) -> bool:
        """A few placeholders, such as `N/A` among prices, count as missing values."""
        valid = sum(
            counts @ ~np.isnan(index.parse_values(parser)).all(axis=1)
            for index, counts in zip(self.indexes, self.live_counts, strict=True)
        )
        return bool(2 * valid >= sum(counts.sum() for counts in self.live_counts))

    def read_as(self, parser: Parser) -> list[np.ndarray]:
        """Per segment, each distinct value as a float, or NaN. Unambiguous values settle the convention."""
        if parser in self._typed_values:
            return self._typed_values[parser]
        if not self._is_mostly(parser):
            raise UserError(
                f"The field {self.name!r} holds {self.type} values, so it cannot be compared with a "
                f"{TYPES[parser]}."
            )
        readings = [index.parse_values(parser) for index in self.indexes]
        live = np.concatenate(
            [each[counts > 0] for each, counts in zip(readings, self.live_counts, strict=True)]
        )
        valid = ~np.isnan(live)
        conventions = np.flatnonzero((valid & ~valid[:, ::-1]).any(axis=0))
        ambiguous = valid.all(axis=1) & (live[:, 0] != live[:, 1])
        if len(conventions) != 1 and ambiguous.any():
            example = self._list_live_strings()[int(ambiguous.argmax())]
            raise UserError(
                f"The field {self.name!r} is ambiguous: {example!r} has two readings as a {TYPES[parser]}, "
                f"and its other values do not settle which. Write them like {_EXAMPLES[parser]}, and sync."
            )
        first = int(conventions[0]) if len(conventions) else 0
        values = [np.where(np.isnan(each[:, first]), each[:, 1 - first], each[:, first]) for each in readings]
        return self._typed_values.setdefault(parser, values)

    def _list_live_strings(self) -> list[str]:
        pairs = zip(self.indexes, self.live_counts, strict=True)
        return [index.strings[value] for index, counts in pairs for value in np.flatnonzero(counts)]

    @functools.cached_property
    def spellings(self) -> dict[str, str]:
        """Each live value by its normalized form."""
        return {normalize_name(string): string for string in sorted(self._list_live_strings(), reverse=True)}

    @functools.cached_property
    def group_codes(self) -> np.ndarray:
        """[gallery size] equal for items with the same first value. An item without one is its own group."""
        codes, code_by_key = -1 - np.arange(self.offsets[-1]), dict[str, int]()
        for index, offset in zip(self.indexes, self.offsets, strict=False):
            value_codes = np.zeros(len(index.values), dtype=np.int64)
            for key, values in index.indexes_by_key.items():
                value_codes[values] = code_by_key.setdefault(key, len(code_by_key))
            items, first_entries = np.unique(index.items, return_index=True)
            codes[offset + items] = value_codes[index.value_indexes[first_entries]]
        return codes

    def select_items(self, value_masks: Sequence[np.ndarray] | None = None) -> np.ndarray:
        """[gallery size] bool: the items with a value in `value_masks`, or with any value."""
        mask = np.zeros(self.offsets[-1], dtype=bool)
        for number, index in enumerate(self.indexes):
            items = index.items if value_masks is None else index.find_items(value_masks[number])
            mask[self.offsets[number] + items] = True
        return mask

    def count_facet(self, item_mask: np.ndarray) -> dict[str, int]:
        """The most frequent values first. Values that one filter would match count as one."""
        totals: Counter[str] = Counter()
        for index, mask in zip(self.indexes, np.split(item_mask, self.offsets[1:-1]), strict=True):
            counts = index.count_values(mask)
            for key, values in index.indexes_by_key.items():
                if count := sum(counts[value] for value in values):
                    totals[self.spellings[key]] += int(count)
        return dict(sorted(totals.items(), key=lambda entry: (-entry[1], entry[0]))[:MAX_FACET_VALUES])
