"""The values of each field of one segment, dictionary-encoded for filters, facets and grouping."""

from __future__ import annotations

import functools
import json
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xmr.data.fields import Parser, Scalar, flatten_fields
from xmr.data.sources.record import normalize_name

LABELS = "labels"  # the name of the labels in filters and facets


@dataclass(frozen=True, eq=False)
class FieldIndex:
    """One entry per value of each item, in item order. A list gives an item several entries."""

    values: list[Scalar]  # distinct
    value_indexes: np.ndarray  # [entries]
    items: np.ndarray  # [entries]
    _readings: dict[Parser, np.ndarray] = field(default_factory=dict)

    @functools.cached_property
    def strings(self) -> list[str]:
        return [value if isinstance(value, str) else json.dumps(value) for value in self.values]

    @functools.cached_property
    def indexes_by_key(self) -> dict[str, list[int]]:
        """Letter case and spacing do not distinguish strings."""
        indexes = defaultdict(list)
        for index, string in enumerate(self.strings):
            indexes[normalize_name(string)].append(index)
        return dict(indexes)

    def parse_values(self, parser: Parser) -> np.ndarray:
        """[values, 2] the reading of each value under both conventions."""
        if parser not in self._readings:
            self._readings[parser] = np.array([parser(value) for value in self.values]).reshape(-1, 2)
        return self._readings[parser]

    def count_values(self, item_mask: np.ndarray) -> np.ndarray:
        """[values] the number of items in `item_mask` that have each."""
        return np.bincount(self.value_indexes[item_mask[self.items]], minlength=len(self.values))

    def find_items(self, value_mask: np.ndarray) -> np.ndarray:
        return self.items[value_mask[self.value_indexes]]


def index_labels(labels: pa.ChunkedArray) -> FieldIndex:
    encoded = pc.list_flatten(labels).combine_chunks().dictionary_encode()
    owners = pc.list_parent_indices(labels).to_numpy()
    return FieldIndex(encoded.dictionary.to_pylist(), encoded.indices.to_numpy(), owners)


def index_fields(metadata: pa.ChunkedArray) -> dict[str, FieldIndex]:
    dictionaries: dict[str, dict[tuple[type, Scalar], int]] = defaultdict(dict)  # by type too, as 1 == True
    entries: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for position, text in enumerate(metadata.to_numpy()):
        for name, value in dict.fromkeys(flatten_fields(json.loads(text))) if text != "{}" else ():
            dictionary = dictionaries[name]
            entries[name].append((dictionary.setdefault((type(value), value), len(dictionary)), position))
    return {
        name: FieldIndex([value for _, value in dictionary], *np.array(entries[name]).T.copy())
        for name, dictionary in dictionaries.items()
    }
