"""An immutable run of items with their vectors and terms: a stored index, or items written since."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xmr.core.encoder_spec import MODALITIES
from xmr.data.sources.record import normalize_name
from xmr.model.model import Model, normalize_rows
from xmr.search.ann import AnnIndex
from xmr.search.field_index import FieldIndex, index_fields, index_labels
from xmr.search.keywords.term_index import TermIndex
from xmr.search.keywords.tokens import hash_term
from xmr.search.spaces import PROBABILITIES, RETRIEVAL, project_features

SEGMENT_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "id_hash": pa.int64(),
        "texts": pa.list_(pa.string()),
        "labels": pa.list_(pa.string()),
        "metadata": pa.string(),
        "thumbnail": pa.large_binary(),
        "image_rows": pa.int32(),  # the item's number of vectors in each image space
        "text_rows": pa.int32(),
    }
)
ITEM_LABELS = "item.labels"  # 0 or 1 per label of the model; predicted for an item without labels
CACHED_ITEMS = 4096


class StoredItem(NamedTuple):
    id: str
    texts: tuple[str, ...]
    labels: tuple[str, ...]
    metadata: str
    has_image: bool


@dataclass(frozen=True, eq=False)
class Segment:
    items: pa.Table  # of SEGMENT_SCHEMA
    # By "OWNER.SPACE". The owner is "image", "text" or "item", and has one row each, in item order.
    # A space with no rows is absent.
    vectors: Mapping[str, np.ndarray]
    terms: TermIndex
    ann_indexes: Mapping[str, AnnIndex] = field(default_factory=dict)

    @classmethod
    def build(cls, model: Model, rows: pa.Table) -> Segment:
        """`rows` has `ENCODED_ITEM_SCHEMA`."""
        items, vectors = project_items(model, rows)
        return cls(items, vectors, TermIndex.build(items))

    @classmethod
    def merge(cls, parts: Sequence[tuple[Segment, np.ndarray]]) -> Segment:
        """One segment of the items in each part's mask."""
        items = pa.concat_tables(segment.items.filter(mask) for segment, mask in parts).combine_chunks()
        blocks: dict[str, list[np.ndarray]] = {}
        for segment, mask in parts:
            for name, rows in segment.vectors.items():
                if len(kept := rows[mask[segment.get_owners(name)]]):
                    blocks.setdefault(name, []).append(kept)
        vectors = {name: np.concatenate(rows) for name, rows in blocks.items()}
        return cls(items, vectors, TermIndex.build(items))

    def __len__(self) -> int:
        return int(self.items.num_rows)

    @functools.cached_property
    def id_hashes(self) -> np.ndarray:
        return np.asarray(self.items["id_hash"].to_numpy())

    @functools.cached_property
    def hash_order(self) -> np.ndarray:
        """The positions by ascending `id_hash`: a lookup table, and a shuffle that depends on ids alone."""
        return np.argsort(self.id_hashes)

    def find_position(self, id_: str) -> int | None:
        id_hash = hash_term(id_)
        start, end = (
            self.id_hashes.searchsorted(id_hash, side, self.hash_order) for side in ("left", "right")
        )
        return next((int(p) for p in self.hash_order[start:end] if self.items["id"][p].as_py() == id_), None)

    @functools.cached_property
    def _ids(self) -> pa.Array:
        return self.items["id"].combine_chunks()  # `take` would combine the chunks on every call

    def get_ids(self, positions: np.ndarray) -> np.ndarray:
        return np.asarray(self._ids.take(positions).to_numpy(zero_copy_only=False))

    @functools.cached_property
    def _layouts(self) -> dict[str, tuple[np.ndarray, np.ndarray, bool]]:
        counts = {modality: self.items[f"{modality}_rows"].to_numpy() for modality in MODALITIES}
        return {
            owner: (
                np.append(0, np.cumsum(rows)),
                np.repeat(np.arange(len(self)), rows),
                bool((rows == 1).all()),
            )
            for owner, rows in (*counts.items(), ("item", np.ones(len(self), dtype=np.int32)))
        }

    def get_starts(self, space: str) -> np.ndarray:
        """[items + 1] where each item's rows begin."""
        return self._layouts[space.partition(".")[0]][0]

    def get_owners(self, space: str) -> np.ndarray:
        """[rows] the position of each row's item."""
        return self._layouts[space.partition(".")[0]][1]

    def has_one_row_per_item(self, space: str) -> bool:
        return self._layouts[space.partition(".")[0]][2]

    @functools.cached_property
    def label_index(self) -> FieldIndex:
        return index_labels(self.items["labels"])

    @functools.cached_property
    def field_indexes(self) -> dict[str, FieldIndex]:
        return index_fields(self.items["metadata"])

    @functools.cached_property
    def read_item(self) -> Callable[[int], StoredItem]:
        """Cached, since reading one item costs more than scoring hundreds."""
        return functools.lru_cache(CACHED_ITEMS)(functools.partial(_read_item, self.items))


def project_items(model: Model, rows: pa.Table) -> tuple[pa.Table, dict[str, np.ndarray]]:
    """The `items` and `vectors` of a segment."""
    columns = {name: rows[name] for name in SEGMENT_SCHEMA.names if name in rows.column_names}
    columns["id_hash"] = [hash_term(id_) for id_ in rows["id"].to_pylist()]
    vectors: dict[str, np.ndarray] = {}
    for modality in MODALITIES:
        columns[f"{modality}_rows"] = pc.list_value_length(rows[f"{modality}_features"])
        if len(features := _flatten_features(rows[f"{modality}_features"])):
            spaces = project_features(model, features, modality)
            vectors |= {f"{modality}.{name}": matrix for name, matrix in spaces.items()}
    if len(features := _flatten_features(rows["retrieval_features"])):
        vectors[f"text.{RETRIEVAL}"] = normalize_rows(features)
    items = pa.table(columns, schema=SEGMENT_SCHEMA)
    if model.text.head:
        vectors[ITEM_LABELS] = _build_item_labels(model, items, vectors)
    return items, vectors


def _build_item_labels(model: Model, items: pa.Table, vectors: Mapping[str, np.ndarray]) -> np.ndarray:
    predicted = np.zeros((len(items), len(model.label_names)), dtype=np.float32)
    known, row_counts = np.zeros_like(predicted), np.zeros(len(items), dtype=np.float32)
    for modality in MODALITIES:
        if (probabilities := vectors.get(f"{modality}.{PROBABILITIES}")) is not None:
            counts = items[f"{modality}_rows"].to_numpy()
            predicted[counts > 0] += np.add.reduceat(probabilities, (np.cumsum(counts) - counts)[counts > 0])
            row_counts += counts
    columns = {normalize_name(name): column for column, name in enumerate(model.label_names)}
    labels = index_labels(items["labels"])
    entry_columns = np.array([columns.get(normalize_name(name), -1) for name in labels.strings], dtype=int)
    entry_columns = entry_columns[labels.value_indexes]
    known[labels.items[entry_columns >= 0], entry_columns[entry_columns >= 0]] = 1
    return np.where(known.any(axis=1, keepdims=True), known, predicted / row_counts.clip(min=1)[:, None])


def _flatten_features(column: pa.ChunkedArray) -> np.ndarray:
    rows = pc.list_flatten(column)
    return pc.list_flatten(rows).to_numpy().reshape(len(rows), -1) if len(rows) else np.empty((0, 0))


def _read_item(items: pa.Table, position: int) -> StoredItem:
    id_, texts, labels, metadata = (
        items[name][position].as_py() for name in ("id", "texts", "labels", "metadata")
    )
    return StoredItem(id_, tuple(texts), tuple(labels), metadata, items["thumbnail"][position].is_valid)
